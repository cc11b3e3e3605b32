"""Loss scaling, which keeps float16's small gradients from rounding to zero."""

from typing import Any

import torch
from torch import Tensor

FIRST_SCALE = 2.0**16
GROWTH_STEPS = 2000


class LossScaler:
    """The rule of torch's GradScaler, with all of its state in two tensors, so that a CUDA graph can hold it."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), FIRST_SCALE, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def update(self, overflow: Tensor) -> None:
        """Halve the scale after an overflow, and double it after many steps without one."""
        self.good_steps.add_(1).mul_(~overflow)
        grows = self.good_steps == GROWTH_STEPS
        self.scale.mul_(torch.where(overflow, 0.5, torch.where(grows & (2 * self.scale).isfinite(), 2.0, 1.0)))
        self.good_steps.mul_(~grows)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale.item(), "_growth_tracker": self.good_steps.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale.fill_(state["scale"])
        self.good_steps.fill_(state["_growth_tracker"])
