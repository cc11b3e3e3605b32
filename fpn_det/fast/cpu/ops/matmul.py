"""Batched matrix products for the convolutions.

torch's `mm` calls MKL, which reaches under half of an AMD core's peak, and oneDNN is as slow on weight gradients.
This is the usual blocked scheme: a block of the right operand is packed to stay in the L2 cache, and a tile of the
result stays in registers.
"""

import math
from typing import NamedTuple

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


class Packed(NamedTuple):
    """A right operand with all of its blocks packed, to be read many times."""

    shape: torch.Size
    format: Format
    blocks: Tensor
    scales: Tensor


def pack(right: Tensor, format: Format) -> Packed:
    *batches, depth, columns = right.shape
    count = math.prod(batches) * math.ceil(columns / WIDTH) * math.ceil(depth / _block_depth(format))
    words = math.ceil(min(depth, _block_depth(format)) / format.per_word)
    panel = VECTORS * VECTOR_BYTES // right.itemsize
    panels = math.ceil(min(columns, WIDTH) / panel)
    blocks = right.new_empty((count * panels, words + -words % MULTIPLE, panel), dtype=format.value)
    packed = Packed(right.shape, format, blocks, right.new_empty(count, 2, WIDTH))
    nothing = (constant(0, (*batches, 0, length), right.dtype) for length in (depth, columns))
    _run(next(nothing), right, next(nothing), format, Epilogue(), packed, packs=True)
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
    The operands are rounded to `format`, and the sums are not.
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
    word = format.value or dtype
    blocks = c.shape[0] * math.ceil(shape[-1] / WIDTH)
    panel = VECTORS * VECTOR_BYTES // dtype.itemsize
    parts = 1 if kept and packs else _count_parts(shape[-2], blocks, threads)
    packed = kept.blocks if kept else scratch(word, threads * WIDTH // panel, DEPTH, panel)
    column_scales = kept.scales if kept else scratch(dtype, threads, 2, WIDTH)
    # The band is padded, or its rows would share sets of the cache.
    band = scratch(word, threads, BAND, DEPTH + MULTIPLE) if a_turned or format is not Format.EXACT else a
    ending = *epilogue.filled(c), constant(0, shape[-1:], dtype)
    space = packed, band, scratch(dtype, threads, 2, BAND), column_scales
    layout = a_turned, b_turned, bool(kept), packs, format.per_word, _block_depth(format)
    _multiply(blocks * parts, a, b, c, *ending, *space, *layout, parts)


def _block_depth(format: Format) -> int:
    """In values. A longer line would leave its integers fewer digits."""
    return 2 * DEPTH if format is Format.BFLOAT16 else DEPTH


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
    is_kept: bool,
    packs: bool,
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
    for near in range(0, depth, block_depth):
        deep = min(block_depth, depth - near)
        words = math.ceil(deep / per_word)
        slot = thread
        if is_kept:
            slot = (batch * blocks + task % blocks) * math.ceil(depth / block_depth) + near // block_depth
        mine = slot * math.ceil(min(columns, WIDTH) / panel)
        right = b, batch, left, near, deep, column_scales, slot
        if packs and b_turned:
            for n in range(0, width, lanes):
                for line in range(n, n + lanes):
                    measure_along(right, line, packed)
                for k in range(0, words, lanes):
                    turn_along(right, n, k, packed, (mine + n // panel, k, n % panel))
        elif packs:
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
                    scales = row_scales, (thread, i), column_scales, (slot, n)
                    _tile(operands, scales, a, ahead, out, (batch, m, left + n), first + count, epilogue)


@unrolled
def _tile(
    operands: tuple[Array, Place, Array, Value, Value],
    scales: tuple[Array, tuple[Value, Value], Array, tuple[Value, Value]],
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
    row_scales, (row_slot, first_row), column_scales, (column_slot, first_column) = scales
    next_row, next_column, in_turn, down, along = ahead
    batch, m, n = place
    scale, bias, addend, relu = epilogue
    rows_left = end - m
    columns_left = out.shape[2] - n
    out = out.starting_at(*place)
    addend = addend.starting_at(*place)
    epilogue = scale.starting_at(n), bias.starting_at(n), addend, relu
    row_steps = row_scales.starting_at(row_slot, STEP, first_row)
    column_steps = column_scales.starting_at(column_slot, STEP, first_column)
    format = format_of(packed)
    rows = [(row + i).at_most(band.shape[1] - 1) for i in range(ROWS)]
    columns = range(0, VECTORS * out.lanes, out.lanes)
    sums = {(i, j): Register(packed if format is Format.INT16 else out) for i in range(ROWS) for j in columns}
    with rows_left.constant(ROWS).times() as each:
        for j in columns:
            addend.prefetch(0, each, j)
            out.prefetch(0, each, j)
    with words.times() as k:
        a.prefetch(batch, next_row + (k & in_turn) + k * down, next_column + k * along)
        right = {j: packed[panel, k, j] for j in columns}
        left = [band.element(slot, i, near + k).in_every_lane(out.lanes) for i in rows]
        for (i, j), total in sums.items():
            total.set(multiply_add(total.get(), left[i], right[j], format))
    for (i, j), total in sums.items():
        with (m.constant(i).is_index_of(rows_left) & n.constant(j).is_index_of(columns_left)).when():
            result = total.get()
            if format is Format.INT16:
                result = (
                    result.to_floats() * row_steps.element(0, 0, i).in_every_lane(out.lanes) * column_steps[0, 0, j]
                )
            out[0, i, j] = finish(result, epilogue, (0, i, j))
