"""Faster R-CNN with a Feature Pyramid Network."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# These libraries call home unless told otherwise, and they read the switch when imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

__all__ = ["FPN", "UserError", "convert", "evaluate", "load", "part", "predict", "train"]

if TYPE_CHECKING:
    from fpn_det.api import convert, evaluate, predict, train
    from fpn_det.errors import UserError
    from fpn_det.inference.loading import load
    from fpn_det.models.fpn import FPN
    from fpn_det.models.parts import part
else:
    # Imported on first use, so that `--help` need not wait for torch.
    _HOMES = {"FPN": "models.fpn", "part": "models.parts", "load": "inference.loading", "UserError": "errors"}
    _HOMES |= dict.fromkeys(["convert", "evaluate", "predict", "train"], "api")

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fpn_det' has no attribute {name!r}")
        return getattr(import_module(f"fpn_det.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]
