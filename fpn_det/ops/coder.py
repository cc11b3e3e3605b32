"""A box as four numbers relative to another box (Faster R-CNN paper, eq. 2)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fpn_det.ops.boxes import box_sides

MAX_LOG_SCALE = math.log(1000 / 16)  # keeps exp() finite while the network is still wild


@dataclass(frozen=True)
class BoxCoder:
    """The weights bring the shifts and the log scales to about unit variance."""

    shift_weight: float = 1.0
    scale_weight: float = 1.0

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        """[..., 4] boxes -> [..., 4] deltas dx dy dw dh."""
        centre, sides = _centre_and_sides(boxes)
        reference_centre, reference_sides = _centre_and_sides(references)
        shift = self.shift_weight * (centre - reference_centre) / reference_sides
        return torch.cat([shift, self.scale_weight * torch.log(sides / reference_sides)], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """[..., 4] deltas -> [..., 4] boxes."""
        reference_centre, reference_sides = _centre_and_sides(references)
        centre = reference_centre + deltas[..., :2] / self.shift_weight * reference_sides
        half = (deltas[..., 2:] / self.scale_weight).clamp(max=MAX_LOG_SCALE).exp() * reference_sides / 2
        return torch.cat([centre - half, centre + half], -1)


def stage_coder(stage: int) -> BoxCoder:
    """A box head's. Each stage of a cascade, counted from 0, gets better boxes and so has larger weights."""
    return BoxCoder(shift_weight=10 * (stage + 1), scale_weight=5 * (stage + 1))


def _centre_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sides = box_sides(boxes)
    return boxes[..., :2] + sides / 2, sides
