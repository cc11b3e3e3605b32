"""Winograd's F(m x m, 3 x 3) convolution (Lavin and Gray, 2016), forward and backward.

With the image cut into tiles X that overlap by two pixels, and W a filter:

    Y = Aᵀ [(G W Gᵀ) ⊙ (Bᵀ X B)] A

Summed over channels, ⊙ is one matrix product for each of the (m + 2)² points, in place of 9 m². The backward pass
runs the same steps transposed, and only on the tiles whose gradient is not zero.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpn_det.fast.cpu.jit import Kernel
from fpn_det.fast.cpu.matmul import matmul, zero_row
from fpn_det.fast.cpu.simd import MULTIPLE, VECTOR_BYTES, Array, Register, Value, channels_per_thread, unrolled

TILE_SIDES = (2, 4, 6)
POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)  # in the order that rounds least; infinity is always the last
CHUNK_ELEMENTS = 2**22  # transformed at once, so that they stay in the last cache
TASK_TILES = 8


def _matrices(side: int) -> list[NDArray[np.float64]]:
    """Bᵀ, A and G. Each takes a square of pixels to the points; its transpose takes the points to pixels."""

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(POINTS[: side + 1], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(side + 2)).T
    return [np.where(abs(interpolation) < 1e-9, 0, interpolation), evaluation(side), evaluation(3)]


MATRICES = [matrix for side in TILE_SIDES for matrix in _matrices(side)]
INPUT, OUTPUT, FILTER = range(3)


@dataclass(frozen=True)
class Winograd:
    """Stride 1 and padding 1, on [B, H, W, C] images and [out, 3, 3, in] filters."""

    side: int

    def prepare(self, weight: Tensor) -> Tensor:
        """-> [points, out, in]"""
        return self._to_points(FILTER, weight, _tiles(len(weight), 1, 1, 1))

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool) -> Tensor:
        y = x.new_empty(*x.shape[:3], filters.shape[1])
        for tiles in self._chunks(_tiles(*x.shape[:3], self.side), filters):
            products = matmul(self._to_points(INPUT, x, tiles), filters.mT)
            self._to_pixels(OUTPUT, products, tiles, y, bias, addend, relu)
        return y

    def backward(self, dy: Tensor, x: Tensor, filters: Tensor, need_dx: bool) -> tuple[Tensor | None, Tensor]:
        every = _tiles(*x.shape[:3], self.side)
        active = torch.empty(len(every), dtype=torch.bool)
        _find_active(len(every), dy, every, self.side, active)
        dx = torch.zeros_like(x, memory_format=torch.contiguous_format) if need_dx else None
        dfilters = None
        for tiles in self._chunks(every[active] if active.any() else every[:1], filters):
            dproducts = self._to_points(OUTPUT, dy, tiles)
            dfilters = matmul(dproducts.mT, self._to_points(INPUT, x, tiles), addend=dfilters, out=dfilters)
            if dx is not None:
                self._to_pixels(INPUT, matmul(dproducts, filters), tiles, dx, addend=dx)
        assert dfilters is not None
        dweight = x.new_empty(filters.shape[1], 3, 3, filters.shape[2])
        self._to_pixels(FILTER, dfilters, _tiles(len(dweight), 1, 1, 1), dweight)
        return dx, dweight

    def _chunks(self, tiles: Tensor, filters: Tensor) -> Sequence[Tensor]:
        size = max(CHUNK_ELEMENTS // (len(filters) * max(filters.shape[1:])), 240)
        return tiles.chunk(-(-len(tiles) // size))

    def _to_points(self, kind: int, image: Tensor, tiles: Tensor) -> Tensor:
        """-> [points, tiles, C]"""
        count, channels = len(tiles), image.shape[3]
        # An odd number of cache lines between points, or they would all compete for one set of the cache.
        pitch = (count * channels // MULTIPLE | 1) * MULTIPLE
        points = torch.empty_strided(((self.side + 2) ** 2, count, channels), (pitch, channels, 1), dtype=image.dtype)
        _gather(-(-count // TASK_TILES), image, tiles, points, _scratch(points), self._matrix(kind))
        return points

    def _to_pixels(
        self,
        kind: int,
        points: Tensor,
        tiles: Tensor,
        image: Tensor,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        relu: bool = False,
    ) -> None:
        count, channels = points.shape[1:]
        zeros = zero_row(channels, points.dtype)
        task_tiles, span = (count, channels_per_thread(channels)) if kind == INPUT else (TASK_TILES, channels)
        tasks = -(-count // task_tiles) * -(-channels // span)
        bias, addend = zeros if bias is None else bias, zeros.expand_as(image) if addend is None else addend
        _scatter(
            tasks, points, tiles, image, bias, addend, relu, _scratch(points), self._matrix(kind), task_tiles, span
        )

    def _matrix(self, kind: int) -> int:
        return 3 * TILE_SIDES.index(self.side) + kind


@functools.lru_cache(maxsize=256)
def _tiles(images: int, height: int, width: int, side: int) -> Tensor:
    """[tiles, 3]: the image, row and column of each tile's first output pixel."""
    return torch.cartesian_prod(torch.arange(images), torch.arange(0, height, side), torch.arange(0, width, side))


