"""A backbone from outside the package as a body. What it declares is checked by running it on two small images."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.errors import UserError
from fpn_det.models.body import STRIDES, Body, freeze_unused, try_out, weights_behind
from fpn_det.models.parts import Custom
from fpn_det.ops.resize import COARSEST_STRIDE, padded_shape


class CustomNetwork(nn.Module):
    """Images are padded to multiples of 32. A network that needs more gets it here, and its maps lose it again."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.size_multiple: int = getattr(network, "size_multiple", COARSEST_STRIDE)

    def forward(self, x: Tensor) -> list[Tensor]:
        if COARSEST_STRIDE % self.size_multiple == 0:
            return list(self.network(x))
        height, width = x.shape[2:]
        rows, columns = padded_shape(height, width, self.size_multiple)
        maps = self.network(F.pad(x, (0, columns - width, 0, rows - height)))
        cropped = []
        for features, stride in zip(maps, self.network.strides, strict=True):
            # A map that is too large must stay so, for the trial to notice it.
            margins = 0, (width - columns) // stride, 0, (height - rows) // stride
            cropped.append(F.pad(features, margins))
        return cropped


@torch.inference_mode(False)
@torch.enable_grad()
def custom_body(custom: Custom) -> Body:
    def refusal(reason: str) -> UserError:
        return UserError(f"model.custom.backbone: {custom.name} {reason}. See docs/extending.md.")

    own = custom.create(nn.Module)
    channels = list(getattr(own, "channels", ()))
    strides = tuple(getattr(own, "strides", ()))
    if not strides or len(channels) != len(strides):
        raise refusal("must declare `channels` and `strides`, each with one number for each of its maps")
    if strides != tuple(stride for stride in STRIDES if strides[0] <= stride <= strides[-1]):
        raise refusal(f"has the strides {list(strides)}. They must be consecutive ones among {list(STRIDES)}")

    network = CustomNetwork(own)
    stages = list(range(len(strides)))
    maps, channels_last = try_out(network, stages, channels, strides, refusal)
    if channels_last:
        raise refusal("must give maps of the shape [B, C, H, W]")
    behind = {stride: weights_behind(features) for stride, features in zip(strides, maps, strict=False)}
    weights = [set(), *(behind.get(stride, set()) for stride in STRIDES)]
    freeze_unused(network, weights)
    mean = tuple(getattr(own, "input_mean", Body.mean))
    std = tuple(getattr(own, "input_std", Body.std))
    return Body(network, stages, channels, weights, mean=mean, std=std, strides=strides)
