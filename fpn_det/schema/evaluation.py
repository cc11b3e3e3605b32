"""Settings of scoring, and of the report on it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Gt, Le

from fpn_det.schema.section import Count, Section

Scorer = Literal["hotcoco", "pycocotools"]
Target = Annotated[float, Gt(0), Le(1)]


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
    report: bool = True
    """`eval` also writes `report.html` and `report.json`."""
    compare: str | None = None
    """Another checkpoint, `.onnx` or results file, to compare with on the same images."""
    target_recall: Target | None = None
    """Choose each class's score threshold to find this share of its objects. With neither target: the best F1."""
    target_precision: Target | None = None
    """Choose each class's score threshold so that this share of its detections is right."""
    store_thresholds: bool = False
    """Store the chosen thresholds in the evaluated file, for `predict` and `export` to use."""
    store_as: str | None = None
    """Store them in a new copy of the model at this path, with the settings that they were chosen under."""
    corrections: Count | None = None
    """Write the images of this many likely label errors, the likeliest first, with all their labels, to correct."""
    apply_corrections: bool = False
    """Make the suggested changes in those labels. Otherwise they stay as they are, and only the page shows them."""

    def __post_init__(self) -> None:
        if self.target_recall and self.target_precision:
            raise ValueError("give target_recall or target_precision, not both: one threshold can serve only one")
        if self.store_thresholds and self.store_as:
            raise ValueError("give store_thresholds or store_as, not both")
        if self.apply_corrections and not self.corrections:
            raise ValueError("apply_corrections needs a number of them, as in eval.corrections=50")

    @property
    def stores(self) -> bool:
        return self.store_thresholds or bool(self.store_as)

    @property
    def chooses(self) -> bool:
        """Whether new thresholds are asked for."""
        return self.stores or bool(self.target_recall or self.target_precision)
