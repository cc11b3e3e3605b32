"""The moving average of the weights, which evaluation and checkpoints use."""

import torch
from torch import Tensor, nn

from fpn_det.training.optim.optimizer import BatchNorm


class MovingAverage:
    """An exponential average of all that training changes. With `decay` 0 it holds nothing."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.updates = 0
        changing: dict[str, Tensor] = {name: w for name, w in model.named_parameters() if w.requires_grad}
        for prefix, module in model.named_modules():
            if isinstance(module, BatchNorm) and module.training:
                changing |= {name: b for name, b in module.named_buffers(prefix) if b.is_floating_point()}
        self.current = changing if decay else {}
        self.averages = {name: weight.detach().clone() for name, weight in self.current.items()}

    def advance(self) -> float:
        """Count an update, and return the weight that it gives to the current values."""
        # Until the run is long enough for `decay`, the average spans about its last tenth.
        decay = min(self.decay, self.updates / (self.updates + 9))
        self.updates += 1
        return 1 - decay

    @torch.no_grad()
    def update(self, weight: Tensor) -> None:
        for name, average in self.averages.items():
            average.lerp_(self.current[name], weight.to(average.dtype))
