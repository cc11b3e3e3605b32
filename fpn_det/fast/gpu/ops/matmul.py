"""Batches of small float32 products, for Muon. Unlike torch's, they keep their digits whatever torch is set to."""

import triton.language as tl
from torch import Tensor

from fpn_det.fast.gpu.launch import blocks, kernel

SIDE, STEP = 64, 32  # of a tile, and along the sum
PART = 1024  # a longer sum is split, or a Gram matrix would keep only a few of the GPU's cores busy


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """[B, M, K] @ [B, K, N], with any strides."""
    count, height, depth = left.shape
    width = right.shape[2]
    parts = left.new_empty(blocks(depth, PART), count, height, width)
    grid = count * blocks(height, SIDE) * blocks(width, SIDE), len(parts)
    _multiply(grid, parts, left, right, count, height, width, depth, *left.stride(), *right.stride(), SIDE, STEP, PART)
    return parts[0] if len(parts) == 1 else parts.sum(0)


@kernel("count")
def _multiply(
    parts: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    a_next: tl.tensor,
    a_down: tl.tensor,
    a_across: tl.tensor,
    b_next: tl.tensor,
    b_down: tl.tensor,
    b_across: tl.tensor,
    SIDE: tl.constexpr,
    STEP: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    down = tl.cdiv(height, SIDE)
    across = tl.cdiv(width, SIDE)
    matrix = (tile // (down * across)).to(tl.int64)
    part = tl.program_id(1)
    m = (tile // across % down * SIDE + tl.arange(0, SIDE))[:, None]
    n = (tile % across * SIDE + tl.arange(0, SIDE))[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(part * PART, tl.minimum(part * PART + PART, depth), STEP):
        k = first + tl.arange(0, STEP)
        x = tl.load(a + matrix * a_next + m * a_down + k[None, :] * a_across, (m < height) & (k < depth)[None, :], 0)
        y = tl.load(b + matrix * b_next + k[:, None] * b_down + n * b_across, (k < depth)[:, None] & (n < width), 0)
        total = tl.dot(x, y, total, input_precision="tf32x3")
    tl.store(parts + ((part * count + matrix) * height + m) * width + n, total, (m < height) & (n < width))
