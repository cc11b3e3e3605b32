"""The mask head's targets, cropped from the objects' windows where they lie."""

import triton
import triton.language as tl
from torch import Tensor

from fpn_det.fast.gpu.launch import kernel
from fpn_det.ops.boxes import box_area
from fpn_det.structures import Masks

POINTS = 8  # that are sampled at once along a bin's row


def crop_masks(masks: Masks, sizes: Tensor, owners: Tensor, rois: Tensor, side: int, aligned: bool) -> Tensor:
    """As `ops.masks.crop_masks`."""
    crops = rois.new_empty(len(rois), side, side)
    areas = box_area(masks.windows)
    inputs = (part.contiguous() for part in (*masks, areas.cumsum(1) - areas, sizes, owners, rois))
    shape = masks.pixels.shape[1], areas.shape[1], side, aligned, triton.next_power_of_2(side), POINTS
    _crop((len(rois) * side,), crops, *inputs, *shape, enable_fp_fusion=False)
    return crops


@triton.jit
def _neighbours(point: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The pixels on both sides and their weights. A point up to one pixel outside the image reads its border."""
    inside = ((point >= -1) & (point <= length)).to(tl.float32)
    point = tl.minimum(tl.maximum(point, 0), length - 1)
    low = point.to(tl.int32)
    return (low, tl.minimum(low + 1, length - 1)), ((1 - (point - low)) * inside, (point - low) * inside)


@kernel("length", "room")
def _crop(
    crops: tl.tensor,
    pixels: tl.tensor,
    windows: tl.tensor,
    starts: tl.tensor,
    sizes: tl.tensor,
    owners: tl.tensor,
    rois: tl.tensor,
    length: tl.tensor,
    room: tl.tensor,
    SIDE: tl.constexpr,
    ALIGNED: tl.constexpr,
    COLUMNS: tl.constexpr,
    POINTS: tl.constexpr,
) -> None:
    """One row of one crop: RoIAlign with a point for each pixel that a bin covers."""
    roi = tl.program_id(0) // SIDE
    row = tl.program_id(0) % SIDE
    column = tl.arange(0, COLUMNS)
    image = tl.load(owners + 2 * roi)
    thing = image * room + tl.load(owners + 2 * roi + 1)
    height = tl.load(sizes + 2 * image).to(tl.int32)
    width = tl.load(sizes + 2 * image + 1).to(tl.int32)
    left = tl.load(windows + 4 * thing).to(tl.int32)
    top = tl.load(windows + 4 * thing + 1).to(tl.int32)
    right = tl.load(windows + 4 * thing + 2).to(tl.int32)
    bottom = tl.load(windows + 4 * thing + 3).to(tl.int32)
    bitmap = pixels + image * length + tl.load(starts + thing)

    x1, y1 = tl.load(rois + 4 * roi), tl.load(rois + 4 * roi + 1)
    wide = tl.load(rois + 4 * roi + 2) - x1
    high = tl.load(rois + 4 * roi + 3) - y1
    if ALIGNED:
        x1, y1 = x1 - 0.5, y1 - 0.5
    else:
        wide, high = tl.maximum(wide, 1), tl.maximum(high, 1)
    wide, high = tl.div_rn(wide, SIDE * 1.0), tl.div_rn(high, SIDE * 1.0)  # of a bin
    across = tl.ceil(wide).to(tl.int32)
    down = tl.ceil(high).to(tl.int32)

    total = tl.zeros((COLUMNS, POINTS), tl.float32)
    for first in range(0, across, POINTS):
        point = first + tl.arange(0, POINTS)[None, :]
        xs, x_weights = _neighbours(x1 + column[:, None] * wide + (point + 0.5) * wide / across, width)
        for step in range(down):
            ys, y_weights = _neighbours(y1 + row * high + (step + 0.5) * high / down, height)
            for i in tl.static_range(2):
                for j in tl.static_range(2):
                    seen = (point < across) & (xs[j] >= left) & (xs[j] < right)
                    seen = tl.where((ys[i] >= top) & (ys[i] < bottom), seen, False)
                    value = tl.load(bitmap + (ys[i] - top) * (right - left) + xs[j] - left, seen, 0)
                    total += y_weights[i] * x_weights[j] * value.to(tl.float32)
    mean = tl.sum(total, 1) / tl.maximum(across * down, 1)
    tl.store(crops + tl.program_id(0) * SIDE + column, mean, column < SIDE)