def _scratch(points: Tensor) -> Tensor:
    """A half-transformed tile for each thread."""
    return points.new_empty(torch.get_num_threads(), 8, 8, points.shape[2] + MULTIPLE)


@Kernel
def _find_active(tile, thread, dy, tiles, side, active):
    image, top, left = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
    active[tile] = False
    for y in range(top, min(top + side, dy.shape[1])):
        for x in range(left, min(left + side, dy.shape[2])):
            for c in range(0, dy.shape[3], VECTOR_BYTES // dy.itemsize):
                if _is_nonzero(dy, image, y, x, c):
                    active[tile] = True
                    return


@Kernel
def _gather(task, thread, image, tiles, points, scratch, matrix):
    vectors = image.shape[3] * image.itemsize // VECTOR_BYTES
    for t in range(task * TASK_TILES, min((task + 1) * TASK_TILES, len(tiles))):
        _tile_to_points(matrix, scratch, thread, vectors, image, tiles[t, 0], tiles[t, 1], tiles[t, 2], points, t)


@Kernel
def _scatter(task, thread, points, tiles, image, bias, addend, relu, scratch, matrix, task_tiles, span):
    spans = -(-image.shape[3] // span)
    first, start = task // spans * task_tiles, task % spans * span
    vectors = min(span, image.shape[3] - start) * image.itemsize // VECTOR_BYTES
    for t in range(first, min(first + task_tiles, len(tiles))):
        b, top, left = tiles[t, 0], tiles[t, 1], tiles[t, 2]
        _points_to_tile(matrix, scratch, thread, start, vectors, points, t, image, b, top, left, bias, addend, relu)


@unrolled
def _is_nonzero(image: Array, b: Value, y: Value, x: Value, c: Value) -> Value:
    return image[b, y, x, c].any()


@unrolled
def _tile_to_points(which, scratch, thread, vectors, image, b, top, left, points, t):
    def transform(number: int) -> None:
        count, margin, step = len(MATRICES[number]), int(number % 3 == INPUT), TILE_SIDES[number // 3]

        def read(i, j, c):
            y, x, pixel = top + i - margin, left + j - margin, Register(image)
            with (y.is_index_of(image.shape[1]) & x.is_index_of(image.shape[2])).when():
                pixel.set(image[b, y, x, c])
            image.prefetch(b, y, x + step, c)
            return pixel.get()

        def write(i, j, c, value):
            points[j + i * count, t, c] = value
            points.prefetch(j + i * count, t + 1, c)

        _sandwich(MATRICES[number], read, write, scratch, thread, vectors)

    which.choose(transform, len(MATRICES))


@unrolled
def _points_to_tile(which, scratch, thread, start, vectors, points, t, image, b, top, left, bias, addend, relu):
    def transform(number: int) -> None:
        count, margin, step = len(MATRICES[number]), int(number % 3 == INPUT), TILE_SIDES[number // 3]

        def read(i, j, c):
            points.prefetch(i * count + j, t + 1, start + c)
            return points[i * count + j, t, start + c]

        def write(i, j, c, value):
            y, x, c = top + i - margin, left + j - margin, start + c
            with (y.is_index_of(image.shape[1]) & x.is_index_of(image.shape[2])).when():
                image[b, y, x, c] = (value + bias[c,] + addend[b, y, x, c]).rectified(relu)
            image.prefetch(b, y, x + step, c)
            addend.prefetch(b, y, x + step, c)

        _sandwich(MATRICES[number].T, read, write, scratch, thread, vectors)

    which.choose(transform, len(MATRICES))


def _sandwich(matrix, read, write, scratch, thread, vectors):
    """M X Mᵀ for each vector of channels: along the rows of X, then down its columns. Zeros in M cost nothing."""

    def product(values: list[Value]) -> list[Value]:
        rows = ([value * float(w) for value, w in zip(values, row, strict=True) if w] for row in matrix)
        return [functools.reduce(operator.add, terms) for terms in rows]

    outputs, inputs = matrix.shape
    with vectors.constant(inputs).times() as i, vectors.times() as vector:
        c = vector * scratch.lanes
        for j, value in enumerate(product([read(i, j, c) for j in range(inputs)])):
            scratch[thread, j, i, c] = value
    with vectors.constant(outputs).times() as j, vectors.times() as vector:
        c = vector * scratch.lanes
        for i, value in enumerate(product([scratch[thread, j, i, c] for i in range(inputs)])):
            write(i, j, c, value)
