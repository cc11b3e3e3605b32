"""Settings of the `predict` command."""

from dataclasses import dataclass
from typing import Literal

from fpn_det.schema.section import Count, Fraction, Section


@dataclass
class PredictSettings(Section):
    threshold: Fraction | None = None
    """The confidence threshold: detections with a lower score are not written or drawn.

    The default is the thresholds stored with the model, or else 0.5 (0.4 for RetinaNet).
    """
    classes: list[str] | None = None
    """Report only these classes, by name. By default all are reported."""
    agnostic_nms: bool = False
    """Use class-agnostic NMS, so that each object gets one class.

    Of boxes whose IoU is above `model.detect.nms_iou`, only the most confident is kept.
    """
    format: Literal["coco", "csv", "voc", "yolo"] = "coco"
    """`coco` writes predictions.json, and `csv` adds predictions.csv. `voc` and `yolo` write a label file per image."""
    masks: Literal["polygons", "rle"] = "polygons"
    """How predictions.json stores masks: as polygons for a labelling tool, or as COCO's RLE, which is exact."""
    pictures: bool = True
    """Also draw the detections: a picture for each image, and a video for each video."""
    frame_step: Count = 1
    """Process only every Nth frame of a video."""
    save_frames: bool = False
    """Also save the processed video frames as images, for a labelling tool. `voc` and `yolo` always save them."""
