"""Merge the detections of overlapping tiles into those of the whole image.

Two tiles have found the same object when their boxes agree *within the strip that both tiles see*. That holds for
two copies of a small object, for a piece and its whole, and for two pieces of a large one, but not for neighbours.
The pieces of a slanted or bent object can have quite different boxes there, so masks that agree count as well.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.tiles import Grid
from fpn_det.geometry.boxes import Boxes, overlaps
from fpn_det.geometry.pairs import Rows
from fpn_det.inference.instances import Instances
from fpn_det.masks.paste import Map, Maps, sample

SAME_IOU = 0.5
EDGE = 0.02  # of a tile's side: a box that ends this near to a seam may have been cut by it
PROBES = 48  # points a side at which two masks are compared


def stitch(outputs: Sequence[Instances], grid: Grid, nms_iou: float) -> Instances:
    """Join the detections in each of the grid's windows. No cap applies to the whole."""
    if len(outputs) == 1:
        return outputs[0]
    placed = [own.shifted(x, y) for own, (x, y, _, _) in zip(outputs, grid.windows.tolist(), strict=True)]
    tiles = np.repeat(np.arange(len(placed)), list(map(len, placed)))
    seen = Instances.concatenate(placed)
    matcher = _PieceMatcher(seen, tiles, grid)

    # An object is its most confident piece, with a box and a mask that cover all its pieces.
    objects = sorted(map(matcher.pieces, matcher.groups()))
    surest = np.array([pieces[0] for pieces in objects], np.int64)
    boxes = np.array([_enclosing(seen.boxes[pieces]) for pieces in objects], np.float32).reshape(-1, 4)
    maps = None if seen.maps is None else [_one_mask(seen.maps, seen.boxes, pieces) for pieces in objects]
    whole = replace(seen[surest], boxes=boxes, maps=maps, proposals=_proposals(placed))
    order = np.argsort(-whole.scores, kind="stable")
    return whole[order[~_suppressed(whole, tiles[surest], grid, nms_iou)[order]]]


def _enclosing(boxes: Boxes) -> Boxes:
    return boxes[0] if len(boxes) == 1 else np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _one_mask(masks: Maps, boxes: Boxes, pieces: list[int]) -> Map:
    """The highest of the pieces' maps, over the box around them all. It has more cells, so no detail is lost."""
    if len(pieces) == 1:
        return masks[pieces[0]]
    whole = _enclosing(boxes[pieces])
    sides = boxes[pieces, 2:] - boxes[pieces, :2]
    # Twice as fine as the largest piece, because resampling blurs.
    counts = np.ceil(2 * len(masks[pieces[0]]) * (whole[2:] - whole[:2]) / sides.max(0)).astype(int)
    return reduce(np.maximum, (_resampled(masks[row], boxes[row], whole, counts) for row in pieces))


def _mask_iou(masks: Maps, boxes: Boxes, pair: list[int], low: NDArray[Any], high: NDArray[Any]) -> float:
    """Within the strip between these limits."""
    window = _enclosing(boxes[pair]).clip(low, high)
    one, other = (_resampled(masks[row], boxes[row], window, [PROBES] * 2) > 0.5 for row in pair)
    return int((one & other).sum()) / max(int((one | other).sum()), 1)


def _resampled(cells: Map, box: Boxes, window: Boxes, counts: Iterable[int]) -> Map:
    """A box's map as one that spans another window, with these numbers of columns and rows."""
    xs, ys = (np.linspace(window[axis], window[axis + 2], 2 * count + 1)[1::2] for axis, count in enumerate(counts))
    return sample(cells, box.tolist(), xs, ys)


def _suppressed(found: Instances, tiles: Rows, grid: Grid, nms_iou: float) -> NDArray[np.bool_]:
    """Apply NMS between neighbouring tiles, since one tile's duplicate box may overlap the other's best box."""
    rivals = []
    for _, _, ours, theirs in _neighbours(grid, tiles):
        iou = overlaps(found.boxes[ours].astype(float), found.boxes[theirs].astype(float))
        i, j = np.nonzero((iou > nms_iou) & (found.labels[ours, None] == found.labels[theirs]))
        rivals += [sorted((-found.scores[row], row) for row in pair) for pair in zip(ours[i], theirs[j], strict=True)]
    lost = np.zeros(len(tiles), np.bool_)
    for (_, better), (_, worse) in sorted(rivals):
        lost[worse] |= not lost[better]
    return lost


