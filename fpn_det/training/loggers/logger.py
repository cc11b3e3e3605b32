"""The interface of a logger.

To add one, subclass `Logger` and list it in `open_loggers` in registry.py. For a service that keeps runs, subclass
`Tracker` instead, list it in `TRACKERS` there, and add its name to `train.trackers` in schema/training.py.
"""

from collections.abc import Callable, Sequence
from typing import Any

MetricsRow = dict[str, Any]  # a line of metrics.jsonl: `step`, and the means of some steps or one evaluation's metrics
Callback = Callable[[MetricsRow], object]

NOT_LOSSES = ("epoch", "lr", "gradient_norm", "images_per_second")


class Logger:
    """A destination for a run's metrics. In multi-GPU training, only the first process has loggers."""

    def start(self, rows: Sequence[MetricsRow]) -> None:
        """Called before the first step, with the rows of the checkpoint that the run continues from."""

    def log(self, row: MetricsRow) -> None:
        """Called with each new row of metrics.jsonl."""
        raise NotImplementedError

    def close(self, finished: bool) -> None:
        """Called when the run ends for any reason. `finished` is False if it stopped early."""


def is_evaluation(row: MetricsRow) -> bool:
    return "val_loss" in row


def scalars(row: MetricsRow) -> dict[str, float]:
    """The numbers to plot, under tags such as `loss/rpn_box`, `val/AP` and `train/lr`."""
    numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
    return {f"{_group(name, row)}/{name}": value for name, value in numbers.items() if name not in ("step", "seconds")}


def _group(name: str, row: MetricsRow) -> str:
    if is_evaluation(row):
        return "val"
    return "train" if name in NOT_LOSSES else "loss"
