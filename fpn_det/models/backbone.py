"""The bottom-up pathway: a timm network that gives C2..C5."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import freeze_batch_norm_2d
from timm.models.resnet import Bottleneck
from torch import Tensor, nn

from fpn_det.errors import UserError
from fpn_det.schema.model import BackboneSettings
from fpn_det.structures import Images

STRIDES = (4, 8, 16, 32)


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, frozen_stages: int = 2, frozen_norm: bool = True, stride_in_1x1: bool = False):
        super().__init__()
        self.body = _create(name)
        self.last_stage = nn.Sequential()  # empty unless the body ends at C4
        for block in self.body.modules() if stride_in_1x1 else ():
            if isinstance(block, Bottleneck):
                block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
        features = self.body.feature_info
        strides = features.reduction()
        if not set(STRIDES) <= set(strides) or getattr(self.body, "output_fmt", "NCHW") != "NCHW":
            raise UserError(f"model.backbone.name: {name} has no [C, H, W] maps at strides 4 to 32. Try resnet50.")
        self.stages = [strides.index(stride) for stride in STRIDES]
        self.channels = [features.channels()[stage] for stage in self.stages]
        for statistic in "mean", "std":
            self.register_buffer(
                statistic, 255 * torch.tensor(self.body.pretrained_cfg[statistic], dtype=torch.float32)
            )

        frozen = [
            end for end, stride in zip(features.module_name(), strides, strict=True) if stride <= 2**frozen_stages
        ]
        for path, layer in list(_layers_up_to(self.body, frozen[-1])) if frozen else []:
            self.body.set_submodule(path, freeze_batch_norm_2d(layer).requires_grad_(False))
        if frozen_norm:
            freeze_batch_norm_2d(self.body)

    def forward(self, images: Images) -> list[Tensor]:
        maps = self.body(self.normalise(images))
        return [maps[stage] for stage in self.stages]

    def end_at_c4(self, keep_last_stage: bool) -> None:
        """Take the last stage out of the body: for a head to run on each RoI, or for good."""
        name = self.body.feature_info.module_name()[-1].replace(".", "_")
        if not isinstance(self.body, nn.ModuleDict) or list(self.body)[-1] != name:
            raise UserError("model.neck.kind=c4 needs a backbone whose last stage can be cut off. Try a ResNet.")
        stage = self.body.pop(name)
        if keep_last_stage:
            self.last_stage.add_module(name, stage)
        self.stages, self.last_stage_channels = self.stages[:-1], self.channels.pop()

    def run_last_stage(self, rois: Tensor) -> Tensor:
        """A method, so that a head can call the stage without also listing its weights."""
        return self.last_stage(rois)

    def normalise(self, images: Images) -> Tensor:
        """-> [B, 3, H, W] with the statistics that the weights were trained on, and zeros in the padding."""
        pixels, sizes = images
        count, height, width, _ = pixels.shape
        rows = torch.arange(height, device=sizes.device) < sizes[:, :1]
        columns = torch.arange(3 * width, device=sizes.device) < 3 * sizes[:, 1:]
        # Whole rows at a time: broadcasting over a last axis of 3 is several times slower.
        values = (pixels.flatten(2) - self.mean.repeat(width)) * (columns / self.std.repeat(width))[:, None]
        return (values * rows[..., None]).view(count, height, width, 3).permute(0, 3, 1, 2)


def load_imagenet_weights(backbone: Backbone, settings: BackboneSettings) -> None:
    """Fill the backbone from the hub or from a local file, unless it is to start at random."""
    if not settings.pretrained:
        return
    file = settings.weights and Path(settings.weights).expanduser()
    if file and not file.is_file():
        raise UserError(f"model.backbone.weights: {file} is not a file. Give the path of the ImageNet weights.")
    source: dict[str, Any] = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(file)} if file else None}
    try:
        if file:
            # Only as a whole classifier does every timm model refuse a file that lacks some of its layers.
            timm.create_model(settings.name, **source)
        trained = timm.create_model(settings.name, features_only=True, **source).state_dict()
    except Exception as error:  # timm passes on whatever the network, the hub or the file's reader raised
        raise UserError(
            f"The ImageNet weights of {settings.name} could not be read from {file or 'huggingface.co'} "
            f"({' '.join(str(error).split())[:200]}). "
            "Give a file of them with model.backbone.weights=FILE, or go without: model.backbone.pretrained=false."
        ) from error
    for part in backbone.body, backbone.last_stage:
        part.load_state_dict({key: trained[key] for key in part.state_dict()})


def _create(name: str) -> Any:
    # A name with a source, such as hf-hub:, would let a checkpoint start a download.
    if ":" in name or not timm.is_model(name):
        raise UserError(f"model.backbone.name: timm has no model called {name!r}. Try resnet18 or resnet50.")
    try:
        return timm.create_model(name, features_only=True)
    except RuntimeError as error:
        raise UserError(f"model.backbone.name: {error} Try resnet50.tv_in1k.") from error


def _layers_up_to(body: nn.Module, end: str) -> Iterator[tuple[str, nn.Module]]:
    """The innermost layers, from the first to the last one inside the module called `end`."""
    reached = False
    for path, module in body.named_modules():
        # timm turns some dots of a module's name into underscores.
        inside = f"{path}.".replace(".", "_").startswith(f"{end}.".replace(".", "_"))
        if reached and not inside:
            return
        reached |= inside
        if next(module.parameters(recurse=False), None) is not None:
            yield path, module
