"""Winograd's F(m x m, 3 x 3) convolution (Lavin and Gray, 2016), forward and backward.

With the image cut into tiles X that overlap by two pixels, and W a filter:

    Y = Aᵀ [(G W Gᵀ) ⊙ (Bᵀ X B)] A

Summed over channels, ⊙ is one matrix product at each of (m + 2)² points, where the direct way takes 9 m². The backward
pass runs the same steps transposed, and only on the tiles whose gradient is not zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from fpn_det.fast.cpu.ops.epilogue import Epilogue
from fpn_det.fast.cpu.ops.formats import Format
from fpn_det.fast.cpu.ops.matmul import Packed, matmul, pack
from fpn_det.fast.cpu.ops.tiles import FILTER, INPUT, OUTPUT, list_tiles, nonzero_tiles, to_pixels, to_points

CHUNK_ELEMENTS = 2**21  # transformed at once, so that they stay in the last cache
CHUNK_TILES = 192  # but no fewer than repay reading the filters, and twice that at twice the speed


@dataclass(frozen=True)
class Winograd:
    """Stride 1 and padding 1, on [B, H, W, C] images and [out, 3, 3, in] filters."""

    side: int
    format: Format = Format.EXACT
    stride: ClassVar[int] = 1

    def prepare(self, weight: Tensor) -> Tensor:
        """-> [points, in, out]"""
        return to_points(self.side, FILTER, weight, list_tiles(weight.shape[0], 1, 1, 1)).mT

    def forward(self, x: Tensor, filters: Tensor | Packed, y: Tensor, epilogue: Epilogue) -> None:
        chunks = self._chunks(list_tiles(*x.shape[:3], self.side), max(filters.shape[1:]))
        filters = _for_reuse(filters, self.format, len(chunks))
        for tiles in chunks:
            products = matmul(to_points(self.side, INPUT, x, tiles), filters, self.format)
            to_pixels(self.side, OUTPUT, products, tiles, y, epilogue)

    def backward(self, dy: Tensor, x: Any, dweight: Tensor | None, filters: Any, dx: Tensor | None) -> None:
        dfilters = None
        inputs = (x if dx is None else dx.zero_()).shape[3]
        chunks = self._chunks(nonzero_tiles(self.side, dy), max(inputs, dy.shape[3]))
        # The largest tile magnifies rounding most on the way to dx.
        dx_format = Format.FINE_INT16 if (self.side, self.format) == (6, Format.INT16) else self.format
        filters = None if dx is None else _for_reuse(filters.mT, dx_format, len(chunks))
        for tiles in chunks:
            dproducts = to_points(self.side, OUTPUT, dy, tiles)
            if dx is not None:
                to_pixels(self.side, INPUT, matmul(dproducts, filters, dx_format), tiles, dx, Epilogue(addend=dx))
            if dweight is not None:
                so_far = Epilogue(addend=dfilters)
                dfilters = matmul(dproducts.mT, to_points(self.side, INPUT, x, tiles), self.format, so_far, dfilters)
        if dweight is not None and dfilters is not None:
            to_pixels(self.side, FILTER, dfilters, list_tiles(dweight.shape[0], 1, 1, 1), dweight)
        elif dweight is not None:
            dweight.zero_()

    def _chunks(self, tiles: Tensor, channels: int) -> Sequence[Tensor]:
        size = max(CHUNK_ELEMENTS // ((self.side + 2) ** 2 * channels), CHUNK_TILES * self.format.per_word)
        count = math.ceil(tiles.shape[0] / size)
        return tiles.chunk(count) if count > 1 else [tiles] * count


def _for_reuse(filters: Tensor | Packed, format: Format, uses: int) -> Tensor | Packed:
    """Rounded filters are half the size, which repays packing them if they are read several times."""
    pays = format is not Format.EXACT and uses > 1
    return pack(filters, format) if pays and isinstance(filters, Tensor) else filters
