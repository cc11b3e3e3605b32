"""Monitor training: check for NaN and infinite values, write the rows of the log, and show the progress bar."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from itertools import count
from statistics import fmean

import torch
from torch import Tensor

from fpn_det.data.load.loader import TrainingData
from fpn_det.distributed import gather, on_first, rank
from fpn_det.errors import UserError
from fpn_det.progress import console, progress_bar
from fpn_det.training.loggers.log_file import file_log
from fpn_det.training.loggers.logger import Logger, MetricsRow
from fpn_det.training.run.state import RunState
from fpn_det.training.step import GRADIENT_NORM

log = logging.getLogger(__name__)


class Monitor:
    """A context manager, within which the loggers are open and the bar is shown."""

    def __init__(self, state: RunState, data: TrainingData, loggers: Sequence[Logger]) -> None:
        self.state = state
        self.data = data
        self.loggers = loggers if rank() == 0 else []
        self.published = len(state.rows)
        self.unread: list[tuple[dict[str, Tensor], dict[str, float]]] = []
        self.bar = progress_bar()

    def __enter__(self) -> "Monitor":
        def start_loggers() -> None:
            for logger in self.loggers:
                logger.start(self.state.rows)
                opened.callback(self._close, logger)

        with ExitStack() as opened:
            on_first(start_loggers)
            opened.enter_context(self.bar)
            self.opened = opened.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.opened.close()

    def _close(self, logger: Logger) -> None:
        logger.close(self.state.finished)

    def add_step(self, report: dict[str, Tensor], lr: float, seconds: float) -> None:
        self.unread.append((report, {"lr": lr, "step_seconds": seconds}))
        if not report[GRADIENT_NORM].is_cuda:  # reading from a GPU would make the host wait, so that is put off
            self.check()

    def check(self) -> None:
        """Read the latest steps' losses, and stop at the first that is not finite. It precedes every save."""
        unread = self.unread
        self.unread = []
        if not unread:
            return
        values = torch.stack([torch.stack([v.double() for v in report.values()]) for report, _ in unread])
        means = torch.stack(gather(values.cpu())).mean(0).tolist()
        first = self.state.step - len(unread) + 1
        for step, (report, facts), numbers in zip(count(first), unread, means):
            terms = dict(zip(report, numbers, strict=True))
            if broken := [f"{name} is {value}" for name, value in terms.items() if not math.isfinite(value)]:
                raise self.divergence(step, ", ".join(broken))
            self.state.window.append(terms | facts)

    def divergence(self, step: int, what: str) -> UserError:
        draws = next(self.data.sampler.steps(step - 1))
        images = ", ".join(str(self.data.batcher.split[draw.image].path) for draw in draws)
        return UserError(
            f"Training diverged at step {step}: {what}. Nothing from that step on was saved. "
            f"The images of that step were: {images}. Check their labels. "
            "If they are right, start again in another `output`, with a lower learning rate (train.optim.lr) or with "
            "gradient clipping (train.optim.clip_norm=10)."
        )

    def show(self, progress: float) -> None:
        if not self.bar.tasks:  # start at the run's current progress, or a resumed run would seem very fast
            self.task = self.bar.add_task("Training", total=1, completed=progress)  # type: ignore[arg-type]
        self.bar.update(self.task, completed=progress)

    def close_window(self, progress: float) -> None:
        """Log the mean of the steps since the last row."""
        self.check()
        state = self.state
        window = state.window
        state.window = []
        if not window:
            return
        means = {name: fmean(step[name] for step in window) for name in window[0]}
        speed = self.data.sampler.batch_size / means.pop("step_seconds")
        epoch = state.step / self.data.sampler.steps_per_epoch
        means["lr"] = window[-1]["lr"]
        loss = sum(value for name, value in means.items() if name not in ("lr", GRADIENT_NORM))
        self.add_row({"epoch": round(epoch, 3), "loss": loss, **means, "images_per_second": round(speed, 2)})

        note = f"step {state.step}  epoch {epoch:.1f}  loss {loss:.3f}  {speed:.1f} images/s"
        self.bar.update(self.task, note=note)  # any more would push the time left out of 80 columns
        note += f"  lr {means['lr']:.2g}"
        if spent := state.seconds - state.startup_seconds:
            note += f"  {timedelta(seconds=round(spent / progress - spent))} left"
        (file_log if console.is_terminal else log).info(f"{progress:4.0%}  {note}")

    def add_row(self, metrics: MetricsRow) -> None:
        self.state.rows.append({"step": self.state.step, **metrics, "seconds": round(self.state.seconds, 2)})

    def publish(self) -> None:
        """Hand the new rows to the loggers. A callback may stop the run here, so the state must be fit to save."""

        def log_row() -> None:
            for logger in self.loggers:
                logger.log(self.state.rows[self.published])

        while self.published < len(self.state.rows):
            on_first(log_row)
            self.published += 1
