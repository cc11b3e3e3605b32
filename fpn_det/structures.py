"""The tensors that enter and leave a model.

A batch is padded to one shape, and `valid` marks the rows that are real. Boxes are x1 y1 x2 y2 in continuous
pixels of the network's input. Labels count the classes from 0. Named tuples pass through torch's loader and
its memory pinning as they are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Images(NamedTuple):
    pixels: Tensor  # [B, H, W, 3] RGB from 0 to 255, uint8 or float, padded on the right and below
    sizes: Tensor  # [B, 2] int64: height and width without the padding


class Masks(NamedTuple):
    """Each object's bitmap, cut to a window that holds all of it, so that a small object takes little memory."""

    pixels: Tensor  # [B, P] uint8 of 0 and 1: an image's windows, row by row and one after another, and then padding
    windows: Tensor  # [B, G, 4] int64, inside the image; empty for padding, and for an object without a mask


class Targets(NamedTuple):
    boxes: Tensor  # [B, G, 4] with G >= 1, even when no image has an object
    labels: Tensor  # [B, G] int64
    valid: Tensor  # [B, G] bool
    masks: Masks | None = None
    unlabelled: Tensor | None = None  # [B, K] bool: classes that may have objects without a label in the image


class Batch(NamedTuple):
    images: Images
    targets: Targets
    seeds: Tensor  # [B] int64: the model's only source of randomness, so a step is a function of its batch


class Proposals(NamedTuple):
    boxes: Tensor  # [B, N, 4]; an RPN gives them best first
    scores: Tensor  # [B, N] logits
    valid: Tensor  # [B, N] bool


class Detections(NamedTuple):
    boxes: Tensor  # [B, N, 4], best first
    scores: Tensor  # [B, N]
    labels: Tensor  # [B, N] int64
    valid: Tensor  # [B, N] bool
    masks: Tensor | None = None  # [B, N, side, side] probabilities, each spanning its box


def map_tensors[Structure](change: Callable[[Tensor], Tensor], structure: Structure) -> Structure:
    """Change every tensor in nested tuples, such as the above, and dicts."""
    own: Any = structure
    if isinstance(own, Tensor):
        own = change(own)
    elif isinstance(own, dict):
        own = {name: map_tensors(change, part) for name, part in own.items()}
    elif isinstance(own, tuple):
        own = getattr(own, "_make", tuple)(map_tensors(change, part) for part in own)
    return own


def tensors_of(structure: Any) -> list[Tensor]:
    """List the tensors of a structure, in the order in which `map_tensors` visits them."""
    if isinstance(structure, dict | tuple | list):
        parts = structure.values() if isinstance(structure, dict) else structure
        return [tensor for part in parts for tensor in tensors_of(part)]
    return [structure] if isinstance(structure, Tensor) else []


def to_device[Structure](structure: Structure, device: torch.device) -> Structure:
    """Move every tensor to the device. Copies to a GPU are asynchronous."""
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), structure)
