"""Settings for reading another library's weights, in `convert` and in `init`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Len

from fpn_det.schema.section import NonNegative, Positive, Section


@dataclass
class ConvertSettings(Section):
    classes: list[str] | None = None
    """Its classes in order, with `N/A` for an unused output. Unset: its own, COCO's if they are as many, or numbers."""
    style: Literal["caffe", "pytorch"] | None = None
    """`caffe` is BGR input with the stride on a block's 1x1; `pytorch` is RGB, and on its 3x3. Unset: the library's."""
    mean: Annotated[list[float], Len(3, 3)] | None = None
    """What its training subtracted from pixels of 0 to 255, in its own order of channels. Unset: the style's."""
    std: Annotated[list[Positive], Len(3, 3)] | None = None
    """What it then divided them by. Unset: the style's."""
    norm_eps: NonNegative | None = None
    """The epsilon of the backbone's BatchNorm. Unset: 0 for torchvision's v1 COCO weights, else 1e-5."""
