"""A ResNet's frozen stem. Tensor cores cannot use 3 channels, so 2x2 pixels become 16 and the 7x7 filter a 4x4 one."""

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from fpn_det.fast.gpu.launch import as_maps, blocks, kernel, new_maps
from fpn_det.structures import Images

FOLD_BLOCK, POOL_BLOCK = 64, 16  # pixels of a row


def fold_filters(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[outputs, 3, 7, 7] -> [outputs, 16, 4, 4]"""
    padded = F.pad(weight, (1, 0, 1, 0, 0, 1)).reshape(-1, 4, 4, 2, 4, 2)
    return as_maps(padded.permute(0, 3, 5, 1, 2, 4).reshape(-1, 16, 4, 4), dtype)


def stem(images: Images, mean: Tensor, std: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """Normalise, convolve, pool and rectify images whose padded sides divide by 4."""
    count, height, width, _ = images.pixels.shape
    folded = new_maps(filters, count, 16, height // 2 + 3, width // 2 + 3)
    grid = blocks(folded.shape[3], FOLD_BLOCK), folded.shape[2], count
    _fold(grid, folded, images.pixels.contiguous(), images.sizes.contiguous(), mean, std, height, width, FOLD_BLOCK)
    maps = as_maps(F.conv2d(folded, filters), filters.dtype)
    pooled = new_maps(maps, count, len(filters), height // 4, width // 4)
    grid = blocks(width // 4, POOL_BLOCK), height // 4, count
    _pool(grid, pooled, maps, bias, height // 2, width // 2, len(filters), POOL_BLOCK)
    return pooled


@kernel("height", "width")
def _fold(
    folded: tl.tensor,
    pixels: tl.tensor,
    sizes: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`Backbone.normalise`, with the convolution's padding."""
    row = tl.program_id(1)
    image = tl.program_id(2).to(tl.int64)
    column = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    k = tl.arange(0, 16)[None, :]
    y, x, colour = 2 * row - 4 + k // 8, 2 * column - 4 + k // 4 % 2, k % 4
    real = (y >= 0) & (y < tl.load(sizes + 2 * image)) & (x >= 0) & (x < tl.load(sizes + 2 * image + 1)) & (colour < 3)
    value = tl.load(pixels + ((image * height + y) * width + x) * 3 + colour, real, 0).to(tl.float32)
    value = (value - tl.load(mean + colour, colour < 3, 0)) / tl.load(std + colour, colour < 3, 1)
    there = folded + ((image * (height // 2 + 3) + row) * (width // 2 + 3) + column) * 16 + k
    tl.store(there, tl.where(real, value, 0).to(folded.dtype.element_ty), column < width // 2 + 3)


@kernel("height", "width")
def _pool(
    pooled: tl.tensor,
    maps: tl.tensor,
    bias: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """relu(max_pool(maps) + bias)"""
    row = tl.program_id(1)
    image = tl.program_id(2).to(tl.int64)
    column = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    best = tl.full((BLOCK, CHANNELS), -float("inf"), tl.float32)
    for i in tl.static_range(9):
        y = tl.maximum(2 * row - 1 + i // 3, 0)
        x = tl.minimum(tl.maximum(2 * column - 1 + i % 3, 0), width - 1)
        value = tl.load(maps + ((image * height + y) * width + x) * CHANNELS + channel).to(tl.float32)
        best = tl.maximum(best, value, propagate_nan=tl.PropagateNan.ALL)
    best = tl.maximum(best + tl.load(bias + channel), 0, propagate_nan=tl.PropagateNan.ALL)
    there = pooled + ((image * (height // 2) + row) * (width // 2) + column) * CHANNELS + channel
    tl.store(there, best.to(pooled.dtype.element_ty), column < width // 2)
