"""Winograd's transforms: from a tile's pixels to its points, and back."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fpn_det.fast.cpu.jit import Kernel, Numbers, scratch
from fpn_det.fast.cpu.ops.epilogue import Epilogue, EpilogueParts, finish
from fpn_det.fast.cpu.pool import empty
from fpn_det.fast.cpu.simd import VECTOR_BYTES, Array, Place, Register, Value, channels_per_thread, unrolled
from fpn_det.fast.layout import MULTIPLE
from fpn_det.fast.points import transforms

TILE_SIDES = (2, 4, 6)
INPUT, OUTPUT, FILTER = range(3)
TASK_TILES = 8

MATRICES = {(side, kind): matrix for side in TILE_SIDES for kind, matrix in enumerate(transforms(side))}
MATRICES[1, INPUT] = np.eye(3)  # no transform: the points are a 3x3 patch
TRANSFORMS = list(MATRICES)


@functools.lru_cache(maxsize=256)
def list_tiles(images: int, height: int, width: int, side: int) -> Tensor:
    """[tiles, 3]: the image, row and column of each tile's first output pixel."""
    return torch.cartesian_prod(torch.arange(images), torch.arange(0, height, side), torch.arange(0, width, side))


def nonzero_tiles(side: int, image: Tensor) -> Tensor:
    tiles = list_tiles(*image.shape[:3], side)
    nonzero = torch.zeros(len(tiles), dtype=torch.bool)
    _find_nonzero(len(tiles), image, tiles, side, nonzero)
    return tiles if nonzero.all() else tiles[nonzero]


