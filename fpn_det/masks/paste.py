"""Paste a box's small map of mask probabilities into the image, without torch."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fpn_det.masks.rle import NO_MASK, Patch

Map = NDArray[np.float32]  # [h, w] probabilities: cells of equal size, which together span a box
Maps = Sequence[Map] | NDArray[np.float32]  # one for each of some boxes


def paste(cells: Map, box: NDArray[np.float32], height: int, width: int, rule: str = "exact") -> Patch:
    """The pixels of an image of this size whose centres get more than a half. `rule` is `model.mask.paste`."""
    if rule == "torchvision":
        cells, box = _on_whole_pixels(cells, box)
    x1, y1, x2, y2 = corners = box.tolist()
    left, top = max(math.floor(x1), 0), max(math.floor(y1), 0)
    xs = np.arange(left, min(math.ceil(x2), width))
    ys = np.arange(top, min(math.ceil(y2), height))
    if not (len(xs) and len(ys) and x1 < x2 and y1 < y2):
        return NO_MASK
    return Patch((sample(cells, corners, xs + 0.5, ys + 0.5) > 0.5).view(np.uint8), left, top)


def sample(cells: Map, box: Sequence[float], xs: NDArray[np.float64], ys: NDArray[np.float64]) -> Map:
    """Bilinear values on a grid of points, with zeros around the map: [len(ys), len(xs)]."""
    x1, y1, x2, y2 = box
    return _between_rows(_between_rows(cells.T, (xs - x1) / (x2 - x1)).T, (ys - y1) / (y2 - y1))


def _between_rows(cells: Map, shares: NDArray[np.float64]) -> Map:
    """Rows at these shares of the way from the map's top edge to its bottom edge."""
    padded = np.zeros((len(cells) + 3, cells.shape[1]), np.float32)
    padded[1:-2] = cells
    places = (shares * len(cells) + 0.5).clip(0, len(cells) + 1)
    above = places.astype(np.intp)
    rows = (padded[1:] - padded[:-1])[above]
    rows *= (places - above).astype(np.float32)[:, None]
    rows += padded[above]
    return rows


def _on_whole_pixels(cells: Map, box: NDArray[np.float32]) -> tuple[Map, NDArray[np.float32]]:
    """torchvision adds a cell all round, truncates the larger box, and counts both its ends as pixels."""
    growth = np.array([(side + 2) / side for side in cells.shape[::-1]], np.float32)
    centre, half = (box[2:] + box[:2]) / 2, (box[2:] - box[:2]) / 2 * growth
    return np.pad(cells, 1), np.concatenate([np.trunc(centre - half), np.trunc(centre + half) + 1])
