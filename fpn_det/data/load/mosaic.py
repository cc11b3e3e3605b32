"""One sample from several: mosaic (Bochkovskiy et al., 2020) and copy-paste (Ghiasi et al., 2021)."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.load.augment import MIN_VISIBILITY, Sample
from fpn_det.masks.rle import NO_MASK, Patch

FILL = 124, 116, 104  # ImageNet's mean colour
CENTRE = 0.25, 0.75  # where a mosaic's images may meet, as shares of its sides
THINNEST = 2  # input pixels; what a cut leaves of an object must be this wide and high
PASTED_SHARE = 0.5  # of the donor's objects

Zoomed = tuple[Sample, float]  # with the factor by which it is to be enlarged


def mosaic(parts: Sequence[Zoomed], height: int, width: int, rng: np.random.Generator) -> Sample:
    """Four samples meet at a random point, and each shows a random window of itself."""
    y, x = (rng.uniform(*CENTRE, 2) * [height, width]).round().astype(int).tolist()
    image = cv2.repeat(np.array([[FILL]], np.uint8), height, width)
    placed = []
    for (sample, scale), corner in zip(parts, rng.permutation(4).tolist(), strict=True):
        is_lower, is_right = divmod(corner, 2)
        rows = height - y if is_lower else y
        columns = width - x if is_right else x
        if rows and columns:
            piece = _window(sample, scale, rows, columns, rng)
            rows, columns, _ = piece.image.shape
            top = y if is_lower else y - rows
            left = x if is_right else x - columns
            image[top : top + rows, left : left + columns] = piece.image
            placed.append(_shifted(piece, left, top))
    return _joined(np.asarray(image, np.uint8), placed)


def copy_paste(sample: Sample, donor: Zoomed, rng: np.random.Generator) -> Sample:
    """Lay some of the donor's objects over the sample, cut out along their masks."""
    height, width, _ = sample.image.shape
    piece = _window(*donor, height, width, rng)
    has_mask = np.array([patch.pixels.size > 0 for patch in piece.masks or []], np.bool_)
    chosen = np.flatnonzero(has_mask & (rng.random(len(has_mask)) < PASTED_SHARE))
    if not len(chosen):
        return sample
    rows, columns, _ = piece.image.shape
    top, left = rng.integers([height - rows + 1, width - columns + 1]).tolist()
    pasted = _shifted(piece.select(chosen), left, top)
    covered = np.zeros((height, width), np.uint8)
    for patch in pasted.masks or []:
        covered[_slices(patch.window)] |= patch.pixels
    image = sample.image.copy()
    place = _slices((left, top, left + columns, top + rows))
    image[place] = cv2.copyTo(piece.image, covered[place], image[place].copy())
    return _joined(image, [_occluded(sample, covered), pasted])


def _window(sample: Sample, scale: float, height: int, width: int, rng: np.random.Generator) -> Sample:
    """A random window of the enlarged sample, at most this large. It is cut first, so that the rest costs nothing."""
    whole = np.array(sample.image.shape[:2])
    shape = (whole * scale).round().astype(int).clip(1, [height, width])
    rows, columns = (shape / scale).round().astype(int).clip(1, whole).tolist()
    top, left = rng.integers(whole - [rows, columns] + 1).tolist()
    window = left, top, left + columns, top + rows

    boxes = sample.boxes - np.array([left, top] * 2, np.float32)
    shown = boxes.clip(0, np.array([columns, rows] * 2, np.float32))
    sides = shown[:, 2:] - shown[:, :2]
    is_cut = (shown != boxes).any(1)
    share = sides.prod(1) / (boxes[:, 2:] - boxes[:, :2]).prod(1)
    is_sliver = is_cut & ((share < MIN_VISIBILITY) | (sides.min(1) * scale < THINNEST))
    piece = sample._replace(image=sample.image[_slices(window)], boxes=shown).select(np.flatnonzero(~is_sliver))
    if piece.masks is not None:
        piece = _with_masks(piece, [patch.cut(*window) for patch in piece.masks])
    return piece.resized(*shape.tolist())


def _occluded(sample: Sample, covered: NDArray[np.uint8]) -> Sample:
    """The objects as far as they still show. One without a mask is judged by its box."""
    windows = np.hstack([np.floor(sample.boxes[:, :2]).clip(0), np.ceil(sample.boxes[:, 2:])]).astype(int).tolist()
    masks = sample.masks or []
    shows = [
        bool(patch.pixels.size or 1 - covered[_slices(window)].mean() >= MIN_VISIBILITY)
        for patch, window in zip(masks, windows, strict=True)
    ]
    rows = np.flatnonzero(shows)
    left = [masks[row]._replace(pixels=masks[row].pixels & ~covered[_slices(masks[row].window)]) for row in rows]
    return _with_masks(sample.select(rows), left)


def _with_masks(sample: Sample, masks: Sequence[Patch]) -> Sample:
    """With what is left of each mask. An object that lost pixels gets the box of the rest, unless that is a sliver."""
    boxes = sample.boxes.copy()
    kept = []
    for row, (old, new) in enumerate(zip(sample.masks or [], masks, strict=True)):
        before, after = (np.count_nonzero(patch.pixels) for patch in (old, new))
        if after < MIN_VISIBILITY * before:
            continue
        if after < before:
            x, y, width, height = cv2.boundingRect(new.pixels)
            boxes[row] = np.array([x, y, x + width, y + height]) + [new.left, new.top] * 2
        kept.append(row)
    return sample._replace(boxes=boxes, masks=list(masks)).select(np.array(kept, np.int64))


def _shifted(sample: Sample, left: int, top: int) -> Sample:
    """Its objects, in an image in which the sample's corner lies here."""

    def shift(patch: Patch, _: NDArray[np.float32]) -> Patch:
        return Patch(patch.pixels, patch.left + left, patch.top + top) if patch.pixels.size else NO_MASK

    return sample._replace(boxes=sample.boxes + np.array([left, top] * 2, np.float32)).move_masks(shift)


def _joined(image: NDArray[np.uint8], parts: Sequence[Sample]) -> Sample:
    boxes = np.concatenate([part.boxes for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    masks = None if parts[0].masks is None else [patch for part in parts for patch in part.masks or []]
    return Sample(image, boxes, labels, masks)


def _slices(window: Sequence[int]) -> tuple[slice, slice]:
    x1, y1, x2, y2 = window
    return slice(y1, y2), slice(x1, x2)
