"""Winograd's F(m x m, 3 x 3) convolution (Lavin and Gray, 2016), forward and backward.

With the image cut into tiles X that overlap by two pixels, and W a filter:

    Y = Aᵀ [(G W Gᵀ) ⊙ (Bᵀ X B)] A

Summed over channels, ⊙ is one matrix product at each of (m + 2)² points, where the direct way takes 9 m². The backward
pass runs the same steps transposed, and only on the tiles whose gradient is not zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fpn_det.fast.cpu.matmul import matmul
from fpn_det.fast.cpu.tiles import FILTER, INPUT, OUTPUT, list_tiles, nonzero_tiles, to_pixels, to_points

CHUNK_ELEMENTS = 2**21  # transformed at once, so that they stay in the last cache
CHUNK_TILES = 192  # but no fewer than repay reading the filters


@dataclass(frozen=True)
class Winograd:
    """Stride 1 and padding 1, on [B, H, W, C] images and [out, 3, 3, in] filters."""

    side: int

    def prepare(self, weight: Tensor) -> Tensor:
        """-> [points, out, in]"""
        return to_points(self.side, FILTER, weight, list_tiles(len(weight), 1, 1, 1))

    def forward(self, x: Tensor, filters: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool) -> Tensor:
        y = x.new_empty(*x.shape[:3], filters.shape[1])
        for tiles in _chunks(list_tiles(*x.shape[:3], self.side), filters):
            products = matmul(to_points(self.side, INPUT, x, tiles), filters.mT)
            to_pixels(self.side, OUTPUT, products, tiles, y, bias, addend, relu)
        return y

    def backward(self, dy: Tensor, x: Tensor, filters: Tensor, need_dx: bool) -> tuple[Tensor | None, Tensor]:
        dx, dfilters = torch.zeros_like(x) if need_dx else None, None
        for tiles in _chunks(nonzero_tiles(self.side, dy), filters):
            dproducts = to_points(self.side, OUTPUT, dy, tiles)
            dfilters = matmul(dproducts.mT, to_points(self.side, INPUT, x, tiles), addend=dfilters, out=dfilters)
            if dx is not None:
                to_pixels(self.side, INPUT, matmul(dproducts, filters), tiles, dx, addend=dx)
        dweight = x.new_empty(filters.shape[1], 3, 3, filters.shape[2])
        if dfilters is None:
            return dx, dweight.zero_()
        to_pixels(self.side, FILTER, dfilters, list_tiles(len(dweight), 1, 1, 1), dweight)
        return dx, dweight


def _chunks(tiles: Tensor, filters: Tensor) -> Sequence[Tensor]:
    size = max(CHUNK_ELEMENTS // (len(filters) * max(filters.shape[1:])), CHUNK_TILES)
    return tiles.chunk(-(-len(tiles) // size)) if len(tiles) else []
