"""How far a run has come, and the learning rate there."""

import math
from dataclasses import dataclass

from fpn_det.schema.training import OptimSettings, ScheduleSettings, TrainSettings

DEFAULT_EPOCHS = 12
WARMUP_START = 0.001
DROP = 0.1


@dataclass(frozen=True)
class Length:
    """A run ends at whichever limit it meets first. A limit that is not set is infinite."""

    steps: float
    seconds: float

    @classmethod
    def of(cls, train: TrainSettings, steps_per_epoch: int) -> "Length":
        epochs = train.epochs if train.epochs or train.max_steps or train.max_minutes else DEFAULT_EPOCHS
        by_epochs = max(round(epochs * steps_per_epoch), 1) if epochs else math.inf
        return cls(min(by_epochs, train.max_steps or math.inf), 60 * (train.max_minutes or math.inf))

    def progress(self, step: int, seconds: float, overhead: float) -> float:
        """From 0 to 1. `overhead` is the time for starting and for the last evaluation; `seconds` follow the start."""
        available = max(self.seconds - overhead, self.seconds / 2)
        return min(max(step / self.steps, seconds / available), 1.0)


def peak_rate(optim: OptimSettings, batch_size: int) -> float:
    """SGD's rate follows the batch size (Goyal et al., 2017), and Adam's its square root (Malladi et al., 2022)."""
    ratio = batch_size / optim.lr_batch_size
    return optim.lr * (ratio if optim.name == "sgd" else math.sqrt(ratio))


def rate_factor(schedule: ScheduleSettings, step: int, progress: float) -> float:
    """The fraction of the peak rate for the step that follows `step` steps."""
    if schedule.decay == "cosine":
        factor = (1 + math.cos(math.pi * progress)) / 2
    else:
        factor = DROP ** sum(progress >= drop for drop in schedule.drops)
    if step < schedule.warmup_steps and progress < schedule.warmup_fraction:
        warmth = max(step / schedule.warmup_steps, progress / schedule.warmup_fraction)
        factor *= WARMUP_START + (1 - WARMUP_START) * warmth
    return factor
