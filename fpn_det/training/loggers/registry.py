"""Create the loggers of a run."""

from collections.abc import Sequence
from importlib.util import find_spec

from fpn_det.errors import UserError
from fpn_det.schema import Settings
from fpn_det.training.loggers.callbacks import CallbackLogger
from fpn_det.training.loggers.json_lines import JsonLinesLogger
from fpn_det.training.loggers.logger import Callback, Logger
from fpn_det.training.loggers.mlflow import MLflowTracker
from fpn_det.training.loggers.tensorboard import TensorBoardLogger
from fpn_det.training.loggers.wandb import WandbTracker
from fpn_det.training.run.folder import RunFolder

TRACKERS = {tracker.name: tracker for tracker in (MLflowTracker, WandbTracker)}


def require_loggers(settings: Settings, callbacks: Sequence[Callback]) -> None:
    """Check the trackers and callbacks before the run starts."""
    for name in settings.train.trackers:
        spec = find_spec(name)
        if not (spec and spec.origin):  # a folder of that name, such as W&B leaves behind, has no origin
            raise UserError(
                f"train.trackers names {name}, which is not installed. "
                f"Run this in the project's folder: pip install '.[{name}]'"
            )
    if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
        raise UserError("`callbacks` must be a list of functions, such as [print].")


def open_loggers(settings: Settings, folder: RunFolder, run_id: str, callbacks: Sequence[Callback]) -> list[Logger]:
    return [
        JsonLinesLogger(folder.metrics),
        TensorBoardLogger(folder),
        *(TRACKERS[name](run_id, settings) for name in dict.fromkeys(settings.train.trackers)),
        *map(CallbackLogger, callbacks),  # last, so that the others have the row on which one of these stops the run
    ]
