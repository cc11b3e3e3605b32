"""The resized shape inside the graph."""

import torch
from torch import Tensor, nn

from fpn_det.ops.resize import resized_shape
from fpn_det.schema.input import InputSettings

LONGEST_SOURCE = 2**15  # past this side, an image is resized as if torchvision's rounding were exact
MARGIN = 1 + 1e-5  # float32's error must not break a tie, which float64 rounds up


class ResizedSize(nn.Module):
    """`resized_shape` of an [H, W, 3] image, as a tensor.

    torchvision's rule is floor(side * (target / source)) in float64, which OpenVINO lacks. It differs from integer
    division only where the result is whole and the rounded quotient fell short by more than half a step of the
    product's. Two tables tell when that is.
    """

    shortfalls: Tensor  # [2, sources]: by what share target / source is too small in float64, times 2 ** 53
    mantissas: Tensor  # [sides]: each over the power of two below it

    def __init__(self, settings: InputSettings) -> None:
        super().__init__()
        self.targets = (settings.inference_side, settings.max_side)
        self.rounding = settings.rounding
        if self.rounding == "torchvision":
            sources = range(1, LONGEST_SOURCE + 1)
            sides = range(settings.max_side + 1)
            shortfalls = [[0, *(_shortfall(target, source) for source in sources), 0] for target in self.targets]
            self.register_buffer("shortfalls", torch.tensor(shortfalls))
            self.register_buffer("mantissas", torch.tensor([2 * n / 2 ** (n - 1).bit_length() for n in sides]))

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[:2]
        if self.rounding != "torchvision":
            return torch.tensor(resized_shape(height, width, *self.targets, self.rounding))
        size = torch.tensor(resized_shape(height, width, *self.targets))
        sides = torch.tensor([height, width])
        sources = torch.stack([sides.min(), sides.max()])[:, None]
        whole = sides * torch.tensor(self.targets)[:, None] == size * sources
        short = self.shortfalls.gather(1, sources.clamp(max=LONGEST_SOURCE + 1)) * self.mantissas[size] > MARGIN
        return (size - (whole & short).long().amax(0)).clamp(min=1)


def _shortfall(target: int, source: int) -> float:
    above, below = (target / source).as_integer_ratio()
    return (target * below - above * source) * 2**53 / (target * below)
