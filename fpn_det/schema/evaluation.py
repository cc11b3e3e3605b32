"""Settings of evaluation and of its report."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Gt, Le

from fpn_det.schema.section import Count, Section

Scorer = Literal["hotcoco", "pycocotools"]
Target = Annotated[float, Gt(0), Le(1)]


@dataclass
class EvalSettings(Section):
    protocol: Literal["coco", "voc07", "voc12"] = "coco"
    """How mAP is computed: `coco` averages over IoU 0.5 to 0.95, and `voc07` and `voc12` are Pascal VOC's at IoU 0.5.
    """
    proposals: bool = False
    """Also report the recall of the region proposal network (RPN)."""
    scorer: Scorer = "hotcoco"
    """The library that computes the COCO metrics. `pycocotools` is the reference: it gives the same values, slower."""
    max_detections: Annotated[int, Gt(10)] | None = None
    """How many detections per image and class the COCO metrics count. The default is 100, or more for crowded data."""
    report: bool = True
    """Whether `eval` also writes `report.html` and `report.json`."""
    compare: str | None = None
    """Another checkpoint, `.onnx` or results file, to compare with on the same images."""
    target_recall: Target | None = None
    """Choose each class's confidence threshold to reach this recall. Without a target, thresholds maximise F1."""
    target_precision: Target | None = None
    """Choose each class's confidence threshold to reach this precision."""
    store_thresholds: bool = False
    """Store the chosen confidence thresholds in the evaluated model file, for `predict` and `export` to use."""
    store_as: str | None = None
    """Store the thresholds in a new copy of the model at this path, with the settings that they were chosen with."""
    corrections: Count | None = None
    """Find this many likely label errors, and export their images with all labels, for you to correct."""
    apply_corrections: bool = False
    """Apply the suggested corrections to the exported labels. Otherwise they are only shown on the HTML page."""

    def __post_init__(self) -> None:
        if self.target_recall and self.target_precision:
            raise ValueError(
                "set target_recall or target_precision, not both, because one threshold cannot meet two targets"
            )
        if self.store_thresholds and self.store_as:
            raise ValueError("give store_thresholds or store_as, not both")
        if self.apply_corrections and not self.corrections:
            raise ValueError("apply_corrections also needs the number of corrections, as in eval.corrections=50")

    @property
    def stores(self) -> bool:
        return self.store_thresholds or bool(self.store_as)

    @property
    def chooses(self) -> bool:
        """Whether new thresholds are asked for."""
        return self.stores or bool(self.target_recall or self.target_precision)