def to_points(side: int, kind: int, image: Tensor, tiles: Tensor, points: Tensor | None = None) -> Tensor:
    """[B, H, W, C] -> [points, tiles, C]"""
    count = tiles.shape[0]
    channels = image.shape[3]
    if points is None:
        # An odd number of cache lines between points, or they would all compete for one set of the cache.
        shape = ((side + 2) ** 2, count, channels)
        pitch = (count * channels // MULTIPLE | 1) * MULTIPLE
        points = empty(image, shape[0], pitch).as_strided(shape, (pitch, channels, 1))
    _gather(math.ceil(count / TASK_TILES), image, tiles, points, _halves(points), TRANSFORMS.index((side, kind)))
    return points


def to_pixels(
    side: int, kind: int, points: Tensor, tiles: Tensor, image: Tensor, epilogue: Epilogue | None = None
) -> None:
    """The transpose of `to_points`, followed by the epilogue, into the tiles of `image`."""
    count, channels = points.shape[1:]
    # Input tiles overlap.
    group, span = (count, channels_per_thread(channels)) if kind == INPUT else (TASK_TILES, channels)
    tasks = math.ceil(count / group) * math.ceil(channels / span)
    transform = TRANSFORMS.index((side, kind))
    _scatter(
        tasks, points, tiles, image, *(epilogue or Epilogue()).filled(image), _halves(points), transform, group, span
    )


def _halves(points: Tensor) -> Tensor:
    """A half-transformed tile for each thread."""
    side = max(TILE_SIDES) + 2
    return scratch(points.dtype, torch.get_num_threads(), side, side, points.shape[2] + MULTIPLE)


@Kernel
def _find_nonzero(tile: int, thread: int, image: Numbers, tiles: Numbers, side: int, nonzero: Numbers) -> None:
    b, top, left = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
    for y in range(top, min(top + side, image.shape[1])):
        for x in range(left, min(left + side, image.shape[2])):
            for c in range(0, image.shape[3], VECTOR_BYTES // image.itemsize):
                if _is_nonzero(image, (b, y, x, c)):
                    nonzero[tile] = True
                    return


@Kernel
def _gather(
    task: int, thread: int, image: Numbers, tiles: Numbers, points: Numbers, halves: Numbers, transform: int
) -> None:
    work = halves, thread, 0, image.shape[3] * image.itemsize // VECTOR_BYTES
    for t in range(task * TASK_TILES, min((task + 1) * TASK_TILES, len(tiles))):
        _tile_to_points(transform, work, image, (tiles[t, 0], tiles[t, 1], tiles[t, 2]), points, t)


@Kernel
def _scatter(
    task: int,
    thread: int,
    points: Numbers,
    tiles: Numbers,
    image: Numbers,
    scale: Numbers,
    bias: Numbers,
    addend: Numbers,
    relu: bool,
    halves: Numbers,
    transform: int,
    group: int,
    span: int,
) -> None:
    """One task is `span` channels of `group` tiles."""
    spans = math.ceil(image.shape[3] / span)
    first, channel = task // spans * group, task % spans * span
    work = halves, thread, channel, min(span, image.shape[3] - channel) * image.itemsize // VECTOR_BYTES
    for t in range(first, min(first + group, len(tiles))):
        _points_to_tile(
            transform, work, image, (tiles[t, 0], tiles[t, 1], tiles[t, 2]), points, t, (scale, bias, addend, relu)
        )


Work = tuple[Array, Value, Value, Value]  # the scratch space, the thread, the first channel and a number of vectors


@unrolled
def _is_nonzero(image: Array, place: tuple[Value, ...]) -> Value:
    return image[place].any()


@unrolled
def _tile_to_points(transform: Value, work: Work, image: Array, tile: Place, points: Array, t: Value) -> None:
    def version(side: int, kind: int) -> None:
        def read(i: Value, j: int, c: Value) -> Value:
            (b, y, x), inside = _locate(image, tile, kind, i, j)
            pixel = Register(image)
            with inside.when():
                pixel.set(image[b, y, x, c])
            image.prefetch(b, y, x + side, c)
            return pixel.get()

        def write(i: int, j: Value, c: Value, value: Value) -> None:
            points[j + i * (side + 2), t, c] = value
            points.prefetch(j + i * (side + 2), t + 1, c)

        _sandwich(MATRICES[side, kind], read, write, work)

    transform.choose(version, TRANSFORMS)


@unrolled
def _points_to_tile(
    transform: Value, work: Work, image: Array, tile: Place, points: Array, t: Value, epilogue: EpilogueParts
) -> None:
    _, _, addend, _ = epilogue

    def version(side: int, kind: int) -> None:
        def read(i: Value, j: int, c: Value) -> Value:
            points.prefetch(i * (side + 2) + j, t + 1, c)
            return points[i * (side + 2) + j, t, c]

        def write(i: int, j: Value, c: Value, value: Value) -> None:
            (b, y, x), inside = _locate(image, tile, kind, i, j)
            with inside.when():
                image[b, y, x, c] = finish(value, epilogue, (b, y, x, c))
            image.prefetch(b, y, x + side, c)
            addend.prefetch(b, y, x + side, c)

        _sandwich(MATRICES[side, kind].T, read, write, work)

    transform.choose(version, TRANSFORMS)


def _locate(image: Array, tile: Place, kind: int, i: Value | int, j: Value | int) -> tuple[Place, Value]:
    """Where pixel (i, j) of a tile is, and whether that is inside the image. Input tiles start in the padding."""
    b, top, left = tile
    padding = int(kind == INPUT)
    y, x = top + i - padding, left + j - padding
    return (b, y, x), y.is_index_of(image.shape[1]) & x.is_index_of(image.shape[2])


def _sandwich(
    matrix: Numbers,
    read: Callable[[Value, int, Value], Value],
    write: Callable[[int, Value, Value, Value], None],
    work: Work,
) -> None:
    """M X Mᵀ for each vector of channels: along the rows of X, then down its columns. Zeros in M cost nothing."""

    def product(values: list[Value]) -> list[Value]:
        rows = ([value * float(w) for value, w in zip(values, row, strict=True) if w] for row in matrix)
        return [functools.reduce(operator.add, terms) for terms in rows]

    halves, thread, first, vectors = work
    outputs, inputs = matrix.shape
    with vectors.constant(inputs).times() as i, vectors.times() as vector:
        c = first + vector * halves.lanes
        for column, value in enumerate(product([read(i, column, c) for column in range(inputs)])):
            halves[thread, column, i, c] = value
    with vectors.constant(outputs).times() as j, vectors.times() as vector:
        c = first + vector * halves.lanes
        for row, value in enumerate(product([halves[thread, j, row, c] for row in range(inputs)])):
            write(row, j, c, value)
