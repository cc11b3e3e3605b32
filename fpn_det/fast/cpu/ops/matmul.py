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
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Place, Register, Value, unrolled
from fpn_det.fast.layout import MULTIPLE

ROWS = 6  # a tile is ROWS x VECTORS registers: 24 of AVX-512's 32, or 12 of AVX2's 16
VECTORS = 4 if VECTOR_BYTES == 64 else 2
DEPTH, WIDTH = 256, 256  # the packed block
BAND = 48  # rows of a transposed left operand that are turned at once; ROWS and the lanes divide it
PART_ROWS = 480  # enough rows to repay packing a block for them


def matmul(left: Tensor, right: Tensor, epilogue: Epilogue | None = None, out: Tensor | None = None) -> Tensor:
    """[M, K] @ [K, N], or batches of them, and then the epilogue, whose addend may be `out`.

    Either operand may be transposed in memory. N, and the dense axis of a transposed operand, divide by MULTIPLE.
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
    # The band is padded, or its rows would share sets of the cache.
    space = scratch(dtype, threads * WIDTH // panel, DEPTH, panel), scratch(dtype, threads, BAND, DEPTH + MULTIPLE)
    zeros = constant(0, shape[-1:], dtype)
    _multiply(blocks * parts, a, b, c, *(epilogue or Epilogue()).filled(c), zeros, *space, a_turned, b_turned, parts)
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
    turned: Numbers,
    a_turned: bool,
    b_turned: bool,
    parts: int,
) -> None:
    """One task is one part of the rows, by WIDTH columns, of one product."""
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
    for near in range(0, depth, DEPTH):
        deep = min(DEPTH, depth - near)
        if b_turned:
            for n in range(0, width, lanes):
                for k in range(0, deep, lanes):
                    _turn(b, (batch, left + n, near + k), packed, (mine + n // panel, k, n % panel))
        else:
            for k in range(deep):
                for n in range(0, width, lanes):
                    _copy(b, (batch, near + k, left + n), packed, (mine + n // panel, k, n % panel))
        # The first block adds the bias and the addend, later ones what is there, and the last applies ReLU.
        epilogue = scale, zeros if near else bias, out if near else addend, relu and near + deep == depth
        for band in range(top, bottom, BAND):
            end = min(band + BAND, bottom)
            if a_turned:
                for k in range(0, deep, lanes):
                    for m in range(band, end, lanes):
                        _turn(a, (batch, near + k, m), turned, (thread, m - band, k))
            for m in range(band, end, ROWS):
                source, start = (turned, (thread, m - band, 0)) if a_turned else (a, (batch, m, near))
                for n in range(0, width, panel):
                    _tile(source, start, packed, mine + n // panel, deep, out, (batch, m, left + n), end, epilogue)


@unrolled
def _copy(source: Array, start: Place, to: Array, place: Place) -> None:
    batch, row, column = start
    to[place] = source[start]
    source.prefetch(batch, row + 8, column)


@unrolled
def _turn(source: Array, start: Place, to: Array, place: Place) -> None:
    """Transpose a square of lanes x lanes, by zipping its halves again and again. Rows past the end repeat the last."""
    batch, row, column = start
    slot, i, j = place
    lanes = source.lanes
    half = source.lanes // 2
    vectors = [source[batch, (row + r).at_most(source.shape[1] - 1), column] for r in range(lanes)]
    for r in range(lanes):
        source.prefetch(batch, row + lanes + r, column)
    zips = [[first + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for first in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [vectors[r].shuffled(vectors[r + half], order) for r in range(half) for order in zips]
    for r, vector in enumerate(vectors):
        to[slot, i + r, j] = vector


@unrolled
def _tile(
    a: Array,
    start: Place,
    packed: Array,
    panel: Value,
    deep: Value,
    out: Array,
    place: Place,
    end: Value,
    epilogue: EpilogueParts,
) -> None:
    """ROWS rows of `a` times one packed panel. What lies outside `out`, or from row `end` on, is not stored."""
    slot, row, near = start
    batch, m, n = place
    _, _, addend, _ = epilogue
    rows = [(row + i).at_most(a.shape[1] - 1) for i in range(ROWS)]
    columns = range(0, VECTORS * out.lanes, out.lanes)
    sums = {(i, j): Register(out) for i in range(ROWS) for j in columns}
    for i, j in sums:
        addend.prefetch(batch, m + i, n + j)
        out.prefetch(batch, m + i, n + j)
    with deep.times() as k:
        a.prefetch(slot, row + ROWS + (k & 7), near + k)  # the next tile's rows, in turn
        right = {j: packed[panel, k, j] for j in columns}
        left = [a.element(slot, i, near + k).in_every_lane(out.lanes) for i in rows]
        for (i, j), total in sums.items():
            total.set(total.get() + left[i] * right[j])
    for (i, j), total in sums.items():
        with ((m + i).is_index_of(end) & (n + j).is_index_of(out.shape[2])).when():
            out[batch, m + i, n + j] = finish(total.get(), epilogue, (batch, m + i, n + j))
