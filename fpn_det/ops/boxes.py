"""Arithmetic on x1 y1 x2 y2 boxes in continuous pixels, with any leading dimensions."""

import torch
from torch import Tensor


def full_precision(values: Tensor) -> Tensor:
    """At least float32: bfloat16 cannot tell pixel 1000 from pixel 1002."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def box_sides(boxes: Tensor) -> Tensor:
    """[..., 4] -> [..., 2] width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., M, 4] and [..., N, 4] -> [..., M, N]. Boxes of no area overlap nothing."""
    a = first[..., :, None, :]
    b = second[..., None, :, :]
    width = (torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])).clamp(min=0)
    height = (torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])).clamp(min=0)
    shared = width * height
    return torch.where(shared > 0, shared / (box_area(a) + box_area(b) - shared), 0)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Keep [B, N, 4] boxes inside their images, of [B, 2] height and width."""
    limits = sizes.flip(1).repeat(1, 2)[:, None]
    return torch.minimum(boxes.clamp(min=0), limits)


def is_larger(boxes: Tensor, min_side: float) -> Tensor:
    """Whether both sides exceed `min_side`; false for a box that holds NaN."""
    return (box_sides(boxes) > min_side).all(-1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Choose rows in each image: [B, N, ...] and [B, K] -> [B, K, ...]."""
    trailing = values.shape[2:]
    return values.gather(1, index.reshape(*index.shape, *[1] * len(trailing)).expand(-1, -1, *trailing))
