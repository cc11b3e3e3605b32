"""Batched matrix products with the bias, a residual and ReLU in the same pass.

torch's `mm` calls MKL, which reaches under half of an AMD core's peak, and oneDNN is as slow on weight gradients.
This is the usual blocked scheme: a block of the right operand is packed to stay in the L2 cache, and a tile of the
result stays in registers.
"""

import functools
import math

import numba
import torch
from torch import Tensor

from fpn_det.fast.cpu.jit import Kernel
from fpn_det.fast.cpu.simd import MULTIPLE, VECTOR_BYTES, Array, Register, Value, unrolled

ROWS = 6  # a tile is ROWS x VECTORS registers: 24 of AVX-512's 32, or 12 of AVX2's 16
VECTORS = 4 if VECTOR_BYTES == 64 else 2
DEPTH, WIDTH = 256, 256  # the packed block
BAND = 48  # rows of a transposed left operand that are turned at once: a multiple of ROWS and of the lanes
TASKS_PER_THREAD, PART_ROWS = 8, 480


def matmul(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    relu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """relu(left @ right + bias + addend) for [M, K] @ [K, N], or for batches of them. `addend` may be `out`.

    Either operand may be transposed in memory. N, and the dense axis of a transposed operand, divide by MULTIPLE.
    """
    shape = (*left.shape[:-1], right.shape[-1])
    result = left.new_empty(shape) if out is None else out
    zeros = zero_row(shape[-1], left.dtype)
    addend = zeros.expand(shape) if addend is None else addend
    a, b, plus, c = (part if len(shape) == 3 else part[None] for part in (left, right, addend, result))
    a_turned, b_turned = a.stride(2) != 1, b.stride(2) != 1
    a, b = a.mT if a_turned else a, b.mT if b_turned else b
    dense = [a, b, plus, c] if a_turned else [b, plus, c]
    if any(part.stride(2) != 1 or part.shape[2] % MULTIPLE for part in dense) or not left.shape[-1]:
        raise ValueError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)} in vectors")

    threads, panel = torch.get_num_threads(), VECTORS * VECTOR_BYTES // left.element_size()
    # Split the rows only as far as the threads need it, because each part packs the right operand again.
    blocks = len(c) * -(-shape[-1] // WIDTH)
    parts = max(
        min(-(-TASKS_PER_THREAD * threads // blocks), shape[-2] // PART_ROWS),
        threads // math.gcd(blocks, threads) if blocks < 4 * threads else 1,
    )
    packed, turned = left.new_empty(threads * WIDTH // panel, DEPTH, panel), left.new_empty(threads, BAND, DEPTH + 16)
    biases = zeros.expand(2, -1) if bias is None else torch.stack([zeros, bias])
    _multiply(blocks * parts, a, b, biases, plus, c, packed, turned, a_turned, b_turned, relu, parts)
    return result


@functools.lru_cache(maxsize=64)
def zero_row(length: int, dtype: torch.dtype) -> Tensor:
    """Stands in for an absent bias or addend, which spares the kernels a branch."""
    return torch.zeros(length, dtype=dtype)


@Kernel
def _multiply(task, thread, a, b, biases, addend, out, packed, turned, a_turned, b_turned, relu, parts):
    """One task is a part of the rows, times WIDTH columns, of one product."""
    _, rows, columns = out.shape
    depth = b.shape[2] if b_turned else b.shape[1]
    lanes = VECTOR_BYTES // out.itemsize
    panel = VECTORS * lanes
    blocks, part_rows = -(-columns // WIDTH), -(-rows // (parts * 16)) * 16
    batch, left, top = task // (blocks * parts), task % blocks * WIDTH, task // blocks % parts * part_rows
    width, bottom, mine = min(WIDTH, columns - left), min(top + part_rows, rows), thread * (WIDTH // panel)
    for near in range(0, depth, DEPTH):
        deep = min(DEPTH, depth - near)
        if b_turned:
            for n in range(0, width, lanes):
                for k in range(0, deep, lanes):
                    _turn(b, batch, left + n, near + k, packed, mine + n // panel, k, n % panel)
        else:
            for k in range(deep):
                for n in range(0, width, lanes):
                    _copy(b, batch, near + k, left + n, packed, mine + n // panel, k, n % panel)
        for band in range(top, bottom, BAND):
            end = min(band + BAND, bottom)
            source, at, first, offset = a, batch, 0, near
            if a_turned:
                source, at, first, offset = turned, thread, band, 0
                for k in range(0, deep, lanes):
                    for m in range(band, end, lanes):
                        _turn(a, batch, near + k, m, turned, thread, m - band, k)
            for m in range(band, end, ROWS):
                for n in range(0, width, panel):
                    _tile(
                        source,
                        at,
                        m - first,
                        offset,
                        deep,
                        packed,
                        mine + n // panel,
                        biases,
                        numba.int64(near == 0),
                        addend if near == 0 else out,
                        relu and near + deep == depth,
                        out,
                        batch,
                        m,
                        end,
                        left + n,
                    )


@unrolled
def _copy(source, batch, row, column, to, slot, i, j):
    to[slot, i, j] = source[batch, row, column]
    source.prefetch(batch, row + 8, column)


@unrolled
def _turn(source: Array, batch: Value, row: Value, column: Value, to: Array, slot: Value, i: Value, j: Value) -> None:
    """Transpose a square of lanes x lanes. Rows past the end repeat the last one."""
    lanes = source.lanes
    vectors = [source[batch, (row + r).at_most(source.shape[1] - 1), column] for r in range(lanes)]
    half = lanes // 2
    zips = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        vectors = [vectors[r].shuffled(vectors[r + half], order) for r in range(half) for order in zips]
    for r, vector in enumerate(vectors):
        to[slot, i + r, j] = vector


@unrolled
def _tile(a, at, row, offset, deep, packed, panel, bias, with_bias, addend, relu, out, batch, m, end, n):
    lanes = out.lanes
    sums = {(i, j): Register(out) for i in range(ROWS) for j in range(0, VECTORS * lanes, lanes)}
    for i, j in sums:
        addend.prefetch(batch, m + i, n + j)
        out.prefetch(batch, m + i, n + j)
    rows = [(row + i).at_most(a.shape[1] - 1) for i in range(ROWS)]
    with deep.times() as k:
        a.prefetch(at, row + ROWS + (k & 7), offset + k)  # the next tile's rows
        right = {j: packed[panel, k, j] for j in range(0, VECTORS * lanes, lanes)}
        left = [a.element(at, i, offset + k).in_every_lane(lanes) for i in rows]
        for (i, j), total in sums.items():
            total.set(total.get() + left[i] * right[j])
    for (i, j), total in sums.items():
        with ((m + i).is_index_of(end) & (n + j).is_index_of(out.shape[2])).when():
            value = total.get() + bias[with_bias, n + j] + addend[batch, m + i, n + j]
            out[batch, m + i, n + j] = value.rectified(relu)
