"""Settings of scoring."""

from dataclasses import dataclass
from typing import Literal

from fpn_det.schema.section import Section


@dataclass
class EvalSettings(Section):
    protocol: Literal["coco", "voc07", "voc12"] = "coco"
    """How detections are scored."""
    proposals: bool = False
    """Also report the RPN's recall."""
