"""Settings of the `export` command, and of running its file."""

from dataclasses import dataclass
from typing import Literal

from fpn_det.schema.section import Count, Fraction, Section

Runtime = Literal["openvino", "onnxruntime"]


@dataclass
class ExportSettings(Section):
    int8: bool = False
    """Quantise to int8, calibrated on the training images of `data.root`, and print the loss of AP on `data.split`."""
    calibration_images: Count = 64
    """The maximum number of training images, or tiles, used for int8 calibration."""
    max_ap_loss: Fraction = 0.05
    """Do not write an int8 file if it loses more box AP or mask AP than this, on a scale of 0 to 1."""
    thresholds: bool = False
    """Build `predict.threshold`, or else the stored thresholds, into the ONNX file. It then cannot be evaluated."""
    runtime: Runtime | None = None
    """The library that runs an `.onnx` file. The default is OpenVINO, unless it failed the check during export."""
