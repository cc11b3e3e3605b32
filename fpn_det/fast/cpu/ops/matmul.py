"""Batched matrix products for the convolutions.

torch's `mm` calls MKL, which reaches under half of an AMD core's peak, and oneDNN is as slow on weight gradients.
This is the usual blocked scheme: a block of the right operand is packed to stay in the L2 cache, and a tile of the
result stays in registers.
"""

import math

import torch
from torch import Tensor

from fpn_det.fast.cpu.jit import Kernel, Numbers, scratch
from fpn_det.fast.cpu.ops.epilogue import Epilogue, EpilogueParts, constant, finish
from fpn_det.fast.cpu.ops.formats import Format, format_of, multiply_add
from fpn_det.fast.cpu.ops.packing import (
    STEP,
    copy_across,
    copy_along,
    measure_across,
    measure_along,
    turn_across,
    turn_along,
)
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Place, Register, Value, unrolled
from fpn_det.fast.layout import MULTIPLE

ROWS = 6  # a tile is ROWS x VECTORS registers: 24 of AVX-512's 32, or 12 of AVX2's 16
VECTORS = 4 if VECTOR_BYTES == 64 else 2
DEPTH, WIDTH = 256, 256  # the packed block, in words
BAND = 48  # rows of a transposed left operand that are turned at once; ROWS and the lanes divide it
PART_ROWS = 480  # enough rows to repay packing a block for them


