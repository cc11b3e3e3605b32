"""The fused optimisers, and the moving average of the weights."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.schema.training import OptimSettings

BatchNorm = nn.modules.batchnorm._BatchNorm
NORMS = (BatchNorm, nn.GroupNorm, nn.LayerNorm)


def build_optimizer(model: nn.Module, optim: OptimSettings) -> torch.optim.Optimizer:
    """Each parameter group has a `factor`, its multiple of the learning rate."""
    norms = {weight for module in model.modules() if isinstance(module, NORMS) for weight in module.parameters()}
    kinds = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            factor = optim.backbone_lr_factor if name.startswith("backbone.") else 1.0
            decay = optim.weight_decay if optim.decay_norms or weight not in norms else 0.0
            kinds[factor, decay].append(weight)
    groups = [{"params": weights, "factor": f, "weight_decay": decay} for (f, decay), weights in kinds.items()]
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, optim.lr, (optim.betas[0], optim.betas[1]), fused=True)
    sgd = torch.optim.SGD(groups, optim.lr, optim.momentum, fused=True)
    # Left to itself, fused SGD keeps uninitialised memory as its momentum when the loss scaler skips the first step.
    for weights in kinds.values() if optim.momentum else ():
        sgd.state.update({weight: {"momentum_buffer": torch.zeros_like(weight)} for weight in weights})
    return sgd


def optimizer_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Any]:
    """By the weights' names, so that it does not depend on how they are grouped."""
    return {name: on_cpu(optimizer.state[w]) for name, w in model.named_parameters() if w in optimizer.state}


def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """For saving: a file of GPU tensors would not open plainly on a machine without one."""
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def load_optimizer_state(optimizer: torch.optim.Optimizer, model: nn.Module, state: dict[str, Any]) -> None:
    for name, moments in state.items():
        weight = model.get_parameter(name)
        # Fused kernels walk raw memory, so each moment must be laid out exactly as its weight is now.
        optimizer.state[weight] = {
            key: value.to(weight.device, copy=True) if key == "step" else torch.empty_like(weight).copy_(value)
            for key, value in moments.items()
        }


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

    @torch.no_grad()
    def update(self) -> None:
        # Until the run is long enough for `decay`, the average spans about its last tenth.
        decay = min(self.decay, self.updates / (self.updates + 9))
        self.updates += 1
        if self.averages:
            torch._foreach_lerp_(list(self.averages.values()), list(self.current.values()), 1 - decay)
