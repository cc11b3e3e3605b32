"""Settings for reading another library's weights, in `convert` and in `init`."""

from dataclasses import dataclass
from typing import Literal

from fpn_det.schema.section import NonNegative, Section


@dataclass
class ConvertSettings(Section):
    classes: list[str] | None = None
    """The names of the file's classes, in order. Unset: the file's own, COCO's where their number fits, or numbers."""
    style: Literal["caffe", "pytorch"] | None = None
    """`caffe` is BGR input with the stride on a block's 1x1; `pytorch` is RGB, and on its 3x3. Unset: the library's."""
    norm_eps: NonNegative | None = None
    """The epsilon of the backbone's BatchNorm. Unset: 0 for torchvision's v1 COCO weights, else 1e-5."""
