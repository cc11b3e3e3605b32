"""The Feature Pyramid Network (Lin et al., 2017, section 3), and the single map that it is compared with."""

from collections.abc import Sequence
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.models.layers import convolution
from fpn_det.schema.model import Norm


class FPN(nn.Module):
    """Turn a backbone's maps C2..C5, finest first, into P2..P5 of one width, and P6 on request.

    The last three arguments are the paper's ablations (section 5.1.1).
    """

    def __init__(
        self,
        in_channels_list: Sequence[int],
        out_channels: int = 256,
        upsample: Literal["nearest", "bilinear"] = "nearest",
        p6: Literal["subsample", "conv"] | None = None,
        norm: Norm | None = None,
        *,
        top_down: bool = True,
        lateral: bool = True,
        finest_only: bool = False,
    ) -> None:
        super().__init__()
        if upsample not in ("nearest", "bilinear") or p6 not in ("subsample", "conv", None):
            raise ValueError("upsample is 'nearest' or 'bilinear', and p6 is 'subsample', 'conv' or None")
        self.depth, self.upsample, self.top_down, self.lateral = len(in_channels_list), upsample, top_down, lateral
        connected = in_channels_list if lateral else in_channels_list[-1:]
        self.laterals = nn.ModuleList(convolution(channels, out_channels, 1, norm) for channels in connected)
        levels = 1 if finest_only else self.depth
        self.outputs = nn.ModuleList(convolution(out_channels, out_channels, 3, norm) for _ in range(levels))
        self.p6: nn.Module | None = None
        if p6 == "subsample":
            self.p6 = nn.MaxPool2d(kernel_size=1, stride=2)
        elif p6 == "conv":
            self.p6 = nn.Conv2d(out_channels, out_channels, 3, stride=2, padding=1)
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d):
                nn.init.kaiming_uniform_(conv.weight, a=1)
                if conv.bias is not None:
                    nn.init.zeros_(conv.bias)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        if len(maps) != self.depth:
            raise ValueError(f"this FPN takes {self.depth} maps, finest first, but got {len(maps)}")
        merged = [self.laterals[-1](maps[-1])]
        for level in reversed(range(self.depth - 1)):
            if not self.top_down:
                merged.insert(0, self.laterals[level](maps[level]))
            elif not self.lateral:
                merged.insert(0, self.enlarge(merged[0], maps[level].shape[-2:]))
            else:
                merged.insert(0, self.merge(level, maps[level], merged[0]))
        pyramid = [output(features) for output, features in zip(self.outputs, merged, strict=False)]
        return pyramid if self.p6 is None else [*pyramid, self.p6(pyramid[-1])]

    def merge(self, level: int, bottom_up: Tensor, coarser: Tensor) -> Tensor:
        """The building block of the paper's figure 3."""
        return self.laterals[level](bottom_up) + self.enlarge(coarser, bottom_up.shape[-2:])

    def enlarge(self, coarser: Tensor, size: Sequence[int]) -> Tensor:
        return F.interpolate(coarser, tuple(size), mode=self.upsample)


class LastMap(nn.Module):
    """No pyramid: both stages read the backbone's last map, as in the first Faster R-CNN."""

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [maps[-1]]
