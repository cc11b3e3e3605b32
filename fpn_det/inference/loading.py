"""Opening a checkpoint or an exported file as a detector.

This file is quick to import, and needs no Hydra. The rest is imported when a model is read: torch only for a checkpoint.
"""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fpn_det.errors import UserError
from fpn_det.files import user_path

if TYPE_CHECKING:
    from fpn_det.inference.detector import Detector
    from fpn_det.inference.runtimes.exported import Exported
    from fpn_det.schema import Settings
    from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

ABOVE_THE_GRAPH = ("input.tile=", "input.tile_overlap=", "input.test_flip=", "input.bands=", "input.pixel_range=")


def load(path: str | Path, device: str | None = None, fast: bool = True, runtime: str | None = None) -> "Detector":
    """Open a checkpoint or an exported .onnx as a detector, to be called on paths, RGB uint8 arrays or PIL images.

    `runtime` is `openvino` or `onnxruntime`, for an exported file.
    """
    with importing():
        return open_detector(read_model(path), device, fast, runtime)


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
    saved: "Checkpoint | Exported", device: str | None = None, fast: bool = True, runtime: str | None = None
) -> "Detector":
    from fpn_det.inference.detector import Detector
    from fpn_det.inference.runtimes.exported import Exported, ExportedNetwork
    from fpn_det.inference.runtimes.network import Network

    network: Network
    if isinstance(saved, Exported):
        network = ExportedNetwork(saved, device, fast, runtime)
    else:
        from fpn_det.inference.runtimes.torch_network import TorchNetwork

        network = TorchNetwork.from_checkpoint(saved, device, fast)
    return Detector(network, saved.input_settings, saved.model_settings, saved.classes, saved.thresholds)


def open_with_settings(saved: "Checkpoint | Exported", settings: "Settings", detection_cap: int = 0) -> "Detector":
    """The model as a command's settings change it, with room for `detection_cap` detections in one pass."""
    from fpn_det.inference.runtimes.exported import Exported

    if isinstance(saved, Exported):
        _refuse_changes(saved, settings, detection_cap)
        saved = replace(saved, input_settings=settings.input)
    else:
        saved = apply_settings(saved, settings, detection_cap)
    return open_detector(saved, settings.device, settings.fast, settings.export.runtime)


def apply_settings(saved: "Checkpoint", settings: "Settings", detection_cap: int = 0) -> "Checkpoint":
    from fpn_det.models.build import with_detection_cap

    if (asked := settings.model.detect.max_detections) > saved.model_settings.detect.max_detections:
        detection_cap = max(detection_cap, asked)  # more detections take more proposals too
    return replace(
        saved, model_settings=with_detection_cap(settings.model, detection_cap), input_settings=settings.input
    )


def _refuse_changes(saved: "Exported", settings: "Settings", detection_cap: int) -> None:
    from fpn_det.records import COCO_DETECTION_CAP
    from fpn_det.schema.changes import overrides_between

    changes = overrides_between("input", saved.input_settings, settings.input)
    changes += overrides_between("model", saved.model_settings, settings.model)
    if fixed := " ".join(change for change in changes if not change.startswith(ABOVE_THE_GRAPH)):
        raise UserError(
            f"{saved.path} has its sizes and its model built in, so {fixed} cannot apply. "
            "Use the checkpoint, or export it again with that setting."
        )
    if detection_cap > max(most := saved.model_settings.detect.max_detections, COCO_DETECTION_CAP):
        log.warning(
            f"{saved.path} gives at most {most} detections in one pass, and this data calls for {detection_cap}. "
            f"To make room, export it again with model.detect.max_detections={detection_cap}."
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
