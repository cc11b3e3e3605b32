"""Settings for reading another library's weights, in `convert` and in `init`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Len

from fpn_det.schema.section import NonNegative, Positive, Section


@dataclass
class ConvertSettings(Section):
    classes: list[str] | None = None
    """The model's class names in order, with `N/A` for an unused output.

    The default is the names in the file, else COCO's names if their number matches, else numbers.
    """
    style: Literal["caffe", "pytorch"] | None = None
    """The ResNet variant.

    `caffe` takes BGR and has the stride in a block's 1x1 convolution. `pytorch` takes RGB and has it in the 3x3. The
    default is the source library's.
    """
    mean: Annotated[list[float], Len(3, 3)] | None = None
    """The pixel mean that the model was trained with, on a scale of 0 to 255 and in its own channel order.

    The default depends on `style`.
    """
    std: Annotated[list[Positive], Len(3, 3)] | None = None
    """The pixel standard deviation that the model was trained with, like `mean`. The default depends on `style`."""
    norm_eps: NonNegative | None = None
    """The epsilon of the backbone's BatchNorm. The default is 0 for torchvision's v1 COCO weights, and else 1e-5."""
