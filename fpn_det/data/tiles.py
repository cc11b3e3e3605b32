"""Large images as overlapping tiles. Training, evaluation and prediction all cut them by this one rule."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.records import Split
from fpn_det.schema.input import InputSettings

SLIVER = 0.1  # a piece with less of an object's width or height is not trained on


class Grid(NamedTuple):
    """An image's tiles, row by row. All have one size, so none is padded and all share batches."""

    tops: NDArray[np.int64]
    lefts: NDArray[np.int64]
    height: int
    width: int

    @property
    def windows(self) -> NDArray[np.int64]:
        """[T, 4] x1 y1 x2 y2."""
        x = np.tile(self.lefts, len(self.tops))
        y = np.repeat(self.tops, len(self.lefts))
        return np.column_stack([x, y, x + self.width, y + self.height])

    def pieces(self, boxes: NDArray[np.floating]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        """What the tiles show of [N, 4] boxes: each piece's tile, its row in `boxes`, and its box in the tile."""
        down = _shows(boxes[:, 1::2], self.tops, self.height)
        across = _shows(boxes[:, ::2], self.lefts, self.width)
        row, column, owners = np.nonzero(down[:, None] & across)
        corners = np.column_stack([self.lefts[column], self.tops[row]] * 2)
        return row * len(self.lefts) + column, owners, (boxes[owners] - corners).clip(0, [self.width, self.height] * 2)


def lay_grid(height: int, width: int, tile: int, overlap: float) -> Grid:
    """The fewest tiles that cover the image with at least this overlap, spread evenly."""

    def starts(length: int) -> NDArray[np.int64]:
        spare = max(length - tile, 0)
        steps = math.ceil(spare / _stride(tile, overlap))
        return np.arange(steps + 1) * spare // max(steps, 1)

    return Grid(starts(height), starts(width), min(height, tile), min(width, tile))


def _stride(tile: int, overlap: float) -> int:
    return max(tile - max(round(tile * overlap), 1), 1)


def _shows(spans: NDArray[np.floating], starts: NDArray[np.int64], length: int) -> NDArray[np.bool_]:
    """Along one axis, whether each tile holds more than a sliver of each [N, 2] span: [tiles, N]."""
    low, high = spans.T
    shown = np.minimum(high, starts[:, None] + length) - np.maximum(low, starts[:, None])
    return (shown > 0) & (shown >= SLIVER * np.minimum(high - low, length))


@dataclass(frozen=True, kw_only=True)
class Tiles(Split):
    """A split whose records are the tiles of another's images, each with the pieces of the objects on it."""

    whole: Split
    images: NDArray[np.int64]  # [T] indices into `whole`
    corners: NDArray[np.int64]  # [T, 2] top and left
    stride: int

    def shifted(self, index: int, rng: np.random.Generator) -> Grid:
        """One tile, moved by up to half the way to its neighbours, so that each epoch cuts in other places."""
        size = self.sizes[index]
        reach = self.stride // 2
        corner = self.corners[index] + rng.integers(-reach, reach + 1, 2)
        corner = corner.clip(0, self.whole.sizes[self.images[index]] - size)
        return Grid(corner[:1], corner[1:], *size.tolist())


def in_tiles(split: Split, settings: InputSettings) -> Split:
    """What the network takes as images: the split's tiles, or without `input.tile` the split itself."""
    if not settings.tile or isinstance(split, Tiles) or not len(split):
        return split
    windows, counts, rows, boxes = [], [], [], []
    for image, (height, width) in enumerate(split.sizes.tolist()):
        grid = lay_grid(height, width, settings.tile, settings.tile_overlap)
        start, end = split.starts[image : image + 2]
        tiles, owners, pieces = grid.pieces(split.objects.boxes[start:end].clip(0, [width, height] * 2))
        windows.append(grid.windows)
        counts.append(np.bincount(tiles, minlength=len(windows[-1])))
        rows.append(start + owners)
        boxes.append(pieces)
    images = np.repeat(np.arange(len(split)), list(map(len, windows)))
    return Tiles(
        split.name,
        split.classes,
        split.ids[images],
        split.paths[images],
        np.minimum(split.sizes, settings.tile)[images],
        split.ignore_exif[images],
        np.concatenate([[0], *counts]).cumsum(),
        replace(split.objects[np.concatenate(rows)], boxes=np.concatenate(boxes), masks=None),  # cut from `whole`
        federated=split.federated,
        whole=split,
        images=images,
        corners=np.concatenate(windows)[:, [1, 0]],
        stride=_stride(settings.tile, settings.tile_overlap),
    )


def detection_cap(split: Split, settings: InputSettings, asked: int | None = None) -> int:
    """The detections that one pass must have room for. `asked` is a cap for whole images, which no tile needs."""
    return in_tiles(split, settings).detection_cap if settings.tile else asked or split.detection_cap
