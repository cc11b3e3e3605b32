"""The one rule for resizing and padding images, shared by training, evaluation and prediction."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fpn_det.structures import Images

COARSEST_STRIDE = 32


def resized_shape(height: int, width: int, short_side: int, max_side: int, rounding: str = "down") -> tuple[int, int]:
    """Scale the short side to `short_side`, or less where the long side would pass `max_side`.

    It never branches on a size, so that an export can trace it.
    """
    short = min(height, width)
    long = max(height, width)

    def scaled(side: int, target: int, source: int) -> int:
        if rounding == "torchvision":  # its float scale makes 799 of 800 for some sizes
            return math.floor(side * (target / source))
        if rounding == "nearest":
            return (2 * side * target + source) // (2 * source)
        return side * target // source

    height, width = (min(scaled(side, short_side, short), scaled(side, max_side, long)) for side in (height, width))
    return max(height, 1), max(width, 1)


def ceil_divide(length: int, step: int) -> int:
    return (length + step - 1) // step


def padded_shape(height: int, width: int, multiple: int = COARSEST_STRIDE) -> tuple[int, int]:
    return ceil_divide(height, multiple) * multiple, ceil_divide(width, multiple) * multiple


def resize(image: Tensor, shape: tuple[int, int], antialias: bool = False) -> Tensor:
    """Bilinear, without rounding: [H, W, 3] -> float32 [*shape, 3]."""
    planes = image[None].permute(0, 3, 1, 2).float()
    return F.interpolate(planes, shape, mode="bilinear", align_corners=False, antialias=antialias)[0].permute(1, 2, 0)


def stack_images(images: Sequence[Tensor], multiple: int = COARSEST_STRIDE) -> Images:
    """Pad [H, W, 3] images to one shape whose sides divide by `multiple`."""
    sizes = [image.shape[:2] for image in images]
    shape = padded_shape(max(h for h, _ in sizes), max(w for _, w in sizes), multiple)
    pixels = images[0].new_zeros(len(images), *shape, 3)
    for slot, image in zip(pixels, images, strict=True):
        slot[: image.shape[0], : image.shape[1]] = image
    return Images(pixels, torch.tensor(sizes).to(pixels.device, non_blocking=pixels.is_cuda))
