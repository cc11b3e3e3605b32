"""Any of timm's models as a body. What it declares is checked by running it on two small images."""

import re
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import resnet as timm_resnet
from torch import Tensor, nn

from fpn_det.errors import UserError, in_brief
from fpn_det.models.body import STRIDES, Body
from fpn_det.models.resnet import BasicBlock, Bottleneck

TRIAL_SIZES = (32, 96), (160, 64)  # padded sides are multiples of 32
STEM = re.compile(r"(model\.)?(stem|patch_embed)")
BLOCKS: dict[type, type] = {timm_resnet.BasicBlock: BasicBlock, timm_resnet.Bottleneck: Bottleneck}


@torch.inference_mode(False)
@torch.enable_grad()
def timm_body(name: str) -> Body:
    # A name with a source, such as hf-hub:, would let a checkpoint start a download.
    if ":" in name or not timm.is_model(name):
        raise _refusal(f"timm has no model called {name!r}")
    try:
        network = _features(name)
    except Exception as error:  # each family fails in its own way
        raise _refusal(f"timm cannot build {name} as a backbone for any image size ({in_brief(error)})") from error
    strides, widths = network.feature_info.reduction(), network.feature_info.channels()
    if not set(STRIDES) <= set(strides):
        raise _refusal(f"{name} has maps at strides {strides}, and the pyramid needs 4, 8, 16 and 32")
    last_at = {stride: place for place, stride in enumerate(strides)}
    stages = [last_at[stride] for stride in STRIDES]
    channels = [widths[stage] for stage in stages]
    maps, channels_last = _trial(name, network, stages, channels)

    weights = [_weights_behind(maps[stage]) for stage in stages]
    if 2 in last_at:
        stem = _weights_behind(maps[last_at[2]])
    else:
        stem = weights[0] & {weight for path, weight in network.named_parameters() if STEM.match(path)}
    for unused in set(network.parameters()).difference(*weights):
        unused.requires_grad_(False)  # several processes would wait for its gradient
    for block in network.modules():
        if type(block) in BLOCKS and _is_plain(block):
            block.__class__ = BLOCKS[type(block)]  # the same maths, and the fast path knows ours
    statistics = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
    unnormalised = any(isinstance(layer, nn.LayerNorm) for layer in network.modules())
    last = network.feature_info.module_name()[stages[-1]].replace(".", "_")  # as timm flattens it
    separable = isinstance(network, nn.ModuleDict) and list(network)[-1] == last and not channels_last
    last_stage = last if separable and set(network[last].parameters()) >= weights[-1] - weights[-2] else None
    return Body(network, stages, channels, [stem, *weights], last_stage, *statistics, channels_last, unnormalised)


def pretrained_weights(name: str, file: Path | None) -> dict[str, Tensor]:
    """From the file, or else from the hub."""
    source: dict[str, Any] = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(file)} if file else None}
    if file:
        # Only as a whole classifier does every timm model refuse a file that lacks some of its layers.
        timm.create_model(name, **source)
    return _features(name, **source).state_dict()


def _features(name: str, **options: Any) -> Any:
    if name.startswith(("swin", "swinv2")):  # or it takes only the size that it was trained at
        options["strict_img_size"] = False
    return timm.create_model(name, features_only=True, **options)


def _trial(name: str, network: nn.Module, stages: list[int], channels: list[int]) -> tuple[list[Tensor], bool]:
    """The maps of the last image, and whether their channels come last."""
    found, wanted = [], []
    network.eval()
    for height, width in TRIAL_SIZES:
        try:
            maps = network(torch.zeros(1, 3, height, width))
        except Exception as error:
            raise _refusal(f"{name} does not take images of any size ({in_brief(error)})") from error
        found += [tuple(maps[stage].shape[1:]) for stage in stages]
        wanted += [(c, height // stride, width // stride) for c, stride in zip(channels, STRIDES, strict=True)]
    network.train()
    if found not in (wanted, [(h, w, c) for c, h, w in wanted]):
        raise _refusal(f"the maps of {name} do not cover the image at strides 4 to 32, so anchors would be misplaced")
    return maps, found != wanted


def _weights_behind(result: Tensor) -> set[nn.Parameter]:
    """Read from autograd's graph, since a model need not list its layers in the order in which they run."""
    nodes: list[Any] = [result.grad_fn]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        nodes += (new := {earlier for earlier, _ in node.next_functions} - seen)
        seen |= new
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _is_plain(block: nn.Module) -> bool:
    """No attention, anti-aliasing, stochastic depth or other activation, which our blocks would skip."""
    return all(
        name.startswith(("conv", "bn", "downsample"))
        or type(part) is (nn.ReLU if name.startswith("act") else nn.Identity)
        for name, part in block.named_children()
    )


def _refusal(reason: str) -> UserError:
    return UserError(f"model.backbone.name: {reason}. Try resnet50.tv_in1k, or see docs/backbones.md.")
