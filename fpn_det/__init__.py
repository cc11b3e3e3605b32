"""Object detection and instance segmentation with a Feature Pyramid Network: Faster R-CNN, Mask R-CNN, RetinaNet.

Use `train`, `evaluate`, `predict`, `select`, `check`, `export` and `convert` to run the commands from Python. Use
`load` to get detections in memory. Use `build_model`, `collate` and `save` to write your own training loop.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# These libraries send telemetry unless it is turned off, and they read these variables when imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["WANDB_ERROR_REPORTING"] = "false"

__version__ = "0.1.0"

__all__ = [
    "FPN",
    "UserError",
    "build_model",
    "check",
    "collate",
    "convert",
    "evaluate",
    "export",
    "load",
    "part",
    "predict",
    "save",
    "select",
    "train",
]

if TYPE_CHECKING:
    from fpn_det.api import build_model, check, convert, evaluate, export, predict, select, train
    from fpn_det.errors import UserError
    from fpn_det.inference.loading import load
    from fpn_det.models.fpn import FPN
    from fpn_det.models.parts import part
    from fpn_det.training.custom_loop import collate, save
else:
    # Imported on first use, so that `--help` need not wait for torch.
    _HOMES = {"FPN": "models.fpn", "part": "models.parts", "load": "inference.loading", "UserError": "errors"}
    _HOMES |= dict.fromkeys(
        ["build_model", "check", "convert", "evaluate", "export", "predict", "select", "train"], "api"
    )
    _HOMES |= dict.fromkeys(["collate", "save"], "training.custom_loop")

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fpn_det' has no attribute {name!r}")
        return getattr(import_module(f"fpn_det.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]
