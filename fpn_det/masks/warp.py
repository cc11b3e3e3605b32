"""Moving masks along with their image, each within its own window.

Augmentation is shown no mask, but one map in which every pixel holds its own coordinates. The map comes back saying
where each new pixel came from, so the cost does not grow with the number of objects, however they overlap.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.masks.rle import NO_MASK, Patch

# Coordinates are stored as (x + OFFSET) / 2 OFFSET. That is between 0 and 1, as albumentations expects of floats, and
# the zeros that it pads with stand for a place far outside the image.
OFFSET = 2**16


def reach(sides: NDArray[np.floating]) -> NDArray[np.floating]:
    """How far beyond a box with these sides its mask is followed."""
    return sides / 4 + 2


def coordinate_map(height: int, width: int) -> NDArray[np.float32]:
    """[H, W, 2] x and y."""
    stored = (np.arange(max(height, width), dtype=np.float32) + OFFSET) / (2 * OFFSET)
    places = np.empty((height, width, 2), np.float32)
    places[..., 0], places[..., 1] = stored[:width], stored[:height, None]
    return places


def follow_map(patch: Patch, places: NDArray[np.float32], box: NDArray[np.float32]) -> Patch:
    """A mask in the image that an augmented `coordinate_map` describes, where its object has this box."""
    if not patch.pixels.size:
        return NO_MASK
    margin = reach(box[2:] - box[:2])
    left, top, right, bottom = map(int, [*(box[:2] - margin).clip(0), *np.ceil(box[2:] + margin)])
    window = places[top:bottom, left:right]
    x, y = (window[..., axis] * (2 * OFFSET) - (OFFSET + start) for axis, start in enumerate(patch.window[:2]))
    return _binary(cv2.remap(patch.pixels * 255, x, y, cv2.INTER_LINEAR), left, top)


def resize_patch(patch: Patch, before: tuple[int, ...], after: tuple[int, ...]) -> Patch:
    """Bilinear, on the grid of the whole image, whose height and width change from `before` to `after`."""
    if not patch.pixels.size or before == after:
        return patch
    x1, y1, x2, y2 = patch.window
    down = before[0] / after[0]
    across = before[1] / after[1]
    left = int(x1 / across)
    right = min(math.ceil(x2 / across), after[1])
    top = int(y1 / down)
    bottom = min(math.ceil(y2 / down), after[0])
    source = np.array([[across, 0, (left + 0.5) * across - 0.5 - x1], [0, down, (top + 0.5) * down - 0.5 - y1]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return _binary(cv2.warpAffine(patch.pixels * 255, source, (right - left, bottom - top), flags=flags), left, top)


def _binary(soft: NDArray[Any], left: int, top: int) -> Patch:
    """Threshold at half the peak, not at 0.5, so that an object which shrinks to one pixel keeps that pixel."""
    pixels = (soft > soft.max() // 2).view(np.uint8)
    x, y, width, height = cv2.boundingRect(pixels)
    return Patch(pixels[y : y + height, x : x + width], left + x, top + y) if width else NO_MASK
