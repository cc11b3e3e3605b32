"""The optimiser."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fpn_det.fast.accelerate import is_accelerated
from fpn_det.fast.kernels import exact_product
from fpn_det.fast.modules.layers import product
from fpn_det.schema.training import OptimSettings
from fpn_det.training.optim.backbone_rates import USUAL, filled, lr_factors
from fpn_det.training.optim.muon import muon, muon_weights

BatchNorm = nn.modules.batchnorm._BatchNorm
NORMS = (BatchNorm, nn.GroupNorm, nn.LayerNorm)
ADAM_EPS = 1e-8


class Group(NamedTuple):
    rule: str  # sgd, adamw or muon
    lr_factor: float
    weight_decay: float


class Optimizer:
    """torch's fused SGD or AdamW, and Muon for the layers that take it.

    They are called as functions, because `torch.optim`'s classes import the compiler: a second, and 100 MB.
    Fused kernels walk raw memory, and get flat views of the weights. Those of the CPU would copy each channels-last
    tensor, which doubles their time.
    """

    def __init__(self, model: Any, optim: OptimSettings) -> None:
        self.optim = filled(optim, USUAL)
        self.product = product if is_accelerated(model) else exact_product
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.lr_factors = lr_factors(model.backbone, self.optim)
        self.norms = {weight for own in model.modules() if isinstance(own, NORMS) for weight in own.parameters()}
        backbone = set(model.backbone.parameters())
        hidden = muon_weights(model, backbone)
        if not self.optim.muon_in_backbone:
            hidden -= backbone
        self._group(by_muon={name for name, weight in self.weights.items() if weight in hidden})

    def _group(self, by_muon: set[str]) -> None:
        """Give every weight its rule and a fresh state. `by_muon` counts only if that is the optimiser."""
        optim = self.optim
        self.by_muon = by_muon
        self.views: dict[str, Tensor] = {}
        self.states: dict[str, dict[str, Tensor]] = {}
        self.groups: dict[Group, list[str]] = defaultdict(list)
        for name, weight in self.weights.items():
            rule = "adamw" if optim.name == "muon" and name not in by_muon else optim.name
            factor = self.lr_factors.get(weight, 1.0)
            decay = optim.weight_decay if optim.decay_norms or weight not in self.norms else 0.0
            self.groups[Group(rule, factor, decay)].append(name)
            view = weight.detach() if rule == "muon" else weight.detach().as_strided([weight.numel()], [1])
            self.views[name] = view
            self.states[name] = _new_state(rule, view)

    def step(self, lr: Tensor, clip_norm: float | None, loss_scale: Tensor | None) -> Tensor:
        """Use up the weights' gradients, which are `loss_scale` times too large. Returns their true norm."""
        for weight, view in zip(self.weights.values(), self.views.values(), strict=True):
            # Autograd lays a gradient out as its weight is.
            view.grad = None if weight.grad is None else _viewed_as(view, weight.grad)
        gradients = [view.grad for view in self.views.values() if view.grad is not None]
        if loss_scale is not None:
            torch._foreach_mul_(gradients, 1 / loss_scale)
        norm = nn.utils.get_total_norm(gradients)
        if clip_norm:
            nn.utils.clip_grads_with_norm_(self.views.values(), clip_norm, norm)
        overflow = None if loss_scale is None else ~norm.isfinite()
        for group, names in self.groups.items():
            if names := [name for name in names if self.views[name].grad is not None]:
                self._update(group, names, lr * group.lr_factor, overflow)
        for view in self.views.values():
            view.grad = None
        return norm

    def _update(self, group: Group, names: list[str], lr: Tensor, overflow: Tensor | None) -> None:
        """After an overflow nothing changes."""
        weights = [self.views[name] for name in names]
        gradients: list[Any] = [weight.grad for weight in weights]
        state: dict[str, Any] = {key: [self.states[name][key] for name in names] for key in self.states[names[0]]}
        fused: dict[str, Any] = {"lr": lr, "weight_decay": group.weight_decay, "fused": True, "maximize": False}
        fused["found_inf"] = None if overflow is None else overflow.float()
        if group.rule == "sgd":
            momenta = state["momentum_buffer"]
            sgd(weights, gradients, momenta, momentum=self.optim.momentum, dampening=0, nesterov=False, **fused)
        elif group.rule == "adamw":
            fused |= {"beta1": self.optim.betas[0], "beta2": self.optim.betas[1], "eps": ADAM_EPS, "amsgrad": False}
            adamw(weights, gradients, state["exp_avg"], state["exp_avg_sq"], [], state["step"], **fused)
        else:
            if overflow is not None:  # a gradient that equals the momentum leaves it as it is
                for gradient, momentum in zip(gradients, state["momentum_buffer"], strict=True):
                    torch.where(overflow, momentum, gradient, out=gradient)
                lr = lr * ~overflow
            muon(weights, gradients, state["momentum_buffer"], lr, group.weight_decay, self.product)

    def state_dict(self) -> dict[str, Any]:
        """By the weights' names and in their shapes, so that it depends on neither their groups nor their layout."""
        return {name: on_cpu(self._state_of(name)) for name in self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A run keeps the rule that each weight began with, even if a head has since declared other output layers."""
        by_muon = {name for name, saved in state.items() if "momentum_buffer" in saved}
        if self.optim.name == "muon" and by_muon != self.by_muon:
            self._group(by_muon)
        for name, saved in state.items():
            own = self._state_of(name)
            for key, value in saved.items():
                own[key].copy_(value)

    def _state_of(self, name: str) -> dict[str, Tensor]:
        return {k: v if k == "step" else _viewed_as(self.weights[name], v) for k, v in self.states[name].items()}


def _new_state(rule: str, weight: Tensor) -> dict[str, Tensor]:
    if rule != "adamw":
        return {"momentum_buffer": torch.zeros_like(weight)}
    step = weight.new_zeros((), dtype=torch.float32)
    return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


def _viewed_as(like: Tensor, dense: Tensor) -> Tensor:
    """The memory of `dense` in the shape and layout of `like`."""
    return dense.as_strided(like.shape, like.stride())


def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """For saving: a file of GPU tensors would not open plainly on a machine without one."""
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}
