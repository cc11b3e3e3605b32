"""Any of timm's models as a body. What it declares is checked by running it on two small images."""

import re
from typing import Any

import timm
import torch
from timm.layers import DropPath as TimmDropPath
from timm.models import resnet as timm_resnet
from torch import Tensor, nn

from fpn_det.errors import UserError, in_brief
from fpn_det.models.body import STRIDES, Body, freeze_unused, try_out, weights_behind
from fpn_det.models.drop_path import DropPath
from fpn_det.models.resnet import BasicBlock, Bottleneck
from fpn_det.models.timm_convnext import adopt_convnext

STEM = re.compile(r"(model\.)?(stem|patch_embed)")
BLOCKS: dict[type, type] = {timm_resnet.BasicBlock: BasicBlock, timm_resnet.Bottleneck: Bottleneck}


@torch.inference_mode(False)
@torch.enable_grad()
def timm_body(name: str, drop_path: float | None = None) -> Body:
    # A name with a source, such as hf-hub:, would let a checkpoint start a download.
    if ":" in name or not timm.is_model(name):
        raise _refusal(f"timm has no model called {name!r}")
    try:
        network = _features(name) if drop_path is None else _features(name, drop_path_rate=drop_path)
    except Exception as error:  # each family fails in its own way
        raise _refusal(f"timm cannot build {name} as a backbone for any image size ({in_brief(error)})") from error
    if drop_path:
        _draw_from_seeds(network, name)
    adopt_convnext(network)
    strides = network.feature_info.reduction()
    widths = network.feature_info.channels()
    if not set(STRIDES) <= set(strides):
        raise _refusal(f"{name} has maps at strides {strides}, and the pyramid needs 4, 8, 16 and 32")
    last_at = {stride: place for place, stride in enumerate(strides)}
    stages = [last_at[stride] for stride in STRIDES]
    channels = [widths[stage] for stage in stages]
    maps, channels_last = try_out(network, stages, channels, STRIDES, lambda reason: _refusal(f"{name} {reason}"))

    weights = [weights_behind(maps[stage]) for stage in stages]
    if 2 in last_at:
        stem = weights_behind(maps[last_at[2]])
    else:
        stem = weights[0] & {weight for path, weight in network.named_parameters() if STEM.match(path)}
    freeze_unused(network, weights)
    for block in network.modules():
        if type(block) in BLOCKS and _is_plain(block):
            block.__class__ = BLOCKS[type(block)]  # the same maths, and the fast path knows ours
    statistics = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
    unnormalised = any(isinstance(layer, nn.LayerNorm) for layer in network.modules())
    last = network.feature_info.module_name()[stages[-1]].replace(".", "_")  # as timm flattens it
    separable = isinstance(network, nn.ModuleDict) and list(network)[-1] == last and not channels_last
    last_stage = last if separable and set(network[last].parameters()) >= weights[-1] - weights[-2] else None
    return Body(network, stages, channels, [stem, *weights], last_stage, *statistics, channels_last, unnormalised)


def pretrained_weights(name: str, classifier: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """From a classifier's state dict, or else from the hub."""
    if classifier is None:
        return _features(name, pretrained=True).state_dict()
    # Only as a whole classifier does every timm model refuse weights that lack some of its layers.
    timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"state_dict": dict(classifier)})
    return _features(name, pretrained=True, pretrained_cfg_overlay={"state_dict": dict(classifier)}).state_dict()


def _features(name: str, **options: Any) -> Any:
    if name.startswith(("swin", "swinv2")):  # or it takes only the size that it was trained at
        options["strict_img_size"] = False
    return timm.create_model(name, features_only=True, **options)


def _draw_from_seeds(network: nn.Module, name: str) -> None:
    """timm has placed the stochastic depth. Its own layers would draw from torch's generator, not for each image."""
    placed = {path: layer for path, layer in network.named_modules() if isinstance(layer, TimmDropPath)}
    if not placed:
        raise UserError(f"model.backbone.drop_path: {name} has no stochastic depth. Leave that key out.")
    for path, layer in placed.items():
        network.set_submodule(path, DropPath(layer.drop_prob))


def _is_plain(block: nn.Module) -> bool:
    """No attention, anti-aliasing, stochastic depth or other activation, which our blocks would skip."""
    return all(
        name.startswith(("conv", "bn", "downsample"))
        or type(part) is (nn.ReLU if name.startswith("act") else nn.Identity)
        for name, part in block.named_children()
    )


def _refusal(reason: str) -> UserError:
    return UserError(f"model.backbone.name: {reason}. Try resnet50.tv_in1k, or see docs/backbones.md.")
