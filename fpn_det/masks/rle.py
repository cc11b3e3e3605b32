"""Masks as COCO's run-length encoding, to and from bitmaps, at a cost that depends on the object's size only.

Runs go down each column in turn, and the first is of zeros. An RLE here is the compressed `counts` alone.
"""

from typing import NamedTuple

import hotcoco
import numpy as np
from numpy.typing import NDArray


class Patch(NamedTuple):
    """A mask, cut to a window of its image that holds all of it."""

    pixels: NDArray[np.uint8]  # [h, w] of 0 and 1
    left: int = 0
    top: int = 0

    @property
    def window(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.pixels.shape[1], self.top + self.pixels.shape[0]

    def cut(self, x1: int, y1: int, x2: int, y2: int) -> "Patch":
        """Crop the mask to a window of the image, in that window's coordinates."""
        rows = slice(max(y1 - self.top, 0), max(y2 - self.top, 0))
        columns = slice(max(x1 - self.left, 0), max(x2 - self.left, 0))
        return Patch(self.pixels[rows, columns], max(self.left - x1, 0), max(self.top - y1, 0))


NO_MASK = Patch(np.zeros((0, 0), np.uint8))


def encode(patch: Patch, height: int, width: int) -> bytes:
    """The RLE of a patch that lies inside an image of this size."""
    columns, rows = np.nonzero(np.diff(patch.pixels.T.astype(np.bool_), prepend=False, append=False))
    edges, repeats = np.unique((columns + patch.left) * height + rows + patch.top, return_counts=True)
    # A run that reaches the foot of one column may go on at the head of the next.
    edges = edges[(repeats == 1) & (edges < height * width)]
    return _compress(np.diff(edges, prepend=0, append=height * width).tolist(), height, width)


def as_coco(patch: Patch, height: int, width: int) -> dict[str, object]:
    """Encode a patch as the RLE dict of a COCO file."""
    return {"size": [height, width], "counts": encode(patch, height, width).decode()}


def decode(rle: bytes, height: int) -> Patch:
    """The smallest patch that holds a mask of an image this high."""
    edges = _counts(rle).cumsum() if rle else np.zeros(0, np.int64)
    ends = edges[1::2]
    starts = edges[::2][: len(ends)]
    starts, ends = starts[starts < ends], ends[starts < ends]
    if not len(starts):
        return NO_MASK
    first_columns, first_rows = divmod(starts, height)
    last_columns, last_rows = divmod(ends - 1, height)
    top, bottom = (0, height) if (first_columns < last_columns).any() else (first_rows.min(), last_rows.max() + 1)
    left = first_columns[0]
    right = last_columns[-1] + 1
    starts = (first_columns - left) * (bottom - top) + first_rows - top
    ends = (last_columns - left) * (bottom - top) + last_rows - top + 1
    counts = np.diff(np.column_stack([starts, ends]).ravel(), prepend=0, append=(right - left) * (bottom - top))
    pixels = (np.arange(len(counts)) % 2).astype(np.uint8).repeat(counts).reshape(right - left, bottom - top)
    return Patch(np.ascontiguousarray(pixels.T), int(left), int(top))


def invert(rle: bytes, height: int, width: int) -> bytes:
    """The RLE of all the other pixels."""
    counts = _counts(rle).tolist()
    return _compress([0, *counts] if counts[0] else counts[1:], height, width)


def _compress(counts: list[int], height: int, width: int) -> bytes:
    return bytes(hotcoco.mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)["counts"])


def _counts(rle: bytes) -> NDArray[np.int64]:
    """Each character holds five bits of a signed number, lowest first, and a sixth that says whether more follow."""
    codes = np.frombuffer(rle, np.uint8).astype(np.int64) - ord("0")
    last = codes < 32
    firsts = np.flatnonzero(np.append(True, last[:-1]))
    digits = codes % 32 - 32 * (last & (codes >= 16))
    places = np.arange(len(codes)) - firsts[last.cumsum() - last]
    counts = np.add.reduceat(digits << 5 * places, firsts)
    # From the fourth on, a number is the difference from the count two before it.
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
