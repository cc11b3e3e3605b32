"""The tensors that enter and leave a model.

A batch is padded to one shape, and `valid` marks the rows that are real. Boxes are x1 y1 x2 y2 in continuous
pixels of the network's input. Labels count the classes from 0. Named tuples pass through torch's loader, its
memory pinning and DistributedDataParallel as they are.
"""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor


class Images(NamedTuple):
    pixels: Tensor  # [B, H, W, 3] RGB from 0 to 255, uint8 or float, padded on the right and below
    sizes: Tensor  # [B, 2] int64: height and width without the padding


class Targets(NamedTuple):
    boxes: Tensor  # [B, G, 4] with G >= 1, even when no image has an object
    labels: Tensor  # [B, G] int64
    valid: Tensor  # [B, G] bool


class Batch(NamedTuple):
    images: Images
    targets: Targets
    seeds: Tensor  # [B] int64: the model's only source of chance, so a step is a function of its batch


class Proposals(NamedTuple):
    boxes: Tensor  # [B, N, 4], best first
    scores: Tensor  # [B, N] objectness logits
    valid: Tensor  # [B, N] bool


class Detections(NamedTuple):
    boxes: Tensor  # [B, N, 4], best first
    scores: Tensor  # [B, N]
    labels: Tensor  # [B, N] int64
    valid: Tensor  # [B, N] bool


Structure = TypeVar("Structure", bound=tuple[Any, ...])


def to_device(structure: Structure, device: torch.device) -> Structure:
    """Move every tensor of one of the above. Copies to a GPU do not make the host wait."""
    queued = device.type == "cuda"
    parts = (p.to(device, non_blocking=queued) if isinstance(p, Tensor) else to_device(p, device) for p in structure)
    return type(structure)(*parts)
