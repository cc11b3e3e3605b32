"""Settings of scoring."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Gt

from fpn_det.schema.section import Section

Scorer = Literal["hotcoco", "pycocotools"]


@dataclass
class EvalSettings(Section):
    protocol: Literal["coco", "voc07", "voc12"] = "coco"
    """How detections are scored."""
    proposals: bool = False
    """Also report the RPN's recall."""
    scorer: Scorer = "hotcoco"
    """The library behind the COCO protocol. `pycocotools` is the reference: the same figures, slower."""
    max_detections: Annotated[int, Gt(10)] | None = None
    """Detections per image and class that the COCO protocol scores. Unset: 100, or more for crowded data."""
