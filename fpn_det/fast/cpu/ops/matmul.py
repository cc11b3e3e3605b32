"""Batched matrix products for the convolutions.

torch's `mm` calls MKL, which reaches under half of an AMD core's peak, and oneDNN is as slow on weight gradients.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fpn_det.fast.cpu.jit import scratch
from fpn_det.fast.cpu.ops.epilogue import Epilogue, constant
from fpn_det.fast.cpu.ops.formats import Format
from fpn_det.fast.cpu.ops.multiply import BAND, VECTORS, WIDTH, multiply
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import VECTOR_BYTES
from fpn_det.fast.layout import MULTIPLE

PART_ROWS = 480  # enough rows to repay packing a block for them


class Packed(NamedTuple):
    """A right operand with all of its blocks packed, to be read many times."""

    shape: torch.Size
    format: Format
    blocks: Tensor
    scales: Tensor


def pack(right: Tensor, format: Format) -> Packed:
    """It is a product with no rows, whose blocks are kept."""
    *batches, depth, columns = right.shape
    count = math.prod(batches) * math.ceil(columns / WIDTH) * math.ceil(depth / format.depth)
    words = math.ceil(min(depth, format.depth) / format.per_word)
    panel = VECTORS * VECTOR_BYTES // right.itemsize
    panels = math.ceil(min(columns, WIDTH) / panel)
    blocks = right.new_empty((count * panels, words + -words % MULTIPLE, panel), dtype=format.word)
    packed = Packed(right.shape, format, blocks, right.new_empty(count, 2, WIDTH))
    left, out = (constant(0, (*batches, 0, length), right.dtype) for length in (depth, columns))
    _run(left, right, out, format, Epilogue(), packed, packs=True)
    return packed


def matmul(
    left: Tensor,
    right: Tensor | Packed,
    format: Format = Format.EXACT,
    epilogue: Epilogue | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """[M, K] @ [K, N], or batches of them, and then the epilogue, whose addend may be `out`.

    Either operand may be transposed in memory. N, and the dense axis of a transposed operand, divide by MULTIPLE.
    The operands are rounded to `format`, or to a packed operand's own, and the sums are not.
    """
    out = empty(left, *left.shape[:-1], right.shape[-1]) if out is None else out
    if isinstance(right, Packed):
        _run(left, constant(0, right.shape, left.dtype), out, right.format, epilogue or Epilogue(), right, packs=False)
    else:
        _run(left, right, out, format, epilogue or Epilogue(), None, packs=True)
    return out


def _run(
    left: Tensor, right: Tensor, out: Tensor, format: Format, epilogue: Epilogue, kept: Packed | None, packs: bool
) -> None:
    """`packs` says whether to pack `right`: into `kept`, or else block by block into scratch space."""
    shape = (*left.shape[:-1], right.shape[-1])
    a, b, c = (left, right, out) if len(shape) == 3 else (left[None], right[None], out[None])
    a_turned, b_turned = a.stride(2) != 1, b.stride(2) != 1
    a, b = a.mT if a_turned else a, b.mT if b_turned else b
    in_vectors = [a, b, c] if a_turned else [b, c]
    if any(part.stride(2) != 1 or part.shape[2] % MULTIPLE for part in in_vectors) or not (
        left.shape[-1] == right.shape[-2] > 0 and a.shape[0] == b.shape[0] and out.shape == shape
    ):
        raise ValueError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)} in vectors")

    threads = torch.get_num_threads()
    dtype = left.dtype
    word = format.word or dtype
    words = format.depth // format.per_word
    blocks = c.shape[0] * math.ceil(shape[-1] / WIDTH)
    panel = VECTORS * VECTOR_BYTES // dtype.itemsize
    parts = 1 if kept and packs else _count_parts(shape[-2], blocks, threads)
    packed = kept.blocks if kept else scratch(word, threads * WIDTH // panel, words, panel)
    column_scales = kept.scales if kept else scratch(dtype, threads, 2, WIDTH)
    # The band is padded, or its rows would share sets of the cache.
    band = scratch(word, threads, BAND, words + MULTIPLE) if a_turned or format is not Format.EXACT else a
    ending = *epilogue.filled(c), constant(0, shape[-1:], dtype)
    space = packed, band, scratch(dtype, threads, 2, BAND), column_scales
    layout = a_turned, b_turned, bool(kept), packs, format.per_word, format.depth
    multiply(blocks * parts, a, b, c, *ending, *space, *layout, parts)


def _count_parts(rows: int, blocks: int, threads: int) -> int:
    """Split the rows until the threads can share the tasks evenly. The result does not depend on it."""
    for_balance = min(math.ceil(8 * threads / blocks), rows // PART_ROWS)
    for_all_to_work = threads // math.gcd(blocks, threads) if blocks < 4 * threads else 1
    return max(for_balance, for_all_to_work)
