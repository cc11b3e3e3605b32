"""How fast each layer of the backbone learns, and what suits each family of backbones."""

from dataclasses import replace
from typing import Any

from torch import nn

from fpn_det.models.backbone import Backbone
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.training import OptimSettings

# These families' first weights are strong, and fast learning would wipe out what they know.
GENTLE_FAMILIES = "convnext", "swin"
GENTLE = {"backbone_lr_factor": 0.3, "layer_decay": 0.85, "muon_in_backbone": False}
USUAL = {"backbone_lr_factor": 1.0, "layer_decay": 1.0, "muon_in_backbone": True}
CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


def with_backbone_rates(optim: OptimSettings, model: ModelSettings, saved: OptimSettings | None) -> OptimSettings:
    """Settle the keys that are unset, by the backbone's family. A run from before these keys goes on as it began."""
    if saved and saved.layer_decay is None:
        return filled(optim, {key: getattr(saved, key) for key in USUAL})
    is_gentle = model.backbone.name.startswith(GENTLE_FAMILIES) and model.backbone.pretrained
    return filled(optim, GENTLE if is_gentle and not model.custom.backbone else USUAL)


def filled(optim: OptimSettings, values: dict[str, Any]) -> OptimSettings:
    return replace(optim, **{key: value for key, value in values.items() if getattr(optim, key) is None})


def lr_factors(backbone: Backbone, optim: OptimSettings) -> dict[nn.Parameter, float]:
    """For each weight of the backbone, its multiple of the learning rate (Clark et al., 2020)."""
    assert optim.backbone_lr_factor is not None and optim.layer_decay is not None, "they have been settled"
    if optim.layer_decay == 1:
        return dict.fromkeys(backbone.parameters(), optim.backbone_lr_factor)
    later = _later_blocks(backbone)
    return {weight: optim.backbone_lr_factor * optim.layer_decay**count for weight, count in later.items()}


def _later_blocks(backbone: Backbone) -> dict[nn.Parameter, int]:
    """For each weight, how many blocks run after it. Stages go by their depth, and their blocks as listed."""
    parts = backbone.body, backbone.last_stage
    named = [pair for part in parts for pair in part.named_parameters()]
    named.sort(key=lambda pair: backbone.depths.get(pair[0], 0))
    block_of = {weight: block for part in parts for block in _blocks(part) for weight in block.parameters()}
    seen: set[nn.Module] = set()
    counts = {}
    for _, weight in reversed(named):
        own = {block_of[weight]} if weight in block_of else set()
        counts[weight] = len(seen - own)
        seen |= own
    return counts


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost numbered modules that consist of several layers."""
    found = []
    for name, child in module.named_children():
        is_block = name.isdigit() and not isinstance(child, CONTAINERS) and any(True for _ in child.children())
        found += [child] if is_block else _blocks(child)
    return found
