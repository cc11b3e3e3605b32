"""Matching and NMS that skip the pairs of boxes which cannot matter."""

import math

import torch
from torch import Tensor

from fpn_det.fast.cpu.jit import Kernel, Numbers

BLOCK = 64  # boxes that share one bounding box; consecutive anchors are neighbours

Box = tuple[float, float, float, float]


def overlaps(boxes: Tensor, objects: Tensor, valid: Tensor, find_best: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As `Matcher.overlaps`, testing a block of boxes only against the objects that its bounding box touches."""
    highest = boxes.new_zeros(boxes.shape[:2])
    target = torch.zeros_like(highest, dtype=torch.int64)
    is_best = torch.zeros_like(highest, dtype=torch.bool)
    best = boxes.new_zeros(torch.get_num_threads(), *valid.shape)
    tasks = len(boxes) * math.ceil(boxes.shape[1] / BLOCK)
    objects = objects.to(boxes.dtype)
    _overlap(tasks, boxes, objects, valid, highest, target, best, is_best, False)
    if find_best:
        _overlap(tasks, boxes, objects, valid, highest, target, best.amax(0, keepdim=True), is_best, True)
    return highest, target, is_best


def survivors(boxes: Tensor, groups: Tensor, order: Tensor, counts: Tensor, iou: float, cap: int) -> Tensor:
    """As `NMS.survivors`, testing a box only against the survivors of its group, and stopping at the cap."""
    survives = torch.zeros_like(order, dtype=torch.bool)
    newest = order.new_full((len(order), int(groups.max()) + 1), -1)
    _suppress(
        len(order), boxes.double(), groups, order, counts, float(iou), cap, newest, torch.empty_like(order), survives
    )
    return survives


def _box(boxes: Numbers, image: int, index: int) -> Box:
    return boxes[image, index, 0], boxes[image, index, 1], boxes[image, index, 2], boxes[image, index, 3]


def _touch(a: Box, b: Box) -> bool:
    return (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])


def _iou(a: Box, b: Box) -> float:
    """Of boxes that touch. The operations of `pairwise_iou` in their order, so that ties fall alike."""
    shared = (min(a[2], b[2]) - max(a[0], b[0])) * (min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@Kernel
def _overlap(
    task: int,
    thread: int,
    boxes: Numbers,
    objects: Numbers,
    valid: Numbers,
    highest: Numbers,
    target: Numbers,
    best: Numbers,
    is_best: Numbers,
    mark_best: bool,
) -> None:
    """The first pass finds each box's and each object's highest IoU. The second marks the objects' best boxes."""
    image, first = task % len(boxes), task // len(boxes) * BLOCK
    end = min(first + BLOCK, boxes.shape[1])
    bounds = _box(boxes, image, first)
    for index in range(first, end):
        box = _box(boxes, image, index)
        bounds = min(bounds[0], box[0]), min(bounds[1], box[1]), max(bounds[2], box[2]), max(bounds[3], box[3])
    for number in range(objects.shape[1]):
        thing = _box(objects, image, number)
        if not (valid[image, number] and _touch(thing, bounds)):
            continue
        for index in range(first, end):
            box = _box(boxes, image, index)
            if not _touch(thing, box):
                continue
            iou = _iou(thing, box)
            if mark_best:
                if iou > 0 and iou == best[0, image, number]:
                    is_best[image, index] = True
                continue
            if iou > best[thread, image, number]:
                best[thread, image, number] = iou
            if iou > highest[image, index]:
                highest[image, index], target[image, index] = iou, number


@Kernel
def _suppress(
    image: int,
    thread: int,
    boxes: Numbers,
    groups: Numbers,
    order: Numbers,
    counts: Numbers,
    threshold: float,
    cap: int,
    newest: Numbers,
    older: Numbers,
    survives: Numbers,
) -> None:
    """The survivors of each group form a list: `newest` is its head, and `older` its links."""
    kept = 0
    for place in range(counts[image]):
        index = order[image, place]
        box = _box(boxes, image, index)
        group = groups[image, index]
        rival = newest[image, group]
        while rival >= 0:
            other = _box(boxes, image, rival)
            if _touch(box, other) and _iou(box, other) > threshold:
                break
            rival = older[image, rival]
        if rival < 0:
            survives[image, place] = True
            older[image, index] = newest[image, group]
            newest[image, group] = index
            kept += 1
            if kept == cap:
                return
