"""COCO's `segmentation` field, in a data set or a results file: polygons or RLE. Invalid input raises ValueError."""

from itertools import chain
from typing import Any

import hotcoco
import msgspec
import numpy as np

from fpn_det.masks.rle import decode, encode, invert
from fpn_det.masks.warp import resize_patch

Size = tuple[int, int]  # height and width
Text = bytes | msgspec.Raw  # the field's JSON, kept unparsed until it is needed
Mask = dict[str, Any]  # an RLE with its size, as the COCO libraries take it

LARGEST_IMAGE = 2**32 - 1  # pixels; the scorers count them in 32 bits
FARTHEST = 10  # image sides by which a point may lie outside, as drawing takes time for the whole outline
NESTED = 0.9  # the share of a hole inside its polygon; where their edges touch, each is rounded to pixels by itself


class Rle(msgspec.Struct, gc=False):
    size: Size
    counts: str | list[int]


_DECODER = msgspec.json.Decoder(list[list[float] | float] | Rle, strict=False)
_NOTHING = {b"", b"null", b'""', b"{}", b"0"}


def parse(text: Text) -> Rle | list[list[float]]:
    """An RLE, or the polygons that have three points or more, each x y x y ... An empty list means no mask."""
    if len(text) <= 4 and bytes(text) in _NOTHING:
        return []
    try:
        value = _DECODER.decode(text)
    except msgspec.ValidationError as error:
        raise ValueError(f"its segmentation is neither polygons nor an RLE ({error})") from None
    if isinstance(value, Rle):
        return value
    parts = [part for part in value if isinstance(part, list)]
    if not parts:  # one polygon, without the list around it
        parts = [[number for number in value if isinstance(number, float)]]
    elif len(parts) < len(value):
        raise ValueError("its segmentation mixes numbers and lists")
    elif all(len(part) == 2 for part in parts):  # one polygon, as a list of points
        parts = [list(chain.from_iterable(parts))]
    if any(len(part) % 2 for part in parts):
        raise ValueError("its polygon has an odd number of coordinates")
    return [part for part in parts if len(part) >= 6]


def enclosing_box(text: Text) -> tuple[float, ...] | None:
    """The mask's bounding box as x y w h, for a record that has no bbox."""
    value = parse(text)
    if isinstance(value, Rle):
        return tuple(hotcoco.mask.toBbox({"size": list(value.size), "counts": _compressed(value)}).tolist())
    if not value:
        return None
    points = np.concatenate(value).reshape(-1, 2)
    return (*points.min(0).tolist(), *np.ptp(points, axis=0).tolist())


def to_rle(text: Text, size: Size, drawn_on: Size | None = None, area: float = 0) -> bytes:
    """The mask on an image of this size, or b"" if there is none. It may have been `drawn_on` another size.

    `area` is the annotated one, in pixels of `size`. It tells a hole from a part.
    """
    value = parse(text)
    height, width = size
    if not value:
        return b""
    if height * width > LARGEST_IMAGE:
        raise ValueError(
            f"a mask needs its image's width and height, and the image may have at most {LARGEST_IMAGE:,} pixels"
        )
    if isinstance(value, Rle):
        if value.size == size:
            return _compressed(value)
        if value.size == drawn_on:
            return encode(resize_patch(decode(_compressed(value), value.size[0]), value.size, size), *size)
        raise ValueError(f"its RLE has the size {list(value.size)}, but its image's [height, width] is {list(size)}")
    if drawn_on:
        scale = width / drawn_on[1], height / drawn_on[0]
        value = [(np.reshape(part, (-1, 2)) * scale).ravel().tolist() for part in value]
    if not all(np.abs(part).max() <= FARTHEST * max(size) for part in value):
        raise ValueError("its polygon has a point that is not a number, or lies very far outside the image")
    parts = hotcoco.mask.frPyObjects(value, height, width)
    mask = hotcoco.mask.merge(parts)
    # COCO has no sign for a hole, and pycocotools fills it. Only an area that leaves it out shows that one was meant.
    if len(parts) > 1 and 0 < area < (filled := _area(mask)) < sum(map(_area, parts)):
        pierced = _with_holes(parts, size)
        if abs(area - _area(pierced)) < (filled - _area(pierced)) / 2:
            mask = pierced
    return bytes(mask["counts"])


def _with_holes(parts: list[Mask], size: Size) -> Mask:
    """A polygon that lies within what the larger ones cover is a hole. One within a hole is an island."""
    mask, *smaller = sorted(parts, key=_area, reverse=True)
    for part in smaller:
        shared = _area(hotcoco.mask.merge([mask, part], intersect=True))
        if NESTED * _area(part) <= shared < _area(mask):
            outside = {"size": list(size), "counts": invert(bytes(part["counts"]), *size)}
            mask = hotcoco.mask.merge([mask, outside], intersect=True)
        else:
            mask = hotcoco.mask.merge([mask, part])
    return mask


def _area(mask: Mask) -> int:
    return int(hotcoco.mask.area(mask))


def _compressed(rle: Rle) -> bytes:
    pixels = rle.size[0] * rle.size[1]

    def within(limit: int) -> bytes | None:
        try:
            return bytes(hotcoco.mask.frPyObjects({"size": [1, limit], "counts": rle.counts}, 1, limit)["counts"])
        except (ValueError, TypeError, OverflowError):
            return None

    # hotcoco refuses runs that are too long for a size, but not runs that are too short.
    if min(rle.size) < 1 or not (counts := within(pixels)) or within(pixels - 1):
        raise ValueError(f"the counts of its RLE are damaged, or do not add up to its size of {list(rle.size)}")
    return counts