class _PieceMatcher:
    """Finds which of the tiles' detections, given in the image's pixels, are one object."""

    def __init__(self, seen: Instances, tiles: Rows, grid: Grid) -> None:
        self.boxes = seen.boxes
        self.scores = seen.scores
        self.labels = seen.labels
        self.masks = seen.maps
        self.tiles = tiles
        self.grid = grid
        self.windows = windows = grid.windows
        on_border = windows == [*windows[0, :2], *windows[-1, 2:]]
        self.seams = np.where(on_border, [-np.inf, -np.inf, np.inf, np.inf], windows)  # the image's border cuts nothing
        self.edge = EDGE * max(grid.height, grid.width)
        self.room = self._room(self.boxes, tiles)
        self.cut = self.room.min(1) < self.edge

    def groups(self) -> list[list[int]]:
        """Group the rows by object.

        A tile has already separated its own detections, so it gives at most one to a group.
        """
        pairs = []
        outseen = np.zeros(len(self.tiles), np.bool_)
        for first, second, ours, theirs in _neighbours(self.grid, self.tiles):
            pairs += self._agreements(ours, theirs, first, second)
            for rows, other in (ours, second), (theirs, first):
                outseen[rows] |= self._room(self.boxes[rows], other).min(1) >= self.edge

        tiles = self.tiles.tolist()
        groups = [{tile: row} for row, tile in enumerate(tiles)]
        for _, one, other in sorted(pairs, reverse=True):
            larger, smaller = sorted((groups[one], groups[other]), key=len, reverse=True)
            if larger.keys().isdisjoint(smaller):
                larger |= smaller
                for row in smaller.values():
                    groups[row] = larger
        # A piece at a seam is a false positive if the tile that sees its surroundings finds nothing similar.
        stray = self.cut & outseen
        distinct = (list(group.values()) for group in {id(group): group for group in groups}.values())
        return [rows for rows in distinct if not stray[rows].all()]

    def pieces(self, rows: list[int]) -> list[int]:
        """The rows that make up an object, most confident first, or one row if the best-placed tile saw all of it."""
        clearest = rows[self.room[rows].min(1).argmax()] if len(rows) > 1 else rows[0]
        return sorted(rows, key=lambda row: -self.scores[row]) if self.cut[clearest] else [clearest]

    def _room(self, boxes: Boxes, tiles: Rows | int) -> Boxes:
        """How far each side of a box lies inside the tile's seams: [N, 4]."""
        return (boxes - self.seams[tiles]) * [1, 1, -1, -1]

    def _agreements(self, ours: Rows, theirs: Rows, first: int, second: int) -> list[tuple[float, int, int]]:
        """The pairs of rows that may be one object, each after a weight that puts the most certain first."""
        both = self.windows[[first, second]]
        low = np.tile(both[:, :2].max(0), 2)
        high = np.tile(both[:, 2:].min(0), 2)
        iou = overlaps(self.boxes[ours].clip(low, high), self.boxes[theirs].clip(low, high))
        iou *= self.labels[ours, None] == self.labels[theirs]
        if self.masks is not None:
            doubtful = (iou > 0) & (iou <= SAME_IOU) & (self.cut[ours, None] | self.cut[theirs])
            for one, other in np.argwhere(doubtful):
                iou[one, other] = _mask_iou(self.masks, self.boxes, [ours[one], theirs[other]], low, high)
        i, j = np.nonzero(iou > SAME_IOU)
        weights = iou[i, j] * self.scores[ours[i]] * self.scores[theirs[j]]
        return list(zip(weights.tolist(), ours[i].tolist(), theirs[j].tolist(), strict=True))


def _neighbours(grid: Grid, tiles: Rows) -> Iterator[tuple[int, int, Rows, Rows]]:
    """Each pair of tiles that overlap, and the places of each in the sorted `tiles`."""

    def meeting(starts: Rows, length: int) -> list[list[int]]:
        return np.argwhere(abs(starts[:, None] - starts) < length).tolist()

    columns = len(grid.lefts)
    places = np.split(np.arange(len(tiles)), np.searchsorted(tiles, np.arange(1, len(grid.tops) * columns)))
    for (row, other_row), (column, other) in product(meeting(grid.tops, grid.height), meeting(grid.lefts, grid.width)):
        if (row, column) < (other_row, other):
            first, second = row * columns + column, other_row * columns + other
            yield first, second, places[first], places[second]


def _proposals(tiles: Sequence[Instances]) -> NDArray[np.float32]:
    """Interleave the tiles' proposals: every tile's best, then every tile's second best, and so on."""
    boxes = np.concatenate([tile.proposals for tile in tiles], dtype=np.float32)
    ranks = np.concatenate([np.arange(len(tile.proposals)) for tile in tiles])
    return boxes[np.argsort(ranks, kind="stable")]
