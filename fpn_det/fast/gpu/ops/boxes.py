"""Matching and NMS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_det.fast.gpu.launch import blocks, kernel

MATCH_BLOCK, NMS_BLOCK = 512, 64  # boxes; with more, NMS runs out of registers


def overlaps(boxes: Tensor, objects: Tensor, valid: Tensor, find_best: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As `Matcher.overlaps`. Padding after the last object costs nothing."""
    count, total = boxes.shape[:2]
    boxes = boxes if boxes[0].is_contiguous() else boxes.contiguous()  # all images share one tensor of anchors
    highest = boxes.new_empty(count, total)
    best = boxes.new_zeros(valid.shape)
    target = torch.empty_like(highest, dtype=torch.int64)
    is_best = torch.zeros_like(highest, dtype=torch.bool)
    ends = (valid * torch.arange(1, valid.shape[1] + 1, device=valid.device)).amax(1)
    objects = torch.where(valid[..., None], objects, 0).to(boxes.dtype).contiguous()
    shape = total, valid.shape[1], boxes.stride(0)
    for mark_best in (False, True) if find_best else (False,):
        # Without fused multiply-adds, so that IoUs round as `pairwise_iou`'s do, and ties fall alike.
        arguments = boxes, objects, ends, best, highest, target, is_best, *shape, mark_best, MATCH_BLOCK
        _overlap((blocks(total, MATCH_BLOCK), count), *arguments, enable_fp_fusion=False)
    return highest, target, is_best


def survivors(boxes: Tensor, groups: Tensor, order: Tensor, counts: Tensor, iou: float, cap: int) -> Tensor:
    """As `NMS.survivors`, stopping at the cap."""
    total = order.shape[1]
    cap = min(cap, total)
    survives = torch.zeros_like(order, dtype=torch.bool)
    kept = boxes.new_empty(len(boxes), 5, cap + NMS_BLOCK)
    inputs = (part.contiguous() for part in (boxes, groups, order, counts))
    _suppress((len(boxes),), *inputs, kept, survives, total, cap, float(iou), NMS_BLOCK, num_warps=8)
    return survives


@triton.jit
def _load_box(first: tl.tensor, step: tl.tensor, real: tl.tensor) -> tl.tuple:
    x1, y1 = tl.load(first, real, 0), tl.load(first + step, real, 0)
    return x1, y1, tl.load(first + 2 * step, real, 0), tl.load(first + 3 * step, real, 0)


@triton.jit
def _shared_and_union(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0)
    shared = width * tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0)
    return shared, (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared


@kernel("total", "room", "stride")
def _overlap(
    boxes: tl.tensor,
    objects: tl.tensor,
    ends: tl.tensor,
    best: tl.tensor,
    highest: tl.tensor,
    target: tl.tensor,
    is_best: tl.tensor,
    total: tl.tensor,
    room: tl.tensor,
    stride: tl.tensor,
    MARK_BEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first pass finds each box's and each object's highest IoU. The second marks the objects' best boxes."""
    image = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = index < total
    box = _load_box(boxes + image * stride + 4 * index, 1, real)
    top = tl.min(tl.where(real, box[1], float("inf")))
    bottom = tl.max(box[3])  # consecutive anchors lie in a row
    most = tl.zeros((BLOCK,), tl.float32)
    owner = tl.zeros((BLOCK,), tl.int32)
    marked = index < 0
    for number in range(tl.load(ends + image).to(tl.int32)):
        thing = _load_box(objects + 4 * (image * room + number), 1, image >= 0)
        if (thing[1] < bottom) & (top < thing[3]):
            shared, union = _shared_and_union(thing, box)
            iou = tl.where(shared > 0, tl.div_rn(shared, tl.where(shared > 0, union, 1)), 0)
            if MARK_BEST:
                marked |= (iou == tl.load(best + image * room + number)) & (iou > 0)
            else:
                owner = tl.where(iou > most, number, owner).to(tl.int32)
                most = tl.maximum(iou, most)
                tl.atomic_max(best + image * room + number, tl.max(iou), sem="relaxed")
    if MARK_BEST:
        tl.store(is_best + image * total + index, marked, real)
    else:
        tl.store(highest + image * total + index, most, real)
        tl.store(target + image * total + index, owner.to(tl.int64), real)


@triton.jit
def _beats(a: tl.tuple, a_group: tl.tensor, b: tl.tuple, b_group: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """[A, B]: which pairs are of one group, and overlap too much."""
    down = a[0][:, None], a[1][:, None], a[2][:, None], a[3][:, None]
    shared, union = _shared_and_union(down, (b[0][None, :], b[1][None, :], b[2][None, :], b[3][None, :]))
    return (shared > limit * union) & (a_group[:, None] == b_group[None, :])


@kernel("total", "cap")
def _suppress(
    boxes: tl.tensor,
    groups: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    kept: tl.tensor,
    survives: tl.tensor,
    total: tl.tensor,
    cap: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Walk one image's boxes, best first, a block at a time. `kept` has five rows: the survivors' sides and groups."""
    image = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, BLOCK)
    count = tl.load(counts + image).to(tl.int32)
    room = cap + BLOCK
    kept += image * 5 * room
    found, start = 0, 0
    while (start < count) & (found < cap):
        alive = start + i < count
        index = image * total + tl.load(order + image * total + start + i, alive, 0)
        box = _load_box(boxes + 4 * index, 1, alive)
        group = tl.load(groups + index).to(tl.float32)
        beaten = tl.zeros((BLOCK, BLOCK), tl.int1)
        for first in range(0, found, BLOCK):
            rivals = kept + first + i
            real = first + i < found
            beaten |= _beats(_load_box(rivals, room, real), tl.load(rivals + 4 * room, real, -1), box, group, limit)
        alive &= tl.max(beaten.to(tl.int32), 0) == 0
        beats = _beats(box, group, box, group, limit) & (i[:, None] < i[None, :])
        keep, changed = alive, 1
        while changed > 0:  # each round settles at least one more box, and a few settle all
            new = alive & (tl.max((beats & keep[:, None]).to(tl.int32), 0) == 0)
            changed = tl.max((new != keep).to(tl.int32))
            keep = new
        slot = kept + found + tl.cumsum(keep.to(tl.int32), 0) - 1
        for side in tl.static_range(4):
            tl.store(slot + side * room, box[side], keep)
        tl.store(slot + 4 * room, group, keep)
        tl.store(survives + image * total + start + i, keep, keep)
        found, start = found + tl.sum(keep.to(tl.int32)), start + BLOCK
        tl.debug_barrier()  # other threads read these survivors next
