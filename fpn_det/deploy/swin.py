"""Swin's shifted windows as look-ups. timm pads by remainders of the map's sides, and tracing those takes too long."""

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor

from fpn_det.deploy.operators import places

APART = -100.0  # what timm adds to the attention between pixels that only the shift has brought together


class OnnxSwinBlock(SwinTransformerBlock):
    def forward(self, x: Tensor) -> Tensor:
        """[1, H, W, C], in and out."""
        x = x + self.attend(self.norm1(x))
        return x + self.mlp(self.norm2(x.flatten(1, 2))).view_as(x)

    def attend(self, x: Tensor) -> Tensor:
        axes = map(_windows_along, x.shape[1:3], self.window_size, self.shift_size)
        (rows, late_rows, rows_back), (columns, late_columns, columns_back) = axes
        down = rows.shape[0]
        across = columns.shape[0]
        channels = x.shape[3]
        shifted = F.pad(x[0], (0, 0, 0, 1, 0, 1)).index_select(0, rows.flatten()).index_select(1, columns.flatten())
        windows = shifted.view(*rows.shape, *columns.shape, channels).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        mask = None
        if any(self.shift_size):
            zones = (2 * late_rows[:, None, :, None] + late_columns[:, None]).flatten(2).flatten(0, 1)
            mask = APART * (zones[:, None] != zones[..., None])
        attended = self.attn(windows, mask).view(down, across, *self.window_size, channels)
        shifted = attended.transpose(1, 2).flatten(2, 3).flatten(0, 1)
        return shifted.index_select(0, rows_back).index_select(1, columns_back)[None]


def _windows_along(side: int, window: int, shift: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each [windows, window] place, its pixel (`side` for padding) and whether it is among the last `shift`.

    And for each pixel, its place.
    """
    pixels = torch.arange(side)
    length = torch.tensor([side])
    place = places(pixels % window == 0)[:, None] + torch.arange(window)
    source = torch.where(place < length, (place + shift) % length, length)
    return source, (place > place.max() - shift).float(), (pixels + shift * (length - 1)) % length
