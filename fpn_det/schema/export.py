"""Settings of the `export` command, and of running its file."""

from dataclasses import dataclass
from typing import Literal

from fpn_det.schema.section import Count, Fraction, Section

Runtime = Literal["openvino", "onnxruntime"]


@dataclass
class ExportSettings(Section):
    int8: bool = False
    """Quantise, calibrating on the training images of `data.root`, and print the cost in AP on `data.split`."""
    calibration_images: Count = 64
    """The most training images, or tiles, that int8 is calibrated on."""
    max_ap_loss: Fraction = 0.05
    """Write no int8 file that loses more AP, of boxes or of masks, than this, on the scale of 0 to 1."""
    thresholds: bool = False
    """Build `predict.threshold`, or else the stored thresholds, into the graph. Such a file cannot be scored."""
    runtime: Runtime | None = None
    """What runs an `.onnx` file. Unset: OpenVINO, unless it failed the check when the file was exported."""
