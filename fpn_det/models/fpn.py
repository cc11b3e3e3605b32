"""The Feature Pyramid Network (Lin et al., 2017, section 3), and the single map that it is compared with."""

from collections.abc import Sequence
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.models.layers import convolution
from fpn_det.schema.pyramid import Norm


class FPN(nn.Module):
    """A Feature Pyramid Network (Lin et al., 2017), as a module that works with any backbone.

    Call it on a list of the backbone's feature maps C2 to C5, each `[B, C, H, W]`, with the highest resolution first.
    It returns the list P2 to P5 at the same resolutions, each with `out_channels` channels, followed by P6 and P7 if
    you ask for them.

    Args:
        in_channels_list: The number of channels of each input map, such as `[256, 512, 1024, 2048]`.
        out_channels: The number of channels of every output map.
        upsample: The interpolation in the top-down path.
        p6: How to add P6: by subsampling P5 (`"subsample"`), or by a strided convolution of P5 (`"conv"`) or of C5
            (`"c5"`). None adds no P6.
        norm: The normalisation after each convolution: `"frozen"` BatchNorm, `"batch"`, `"group"` or None.
        p7: Also add P7, as in RetinaNet. It needs `p6`.
        top_down: False removes the top-down path. This and the next two are the paper's ablations (section 5.1.1).
        lateral: False removes the lateral connections.
        finest_only: Return only the level with the highest resolution.
    """

    def __init__(
        self,
        in_channels_list: Sequence[int],
        out_channels: int = 256,
        upsample: Literal["nearest", "bilinear"] = "nearest",
        p6: Literal["subsample", "conv", "c5"] | None = None,
        norm: Norm | None = None,
        *,
        p7: bool = False,
        top_down: bool = True,
        lateral: bool = True,
        finest_only: bool = False,
    ) -> None:
        super().__init__()
        if upsample not in ("nearest", "bilinear") or p6 not in ("subsample", "conv", "c5", None) or (p7 and not p6):
            raise ValueError("upsample is 'nearest' or 'bilinear'; p6 is 'subsample', 'conv' or 'c5', and p7 needs it")
        self.depth = len(in_channels_list)
        self.upsample = upsample
        self.top_down = top_down
        self.lateral = lateral
        connected = in_channels_list if lateral else in_channels_list[-1:]
        self.laterals = nn.ModuleList(convolution(channels, out_channels, 1, norm) for channels in connected)
        levels = 1 if finest_only else self.depth
        self.outputs = nn.ModuleList(convolution(out_channels, out_channels, 3, norm) for _ in range(levels))
        self.p6_reads_c5 = p6 == "c5"
        self.p6 = p6 and _halving(p6, in_channels_list[-1] if self.p6_reads_c5 else out_channels, out_channels)
        self.p7 = _halving(p6, out_channels, out_channels) if p6 and p7 else None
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
        if self.p6 is not None:
            pyramid.append(self.p6(maps[-1] if self.p6_reads_c5 else pyramid[-1]))
        if self.p7 is not None:
            pyramid.append(self.p7(F.relu(pyramid[-1])))
        return pyramid

    def merge(self, level: int, bottom_up: Tensor, coarser: Tensor) -> Tensor:
        """The building block of the paper's figure 3."""
        return self.laterals[level](bottom_up) + self.enlarge(coarser, bottom_up.shape[-2:])

    def enlarge(self, coarser: Tensor, size: Sequence[int]) -> Tensor:
        return F.interpolate(coarser, tuple(size), mode=self.upsample)


def _halving(kind: str, inputs: int, outputs: int) -> nn.Module:
    return nn.MaxPool2d(1, stride=2) if kind == "subsample" else nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)


class LastMap(nn.Module):
    """No pyramid: both stages read the backbone's last map, as in the first Faster R-CNN."""

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [maps[-1]]
