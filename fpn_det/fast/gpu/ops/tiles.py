"""Which convolutions our kernel takes, and in what tiles. It follows from the shapes and the card, so runs repeat."""

from functools import cache

import torch
from torch import Tensor

from fpn_det.fast.gpu.ops.convolution import Tile

NARROW = Tile(128, 64, 64, 4, 3)
SHALLOW = Tile(64, 128, 64, 4, 2)
LARGE = Tile(128, 128, 64, 8, 3, 128)
FLOAT32 = Tile(64, 64, 16, 4, 2)


def choose(x: Tensor, outputs: int, side: int) -> Tile | None:
    """None leaves the convolution to cuDNN."""
    inputs = x.shape[1]
    tile = NARROW if outputs % 128 else SHALLOW if inputs * side**2 <= 128 else LARGE
    tile = FLOAT32 if x.dtype == torch.float32 else tile
    return tile if side == 1 and inputs % tile.inputs == 0 and capability(x.device) >= (8, 0) else None


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """Below 8.0, Triton's products do not use the tensor cores. The interpreter stands for an H100."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
