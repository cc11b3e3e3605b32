"""Read regions from all levels of a pyramid in one call. RoIAlign and the RPN's sparse pass are both such reads."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fpn_det.fast.layout import pixels


class Taps(NamedTuple):
    """Along one axis, the pixels that each bin of each region reads. Every one is inside the region's level."""

    pixel: Tensor  # [B, N, bins, taps] int64
    weight: Tensor  # [B, N, bins, taps]


def sum_taps(pyramid: Sequence[Tensor], level: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Maps [B, C, H, W] and each region's [B, N] level -> [B, N, row bins, column bins, C].

    A bin is the sum over its row taps and its column taps of the pixel times both weights.
    """
    image = torch.arange(len(level), device=level.device)[:, None].expand_as(level)
    channels = pyramid[0].shape[1]
    # With the pyramid as one table of pixels, a bin is a weighted bag of its rows.
    table = torch.cat([pixels(features).view(-1, channels) for features in pyramid]).to(rows.weight.dtype)
    height, width = level_shapes(pyramid, level)
    counts = [features.numel() // channels for features in pyramid]
    first = by_level([sum(counts[:k]) for k in range(len(counts))], level) + image * height * width
    row_starts = first[..., None, None] + rows.pixel * width[..., None, None]
    index = row_starts[:, :, :, None, :, None] + columns.pixel[:, :, None, :, None, :]
    weight = rows.weight[:, :, :, None, :, None] * columns.weight[:, :, None, :, None, :]
    bags = index.flatten(4).flatten(0, 3)
    return F.embedding_bag(bags, table, mode="sum", per_sample_weights=weight.view_as(bags)).unflatten(
        0, index.shape[:4]
    )


def level_shapes(pyramid: Sequence[Tensor], level: Tensor) -> tuple[Tensor, Tensor]:
    """The height and the width of each region's level."""
    return by_level([p.shape[2] for p in pyramid], level), by_level([p.shape[3] for p in pyramid], level)


def by_level(numbers: Sequence[int], level: Tensor) -> Tensor:
    real = type(level) is Tensor and not torch.compiler.is_compiling()  # a fake table must not be kept
    return (constant(tuple(numbers), level.device) if real else level.new_tensor(numbers))[level]


@cache
def constant(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """Copied to the device once, and never freed: a CUDA graph cannot copy from the host, and keeps the address."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, device=device)
