"""The bottom-up pathway: a classifier's layers, which give C2..C5."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.errors import UserError
from fpn_det.models import resnet
from fpn_det.models.body import Body
from fpn_det.models.drop_path import DropPath
from fpn_det.models.layers import frozen
from fpn_det.structures import Images


class Backbone(nn.Module):
    """It declares the `channels` and `strides` of its maps, and the `depths` of its body's weights."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        body: Body | str,
        frozen_stages: int = 2,
        frozen_norm: bool = True,
        stride_in_1x1: bool = False,
        drop_path: float | None = None,
    ) -> None:
        super().__init__()
        body = _create(body, drop_path) if isinstance(body, str) else body
        self.body = body.network
        self.stages = body.stages
        self.channels = body.channels
        self.strides = body.strides
        self.depths = body.depths()
        self.channels_last = body.channels_last
        self.unnormalised = body.unnormalised
        self.drop_paths = [layer for layer in self.body.modules() if isinstance(layer, DropPath)]
        self.last_stage = nn.Sequential()  # empty unless the body ends at C4
        self.last_stage_name = body.last_stage
        self.register_buffer("mean", 255 * torch.tensor(body.mean, dtype=torch.float32))
        self.register_buffer("std", 255 * torch.tensor(body.std, dtype=torch.float32))
        if stride_in_1x1:
            block: Any
            for block in self.body.modules():
                if type(block).__name__ == "Bottleneck" and hasattr(block, "bn3"):  # ours, or timm's
                    block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride

        for name, depth in self.depths.items():
            if depth < frozen_stages:
                self.body.get_parameter(name).requires_grad_(False)
        for path, layer in list(self.body.named_modules()):
            if isinstance(layer, nn.BatchNorm2d) and (frozen_norm or (layer.affine and not layer.weight.requires_grad)):
                self.body.set_submodule(path, frozen(layer))

    def forward(self, images: Images) -> list[Tensor]:
        maps = self.body(self.normalise(images))
        return [self._for_the_neck(maps[stage]) for stage in self.stages]

    def _for_the_neck(self, features: Tensor) -> Tensor:
        if self.channels_last:
            features = features.permute(0, 3, 1, 2)
        if self.unnormalised:  # as ConvNeXt's and Swin's own detectors do; the laterals supply the scale and shift
            features = F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)
        return features

    def end_at_c4(self, keep_last_stage: bool) -> None:
        """Take the last stage out of the body: for a head to run on each RoI, or for good."""
        if (name := self.last_stage_name) is None:
            raise UserError("model.neck.kind=c4 needs a backbone whose last stage can be cut off. Try a ResNet.")
        stage = self.body.get_submodule(name)
        delattr(self.body, name)
        if keep_last_stage:
            self.last_stage.add_module(name, stage)
        self.stages = self.stages[:-1]
        self.strides = self.strides[:-1]
        self.last_stage_channels = self.channels.pop()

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


def _create(name: str, drop_path: float | None) -> Body:
    if name in resnet.NAMES and not drop_path:  # timm's have the same weights, and stochastic depth
        return resnet.resnet(name)
    from fpn_det.models.timm_body import timm_body

    return timm_body(name, drop_path)
