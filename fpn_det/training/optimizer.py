"""The optimiser, and the moving average of the weights."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.fast.accelerate import is_accelerated
from fpn_det.fast.layers import product
from fpn_det.schema.training import OptimSettings
from fpn_det.training.muon import Muon, suits_muon

BatchNorm = nn.modules.batchnorm._BatchNorm
NORMS = (BatchNorm, nn.GroupNorm, nn.LayerNorm)


class Optimizer:
    """torch's fused SGD or AdamW, and Muon for the layers that take it.

    Fused kernels walk raw memory, and get flat views of the weights. Those of the CPU would copy each channels-last
    tensor, which doubles their time.
    """

    def __init__(self, model: nn.Module, optim: OptimSettings) -> None:
        norms = {weight for module in model.modules() if isinstance(module, NORMS) for weight in module.parameters()}
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.views: dict[str, Tensor] = {}
        kinds = defaultdict(list)
        for name, weight in self.weights.items():
            for_muon = optim.name == "muon" and suits_muon(name, weight)
            self.views[name] = weight.detach() if for_muon else weight.detach().as_strided([weight.numel()], [1])
            factor = optim.backbone_lr_factor if name.startswith("backbone.") else 1.0
            decay = optim.weight_decay if optim.decay_norms or weight not in norms else 0.0
            kinds[for_muon, factor, decay].append(self.views[name])
        groups: dict[bool, list[Any]] = {False: [], True: []}
        for (for_muon, factor, decay), views in kinds.items():
            groups[for_muon].append({"params": views, "factor": factor, "weight_decay": decay})
        self.parts = [_fused(groups[False], optim)]
        if groups[True]:
            multiply = product if is_accelerated(model) else torch.matmul
            self.parts.append(Muon(groups[True], optim.weight_decay, multiply))
        self.states = {view: part.state for part in self.parts for g in part.param_groups for view in g["params"]}

    def step(self, rate: float, clip_norm: float | None, scaler: torch.amp.GradScaler) -> Tensor:
        """Use up the weights' gradients. Returns their norm."""
        for weight, view in zip(self.weights.values(), self.views.values(), strict=True):
            # Autograd lays a gradient out as its weight is.
            view.grad, weight.grad = None if weight.grad is None else _viewed_as(view, weight.grad), None
        for part in self.parts:
            scaler.unscale_(part)
        norm = nn.utils.get_total_norm([view.grad for view in self.views.values() if view.grad is not None])
        if clip_norm:
            nn.utils.clip_grads_with_norm_(self.views.values(), clip_norm, norm)
        # The scaler would skip only the part that overflowed. For Muon it has to wait for the device in any case.
        overflowed = scaler.is_enabled() and len(self.parts) > 1 and not norm.isfinite()
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = rate * group["factor"]
            if not overflowed:
                scaler.step(part)
            part.zero_grad()
        # Fused kernels do not mark what they change, and the fast path would go on using its packed copies.
        torch.autograd.graph.increment_version(self.weights.values())
        return norm

    def state_dict(self) -> dict[str, Any]:
        """By the weights' names and in their shapes, so that it depends on neither their groups nor their layout."""
        return {
            name: on_cpu({k: v if k == "step" else _viewed_as(self.weights[name], v) for k, v in moments.items()})
            for name, view in self.views.items()
            if (moments := self.states[view].get(view))
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, moments in state.items():
            weight, view = self.weights[name], self.views[name]
            self.states[view][view] = {
                k: v.to(view.device, copy=True) if k == "step" else _viewed_as(view, torch.empty_like(weight).copy_(v))
                for k, v in moments.items()
            }


def _fused(groups: list[dict[str, Any]], optim: OptimSettings) -> torch.optim.Optimizer:
    if optim.name != "sgd":
        return torch.optim.AdamW(groups, optim.lr, (optim.betas[0], optim.betas[1]), fused=True)
    sgd = torch.optim.SGD(groups, optim.lr, optim.momentum, fused=True)
    # Left to itself, fused SGD keeps uninitialised memory as its momentum when the loss scaler skips the first step.
    for group in groups if optim.momentum else ():
        sgd.state.update({weight: {"momentum_buffer": torch.zeros_like(weight)} for weight in group["params"]})
    return sgd


def _viewed_as(like: Tensor, dense: Tensor) -> Tensor:
    """The memory of `dense` in the shape and layout of `like`."""
    return dense.as_strided(like.shape, like.stride())


def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """For saving: a file of GPU tensors would not open plainly on a machine without one."""
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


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
