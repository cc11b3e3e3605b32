"""What a video's container says of its own length, and FFmpeg does not pass on through OpenCV."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

MATROSKA = b"\x1a\x45\xdf\xa3"
ASF = b"\x30\x26\xb2\x75"
ASF_FILE_PROPERTIES = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"  # how that object's id begins
MPEG_SUFFIXES = (".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob")  # they state no length: FFmpeg measures the file
UNKNOWN_RIFF_SIZE = 2**32 - 1
EMPTY_EDIT = -1


class Container(NamedTuple):
    cut_short: bool = False  # the file ends before the size that it states
    whole: bool = False  # nothing is missing, though the stated length may be that of the sound
    shown_seconds: float | None = None  # by an MP4's edit list, which can hide stored frames


class Box(NamedTuple):
    """Of an MP4 or QuickTime file. The offsets are those of its content."""

    kind: bytes
    start: int
    end: int


def read_container(path: Path) -> Container:
    """A container of another kind, or one too damaged to say, gives the defaults."""
    with suppress(OSError, struct.error, LookupError, ZeroDivisionError), path.open("rb") as file:
        size = path.stat().st_size
        head = file.read(8)
        if head[:4] == MATROSKA:
            return _read_matroska(file, size)
        if head[:4] == b"RIFF":
            stated = int.from_bytes(head[4:], "little")
            return Container(cut_short=size - 8 < stated < UNKNOWN_RIFF_SIZE, whole=stated == size - 8)
        if head[:4] == ASF:
            _, _, properties = file.read(2**16).partition(ASF_FILE_PROPERTIES)
            (stated,) = struct.unpack_from("<Q", properties, 32)
            return Container(cut_short=size < stated, whole=size == stated)
        if head[:3] == b"FLV":
            _, _, metadata = file.read(2**12).partition(b"\x08filesize\0")
            (stated,) = struct.unpack_from(">d", metadata)
            return Container(cut_short=size < stated, whole=size == stated)
        if head[4:] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
            return _read_mp4(file, size)
    return Container(whole=path.suffix.lower() in MPEG_SUFFIXES)


def _read_matroska(file: BinaryIO, size: int) -> Container:
    end = 0
    for _ in "header", "segment":  # each has an id of 4 bytes, and then a size whose first set bit gives its width
        file.seek(end + 4)
        field = file.read(8)
        width = 9 - field[0].bit_length()
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(field[:width], "big") & unknown
        if length == unknown:  # as a live recording has
            return Container()
        end += 4 + width + length
    return Container(cut_short=end > size, whole=end <= size)


def _read_mp4(file: BinaryIO, size: int) -> Container:
    boxes = list(_boxes(file, Box(b"", 0, size)))
    cut_short = any(box.kind == b"mdat" and box.end > size for box in boxes)
    movie = {box.kind: box for box in boxes if box.end <= size}[b"moov"]
    header = _content(file, movie, b"mvhd")
    (ticks_a_second,) = struct.unpack_from(">I", header, 20 if header[0] else 12)
    tracks = [box for box in _boxes(file, movie) if box.kind == b"trak"]
    videos = [track for track in tracks if _content(file, track, b"mdia", b"hdlr")[8:12] == b"vide"]
    edits = _content(file, videos[0], b"edts", b"elst")
    if not edits:
        return Container(cut_short)
    rows = struct.iter_unpack(">Qq4x" if edits[0] else ">Ii4x", edits[8:])
    ticks = sum(duration for duration, start in rows if start != EMPTY_EDIT)
    return Container(cut_short, shown_seconds=ticks / ticks_a_second or None)


def _boxes(file: BinaryIO, parent: Box) -> Iterator[Box]:
    at = parent.start
    while at + 8 <= parent.end:
        file.seek(at)
        length, kind = struct.unpack(">I4s", file.read(8))
        if length == 1:  # the real length follows, in 64 bits
            (length,) = struct.unpack(">Q", file.read(8))
        at = at + length if length >= 8 else parent.end
        yield Box(kind, file.tell(), at)


def _content(file: BinaryIO, box: Box, *kinds: bytes) -> bytes:
    """Of the box that these kinds lead down to. Empty if there is none."""
    for kind in kinds:
        inner = next((child for child in _boxes(file, box) if child.kind == kind), None)
        if inner is None or inner.end > box.end:
            return b""
        box = inner
    file.seek(box.start)
    return file.read(box.end - box.start)
