"""The reference boxes at every position of every level (FPN paper, section 4.1)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fpn_det.ops.resize import ceil_divide
from fpn_det.structures import Images

Shape = tuple[int, int]

WINDOW = 3  # positions a side, around an object, among which its nearest anchors are sought


class Anchors(nn.Module):
    """`sizes` has one list for each level, and `ratios` are height over width."""

    shapes: Tensor  # [levels, anchors per position, 4], centred on the origin

    def __init__(
        self,
        sizes: Sequence[Sequence[float]],
        ratios: Sequence[float],
        strides: Sequence[int],
        like_torchvision: bool = False,
    ) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.like_torchvision = like_torchvision
        halves = torch.tensor(
            [[[size / r**0.5 / 2, size * r**0.5 / 2] for r in ratios for size in level] for level in sizes],
        )
        if like_torchvision:
            halves = halves.round()
        self.register_buffer("shapes", torch.cat([-halves, halves], -1), persistent=False)

    @property
    def per_position(self) -> int:
        return self.shapes.shape[1]

    def forward(self, padded: Shape, grids: Sequence[Shape] | None = None) -> list[Tensor]:
        """One [H * W * anchors per position, 4] tensor a level, for an image of the padded height and width."""
        grids = grids or [(ceil_divide(padded[0], stride), ceil_divide(padded[1], stride)) for stride in self.strides]
        levels = []
        for shapes, stride, (rows, columns) in zip(self.shapes, self.strides, grids, strict=True):
            step_y, step_x = self._steps(stride, padded, (rows, columns))
            ys, xs = (torch.arange(count, device=shapes.device, dtype=shapes.dtype) for count in (rows, columns))
            # One row, and then that row moved down: adding along a last axis of 4 is slow.
            row = (shapes + step_x * xs[:, None, None] * (1 - _is_y(shapes))).flatten()
            levels.append((row + step_y * ys[:, None] * _is_y(row)).view(-1, 4))
        return levels

    def over(self, pyramid: Sequence[Tensor], images: Images) -> tuple[Tensor, list[int]]:
        """All [B, A, 4] anchors of these maps, and how many each level has."""
        levels = self(images.pixels.shape[1:3], [features.shape[-2:] for features in pyramid])
        return torch.cat(levels).expand(len(images.sizes), -1, -1), [level.shape[0] for level in levels]

    def around(self, boxes: Tensor, pyramid: Sequence[Tensor], images: Images) -> Tensor:
        """The anchors about the centres of [B, G, 4] boxes, on every level: [B, G, C] indices into those of `over`."""
        x, y = ((boxes[..., :2] + boxes[..., 2:]) / 2).unbind(-1)
        positions = []
        start = 0
        for features, stride in zip(pyramid, self.strides, strict=True):
            rows, columns = features.shape[-2:]
            step_y, step_x = self._steps(stride, images.pixels.shape[1:3], (rows, columns))
            row_starts = start + columns * _window(y / step_y, rows)
            positions.append((row_starts[..., None] + _window(x / step_x, columns)[..., None, :]).flatten(2))
            start += rows * columns
        shapes = torch.arange(self.per_position, device=boxes.device)
        return (torch.cat(positions, 2)[..., None] * self.per_position + shapes).flatten(2)

    def _steps(self, stride: int, padded: Sequence[int], grid: Shape) -> Shape:
        return (padded[0] // grid[0], padded[1] // grid[1]) if self.like_torchvision else (stride, stride)


def _window(centres: Tensor, length: int) -> Tensor:
    """[...] -> [..., WINDOW] the nearest of the positions from 0 to `length` - 1, or all of them if they are fewer."""
    size = min(WINDOW, length)
    first = (centres.round().long() - size // 2).clamp(0, length - size)
    return first[..., None] + torch.arange(size, device=centres.device)


def _is_y(coordinates: Tensor) -> Tensor:
    return (torch.arange(coordinates.shape[-1], device=coordinates.device) % 2).to(coordinates.dtype)
