"""Settings of the `predict` command."""

from dataclasses import dataclass
from typing import Literal

from fpn_det.schema.section import Count, Fraction, Section


@dataclass
class PredictSettings(Section):
    threshold: Fraction | None = None
    """The lowest score that is written and drawn. Unset: the stored thresholds, or else 0.5 (RetinaNet: 0.4)."""
    classes: list[str] | None = None
    """Report only these classes, by name. Unset: all."""
    agnostic_nms: bool = False
    """Give an object one class: of boxes that overlap by over `model.detect.nms_iou`, keep the best of any class."""
    format: Literal["coco", "csv", "voc", "yolo"] = "coco"
    """`coco` is predictions.json, and `csv` adds predictions.csv. `voc` and `yolo` are a label file for each image."""
    masks: Literal["polygons", "rle"] = "polygons"
    """The form of masks in predictions.json: polygons for a labelling tool, or COCO's RLE, which keeps every pixel."""
    pictures: bool = True
    """Also draw the detections: a picture for each image, and a video for each video."""
    frame_step: Count = 1
    """Take one frame in this many from a video."""
    save_frames: bool = False
    """Save those frames as images, for a labelling tool. `voc` and `yolo` always do."""
