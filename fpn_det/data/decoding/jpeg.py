"""Detect truncated JPEGs. The end marker is not enough, and libjpeg silently fills missing pixels with grey."""

import random
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

START, END = b"\xff\xd8", b"\xff\xd9"
CUT_SHORT = "the image is truncated: its data ends before its last pixel"

SEQUENTIAL = (0xC0, 0xC1)
PROGRESSIVE = 0xC2  # the frames with Huffman codes; others may end early by design
SCAN = 0xDA
END_CODE = END[1]
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # but not a restart, which lies within a scan
GREY = 128
UNWRITTEN = bytes(64)  # the end of a file whose download stopped
LARGEST_UNIT = 32  # pixels a side. Some cameras lose the last bits of the last unit, and nobody sees it.
# Bits for a decoder that wants more, after each restart marker that it may be waiting for.
_NOISE = random.Random(0).randbytes(1024).replace(b"\xff", b"\x7f")
FILLER = b"".join(_NOISE + bytes([0xFF, 0xD0 + restart]) for restart in range(8)) + _NOISE


class CutShort(ValueError):
    def __init__(self, pixels: NDArray[Any] | None) -> None:
        """`pixels` is OpenCV's partial decoding, if it gave one."""
        super().__init__(CUT_SHORT)
        self.pixels = pixels


class Segment(NamedTuple):
    code: int
    start: int
    body: bytes


def _segments(data: bytes) -> Iterator[Segment]:
    """The main image's segments. A thumbnail is inside one of them, and a phone's extra images come after the end."""
    position = len(START)
    while marker := MARKER.search(data, position):
        code = marker[0][1]
        after = marker.end()
        position = after + int.from_bytes(data[after : after + 2], "big")
        yield Segment(code, marker.start(), data[after + 2 : position] if code < 0xE0 else b"")
        if code == END_CODE:
            return


def may_be_cut(data: bytes, pixels: NDArray[Any], thorough: bool) -> bool:
    """A quick test for truncation, which nearly every complete file passes.

    Unless `thorough`, it also passes a progressive file that lacks part of its last scan, and so only fine detail.
    """
    segments = _segments(data)
    frame = next((each for each in segments if each.code in (*SEQUENTIAL, PROGRESSIVE, SCAN)), None)
    if not frame or frame.code == SCAN:
        return False
    if data.endswith(UNWRITTEN):
        return True
    if frame.code == PROGRESSIVE:
        return thorough or _lacks_scans(data)
    scan = next((each for each in segments if each.code == SCAN), None)
    if not scan or scan.body[0] != frame.body[5] or scan.body[0] > 3:  # a scan for each colour, or CMYK
        return True
    corners = pixels[:: max(len(pixels) - 1, 1), :: max(pixels.shape[1] - 1, 1)]  # any may be the last, once turned
    return bytes([GREY]) * (corners.size // 4 or 1) in corners.tobytes()


def is_cut(data: bytes) -> bool:
    """Whether pixels are missing. It takes two decodings or more, so ask `may_be_cut` first."""
    end = next((each.start for each in _segments(data) if each.code == END_CODE), None)
    if end is not None:
        return bool(_wants_more(data[:end]))  # if that is undecidable, trust the end marker
    if _lacks_scans(data):
        return True
    # A flat background may be coded as zeros too, but then the decoder needs them all.
    if data.endswith(UNWRITTEN) and not _wants_more(data[: -len(UNWRITTEN)]):
        data = data.rstrip(b"\0") + b"\0"
    return _wants_more(data) is not False


def _wants_more(body: bytes) -> bool | None:
    """Whether the picture changes when more data follows its last scan, which a whole one would never read."""
    from imagecodecs import Jpeg8Error, jpeg8_decode  # unlike OpenCV's decoder, it prints nothing

    body = body.rstrip(b"\xff")
    try:
        changed = jpeg8_decode(body + END) != jpeg8_decode(body + FILLER + END)
    except (Jpeg8Error, ValueError):
        return None
    rows, columns = (np.flatnonzero(np.atleast_3d(changed).any((axis, 2))) for axis in (1, 0))
    if not len(rows):
        return False
    height, width = changed.shape[:2]
    reach = max(height - rows[0], width - columns[0])
    return bool(reach > min(LARGEST_UNIT, max(height, width) // 2))


def _lacks_scans(data: bytes) -> bool:
    """Whether some coefficient of some colour never gets its last bit."""
    colours, finished = 1, 0
    for code, _, body in _segments(data):
        if code in (*SEQUENTIAL, PROGRESSIVE) and len(body) > 5:
            colours = body[5]
        elif code == SCAN and len(body) > 3:
            first, last, bits = body[-3:]
            if bits & 0x0F == 0:
                finished += body[0] * (last - first + 1)
    return finished < 64 * colours
