"""`fpn_det.load`. It is apart from the commands, so that a program that only detects need not wait for Hydra."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fpn_det.inference.detector import Detector


def load(path: str | Path, device: str | None = None, fast: bool = True, runtime: str | None = None) -> "Detector":
    """Open a checkpoint or an exported .onnx as a detector, to be called on paths, RGB uint8 arrays or PIL images.

    `runtime` is `openvino` or `onnxruntime`, for an exported file.
    """
    with importing():
        from fpn_det.inference.opening import open_detector, read_model

        return open_detector(read_model(path), device, fast, runtime)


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