def matmul(
    left: Tensor,
    right: Tensor,
    format: Format = Format.EXACT,
    epilogue: Epilogue | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """[M, K] @ [K, N], or batches of them, and then the epilogue, whose addend may be `out`.

    Either operand may be transposed in memory. N, and the dense axis of a transposed operand, divide by MULTIPLE.
    The operands are rounded to `format`, and the sums are not.
    """
    shape = (*left.shape[:-1], right.shape[-1])
    out = empty(left, *shape) if out is None else out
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
    blocks = c.shape[0] * math.ceil(shape[-1] / WIDTH)
    panel = VECTORS * VECTOR_BYTES // dtype.itemsize
    parts = _count_parts(shape[-2], blocks, threads)
    word = format.value or dtype
    per_word = 1 if format is Format.EXACT else 2
    block_depth = 2 * DEPTH if format is Format.BFLOAT16 else DEPTH  # a longer line would leave its integers fewer bits
    packed = scratch(word, threads * WIDTH // panel, DEPTH, panel)
    # The band is padded, or its rows would share sets of the cache.
    band = scratch(word, threads, BAND, DEPTH + MULTIPLE) if a_turned or per_word > 1 else a
    space = packed, band, scratch(dtype, threads, 2, BAND), scratch(dtype, threads, 2, WIDTH)
    ending = *(epilogue or Epilogue()).filled(c), constant(0, shape[-1:], dtype)
    _multiply(blocks * parts, a, b, c, *ending, *space, a_turned, b_turned, per_word, block_depth, parts)
    return out


def _count_parts(rows: int, blocks: int, threads: int) -> int:
    """Split the rows until the threads can share the tasks evenly. The result does not depend on it."""
    for_balance = min(math.ceil(8 * threads / blocks), rows // PART_ROWS)
    for_all_to_work = threads // math.gcd(blocks, threads) if blocks < 4 * threads else 1
    return max(for_balance, for_all_to_work)


@Kernel
def _multiply(
    task: int,
    thread: int,
    a: Numbers,
    b: Numbers,
    out: Numbers,
    scale: Numbers,
    bias: Numbers,
    addend: Numbers,
    relu: bool,
    zeros: Numbers,
    packed: Numbers,
    band: Numbers,
    row_scales: Numbers,
    column_scales: Numbers,
    a_turned: bool,
    b_turned: bool,
    per_word: int,
    block_depth: int,
    parts: int,
) -> None:
    """One task is one part of the rows, by WIDTH columns, of one product. `band` is `a` itself, if that can be read."""
    _, rows, columns = out.shape
    depth = b.shape[2] if b_turned else b.shape[1]
    lanes = VECTOR_BYTES // out.itemsize
    panel = VECTORS * lanes
    blocks = math.ceil(columns / WIDTH)
    part_rows = math.ceil(rows / (parts * MULTIPLE)) * MULTIPLE
    batch = task // (blocks * parts)
    left = task % blocks * WIDTH
    top = task // blocks % parts * part_rows
    width = min(WIDTH, columns - left)
    bottom = min(top + part_rows, rows)
    mine = thread * (WIDTH // panel)
    for near in range(0, depth, block_depth):
        deep = min(block_depth, depth - near)
        words = math.ceil(deep / per_word)
        right = b, batch, left, near, deep, column_scales, thread
        if b_turned:
            for n in range(0, width, lanes):
                for line in range(n, n + lanes):
                    measure_along(right, line, packed)
                for k in range(0, words, lanes):
                    turn_along(right, n, k, packed, (mine + n // panel, k, n % panel))
        else:
            for n in range(0, width, lanes):
                measure_across(right, n, packed)
            for k in range(words):
                for n in range(0, width, lanes):
                    copy_across(right, n, k, packed, (mine + n // panel, k, n % panel))
        # The first block adds the bias and the addend, later ones what is there, and the last applies ReLU.
        epilogue = scale, zeros if near else bias, out if near else addend, relu and near + deep == depth
        for first in range(top, bottom, BAND):
            count = min(BAND, bottom - first)
            block = a, batch, first, near, deep, row_scales, thread
            if a_turned:
                for i in range(0, count, lanes):
                    measure_across(block, i, band)
                for k in range(0, words, lanes):
                    for i in range(0, count, lanes):
                        turn_across(block, i, k, band, (thread, i, k))
            for i in range(0, count, ROWS):
                m = first + i
                if a_turned:  # the next band, of which each tile fetches a share
                    tile = i // ROWS
                    start = thread, i, 0
                    ahead = near + tile % per_word, first + BAND + tile // per_word * lanes, 0, per_word, 0
                else:  # the next tile's rows, in turn
                    start = (thread, 0, 0) if per_word > 1 else (batch, m, near)
                    ahead = m + ROWS, near, 7, 0, per_word
                if per_word > 1 and not a_turned:
                    for line in range(i, i + ROWS):
                        measure_along(block, line, band)
                    for line in range(i, i + ROWS):
                        for k in range(0, words, lanes):
                            copy_along(block, line, k, band, (thread, line - i, k))
                for n in range(0, width, panel):
                    operands = band, start, packed, mine + n // panel, words
                    scales = row_scales, column_scales, (thread, i, n)
                    _tile(operands, scales, a, ahead, out, (batch, m, left + n), first + count, epilogue)


@unrolled
def _tile(
    operands: tuple[Array, Place, Array, Value, Value],
    scales: tuple[Array, Array, Place],
    a: Array,
    ahead: tuple[Value, ...],
    out: Array,
    place: Place,
    end: Value,
    epilogue: EpilogueParts,
) -> None:
    """ROWS rows of the band times one packed panel. What lies outside `out`, or from row `end` on, is not stored.

    Meanwhile the part of `a` that is needed next is fetched: `ahead` has its row and column, and how they advance.
    """
    band, (slot, row, near), packed, panel, words = operands
    row_scales, column_scales, (thread, first_row, first_column) = scales
    next_row, next_column, in_turn, down, along = ahead
    batch, m, n = place
    _, _, addend, _ = epilogue
    format = format_of(packed)
    rows = [(row + i).at_most(band.shape[1] - 1) for i in range(ROWS)]
    columns = range(0, VECTORS * out.lanes, out.lanes)
    sums = {(i, j): Register(packed if format is Format.INT16 else out) for i in range(ROWS) for j in columns}
    for i, j in sums:
        addend.prefetch(batch, m + i, n + j)
        out.prefetch(batch, m + i, n + j)
    with words.times() as k:
        a.prefetch(batch, next_row + (k & in_turn) + k * down, next_column + k * along)
        right = {j: packed[panel, k, j] for j in columns}
        left = [band.element(slot, i, near + k).in_every_lane(out.lanes) for i in rows]
        for (i, j), total in sums.items():
            total.set(multiply_add(total.get(), left[i], right[j], format))
    for (i, j), total in sums.items():
        with ((m + i).is_index_of(end) & (n + j).is_index_of(out.shape[2])).when():
            result = total.get()
            if format is Format.INT16:
                row_step = row_scales.element(thread, STEP, first_row + i).in_every_lane(out.lanes)
                result = result.to_floats() * row_step * column_scales[thread, STEP, first_column + j]
            out[batch, m + i, n + j] = finish(result, epilogue, (batch, m + i, n + j))
