"""Opening a checkpoint or an exported file as a detector.

This file is quick to import, and needs no Hydra. The rest is imported late, and torch only for a checkpoint.
"""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fpn_det.errors import UserError
from fpn_det.files import user_path

if TYPE_CHECKING:
    from fpn_det.inference.detector import Detector
    from fpn_det.inference.runtimes.exported import Exported
    from fpn_det.schema import InferencePrecision, Settings
    from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

ABOVE_THE_GRAPH = ("input.tile=", "input.tile_overlap=", "input.test_flip=", "input.bands=", "input.pixel_range=")
CLASSES_PER_OBJECT = 3  # that a pass has room for, when class-agnostic NMS follows it


def load(
    path: str | Path,
    device: str | None = None,
    fast: bool = True,
    runtime: str | None = None,
    classes: Sequence[str] | None = None,
    agnostic_nms: bool = False,
    precision: "InferencePrecision" = "auto",
) -> "Detector":
    """Load a checkpoint or an exported `.onnx` file as a detector that you can call on images.

    Args:
        path: The model's file, such as `runs/cells/best.pt` or `cells.onnx`.
        device: The device, such as `"cpu"`, `"cuda"` or `"cuda:1"`. The default is a GPU if there is one. An `.onnx`
            file runs on the CPU.
        fast: Use the fast kernels. They give the same results, apart from rounding.
        runtime: The library that runs an `.onnx` file: `"openvino"` or `"onnxruntime"`.
        classes: Report only the classes with these names. Labels still index all of the model's classes.
        agnostic_nms: Use class-agnostic non-maximum suppression (NMS), so that each object gets only one class.
        precision: For a checkpoint: `"auto"`, `"float32"` or `"bfloat16"`, as the setting `inference_precision`.

    Returns:
        A `Detector`. Use it as in `[found] = detector(["a.jpg"])`.
    """
    with importing():
        return open_detector(read_model(path), device, fast, runtime, classes, agnostic_nms, precision)


def read_model(path: str | Path) -> "Checkpoint | Exported":
    path = user_path(path)
    if path.suffix.lower() == ".onnx":
        from fpn_det.inference.runtimes.exported import read_exported

        return read_exported(path)
    from fpn_det.inference.runtimes.forks import avoid_lost_threads
    from fpn_det.weights.checkpoint import read_checkpoint

    avoid_lost_threads()
    return read_checkpoint(path)


def open_detector(
    saved: "Checkpoint | Exported",
    device: str | None = None,
    fast: bool = True,
    runtime: str | None = None,
    classes: Sequence[str] | None = None,
    agnostic_nms: bool = False,
    precision: "InferencePrecision" = "auto",
) -> "Detector":
    from fpn_det.inference.detector import Detector, Network, class_flags
    from fpn_det.inference.runtimes.exported import Exported, ExportedNetwork

    wanted = None if classes is None else class_flags(classes, saved.classes)
    network: Network
    if isinstance(saved, Exported):
        network = ExportedNetwork(saved if wanted is None else saved.with_classes(wanted), device, fast, runtime)
    else:
        from fpn_det.inference.runtimes.torch_network import TorchNetwork

        checkpoint = _with_room_for_second_classes(saved) if agnostic_nms else saved
        network = TorchNetwork.from_checkpoint(checkpoint, device, fast, wanted, precision)
    return Detector(
        network, saved.input_settings, saved.model_settings, saved.classes, saved.thresholds, wanted, agnostic_nms
    )


def open_with_settings(
    saved: "Checkpoint | Exported",
    settings: "Settings",
    detection_cap: int = 0,
    classes: Sequence[str] | None = None,
    agnostic_nms: bool = False,
) -> "Detector":
    """The model as a command's settings change it, with room for `detection_cap` detections in one pass."""
    from fpn_det.inference.runtimes.exported import Exported

    if isinstance(saved, Exported):
        _refuse_changes(saved, settings, detection_cap)
        saved = replace(saved, input_settings=settings.input)
    else:
        saved = apply_settings(saved, settings, detection_cap)
    runtime = settings.export.runtime
    precision = settings.inference_precision
    return open_detector(saved, settings.device, settings.fast, runtime, classes, agnostic_nms, precision)


def apply_settings(saved: "Checkpoint", settings: "Settings", detection_cap: int = 0) -> "Checkpoint":
    from fpn_det.models.build import with_detection_cap

    if (asked := settings.model.detect.max_detections) > saved.model_settings.detect.max_detections:
        detection_cap = max(detection_cap, asked)  # more detections take more proposals too
    return replace(
        saved, model_settings=with_detection_cap(settings.model, detection_cap), input_settings=settings.input
    )


def _with_room_for_second_classes(saved: "Checkpoint") -> "Checkpoint":
    """Detections that class-agnostic NMS will drop must not push others over the cap."""
    detect = saved.model_settings.detect
    detect = replace(detect, max_detections=detect.max_detections * min(len(saved.classes), CLASSES_PER_OBJECT))
    return replace(saved, model_settings=replace(saved.model_settings, detect=detect))


def _refuse_changes(saved: "Exported", settings: "Settings", detection_cap: int) -> None:
    from fpn_det.records import COCO_DETECTION_CAP
    from fpn_det.schema.changes import overrides_between

    changes = overrides_between("input", saved.input_settings, settings.input)
    changes += overrides_between("model", saved.model_settings, settings.model)
    if fixed := " ".join(change for change in changes if not change.startswith(ABOVE_THE_GRAPH)):
        raise UserError(
            f"{saved.path} has its sizes and its model built in, so {fixed} cannot be applied. "
            "Use the checkpoint, or export it again with that setting."
        )
    if detection_cap > max(most := saved.model_settings.detect.max_detections, COCO_DETECTION_CAP):
        log.warning(
            f"{saved.path} gives at most {most} detections in one pass, and this data needs {detection_cap}. "
            f"To allow more, export it again with model.detect.max_detections={detection_cap}."
        )


@contextmanager
def importing() -> Iterator[None]:
    """Pause the cycle collector, which spends a quarter of torch's import time finding nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # ages what was imported, which the next collection would otherwise walk
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
