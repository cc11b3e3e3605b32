"""The Feature Pyramid Network (Lin et al., 2017, section 3)."""

from collections.abc import Sequence
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn


class FPN(nn.Module):
    """Turn a backbone's maps C2..C5, finest first, into P2..P5 of one width, and P6 on request."""

    def __init__(
        self,
        in_channels_list: Sequence[int],
        out_channels: int = 256,
        upsample: Literal["nearest", "bilinear"] = "nearest",
        p6: Literal["subsample", "conv"] | None = None,
    ) -> None:
        super().__init__()
        if upsample not in ("nearest", "bilinear") or p6 not in ("subsample", "conv", None):
            raise ValueError("upsample is 'nearest' or 'bilinear', and p6 is 'subsample', 'conv' or None")
        self.upsample = upsample
        self.laterals = nn.ModuleList(nn.Conv2d(channels, out_channels, 1) for channels in in_channels_list)
        self.outputs = nn.ModuleList(nn.Conv2d(out_channels, out_channels, 3, padding=1) for _ in in_channels_list)
        self.p6: nn.Module | None = None
        if p6 == "subsample":
            self.p6 = nn.MaxPool2d(kernel_size=1, stride=2)
        elif p6 == "conv":
            self.p6 = nn.Conv2d(out_channels, out_channels, 3, stride=2, padding=1)
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.kaiming_uniform_(conv.weight, a=1)
                nn.init.zeros_(conv.bias)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        if len(maps) != len(self.laterals):
            raise ValueError(f"this FPN takes {len(self.laterals)} maps, finest first, but got {len(maps)}")
        merged = self.laterals[-1](maps[-1])
        pyramid = [self.outputs[-1](merged)]
        for level in reversed(range(len(maps) - 1)):
            merged = self.merge(level, maps[level], merged)
            pyramid.insert(0, self.outputs[level](merged))
        return pyramid if self.p6 is None else [*pyramid, self.p6(pyramid[-1])]

    def merge(self, level: int, bottom_up: Tensor, coarser: Tensor) -> Tensor:
        """The building block of the paper's figure 3."""
        return self.laterals[level](bottom_up) + self.enlarge(coarser, bottom_up.shape[-2:])

    def enlarge(self, coarser: Tensor, size: Sequence[int]) -> Tensor:
        return F.interpolate(coarser, tuple(size), mode=self.upsample)
