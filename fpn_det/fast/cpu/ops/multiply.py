"""The kernel of the matrix product.

This is the usual blocked scheme: a block of the right operand is packed to stay in the L2 cache, and a tile of the
result stays in registers.
"""

import math

from fpn_det.fast.cpu.jit import Kernel, Numbers
from fpn_det.fast.cpu.ops.epilogue import EpilogueParts, finish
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
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Place, Register, Value, unrolled
from fpn_det.fast.layout import MULTIPLE

ROWS = 6  # a tile is ROWS x VECTORS registers: 24 of AVX-512's 32, or 12 of AVX2's 16
VECTORS = 4 if VECTOR_BYTES == 64 else 2
WIDTH = 256  # columns of a packed block
BAND = 48  # rows of a transposed left operand that are turned at once; ROWS and the lanes divide it


@Kernel
def multiply(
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
    """One task is one part of the rows, by WIDTH columns, of one product.

    Tiles read the left operand from `band`, which is `a` itself where that needs no packing. If the packed right
    operand `is_kept`, each of its blocks has a slot of its own; otherwise each thread has one.
    """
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
                if a_turned:  # fetch ahead this tile's share of the next band
                    tile = i // ROWS
                    start = thread, i, 0
                    ahead = near + tile % per_word, first + BAND + tile // per_word * lanes, 0, per_word, 0
                else:  # fetch ahead the next tile's rows, in turn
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
