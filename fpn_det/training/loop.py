"""The training loop. Every process runs it, and takes the same decisions from the same state and the same clock."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fpn_det.data.load.loader import TrainingData
from fpn_det.distributed import largest, on_first
from fpn_det.evaluation.metrics.scoring import flatten_metrics
from fpn_det.evaluation.summary import format_headline
from fpn_det.schema.training import TrainSettings
from fpn_det.signals import Interruption
from fpn_det.structures import Batch
from fpn_det.training.eta import Forecast
from fpn_det.training.loggers.callbacks import CallbackError
from fpn_det.training.monitor import Monitor
from fpn_det.training.optim.schedule import Length, rate_factor
from fpn_det.training.run.folder import RunFolder
from fpn_det.training.run.saver import Saver
from fpn_det.training.run.state import RunState
from fpn_det.training.step import TrainStep
from fpn_det.training.validation import Validation
from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass
class Loop:
    train: TrainSettings
    length: Length
    state: RunState
    data: TrainingData
    step: TrainStep
    validation: Validation
    monitor: Monitor
    folder: RunFolder
    template: Checkpoint  # what all of the run's checkpoints share
    clock_zero: float  # by time.monotonic(), as if the run had never stopped

    def __post_init__(self) -> None:
        self.saver = Saver(copies=self.step.device.type != "cpu")
        self.tensors: tuple[dict[str, Tensor], dict[str, Any]] | None = None  # of this step, on the CPU
        self.saved_step = self.state.step
        self.saved_at = self.state.seconds
        self.latest_progress = 0.0

    def run(self) -> None:
        state = self.state
        first_step = state.step
        forecast = Forecast(self.step.device.type == "cpu", sum(weight.numel() for weight in self.step.weights))
        interruption = Interruption(lambda: log.warning(f"Stopped at step {state.step}. Run it again to continue."))
        stream = self.data.stream(state.step, self.progress_at)
        with self.monitor, interruption, self.saver, closing(stream) as data:
            while True:
                state.seconds, signal = largest(self.clock(), interruption.number)
                progress = self.progress()
                out_of_patience = state.evaluations_since_best >= (self.train.patience or math.inf)
                is_over = progress == 1 or out_of_patience or state.finished
                evaluating = state.step > state.evaluated_step and (is_over or self.validation.is_due(state, progress))

                self.monitor.show(progress)
                if state.step > first_step:
                    forecast.note(state.seconds, progress)
                if evaluating or state.step == 1 or state.step % self.train.log_every_steps == 0:
                    self.monitor.close_window(progress)
                    self.publish()
                if state.step > self.saved_step and (evaluating or signal or self.save_is_due()):
                    self.save()
                if signal:
                    on_first(self.saver.wait)
                    interruption.leave(int(signal))

                if evaluating:
                    with interruption.at_once():
                        self.evaluate()
                    self.publish()
                if is_over:
                    break
                if not evaluating:  # an evaluation may have used up the time or the patience
                    self.take_step(data, progress)

            if out_of_patience and progress < 1:
                log.info(
                    "Stopping early: the validation metric has not improved in the last "
                    f"{state.evaluations_since_best} evaluations."
                )
            state.finished = True
            self.save(wait=True)

    def progress(self) -> float:
        """The fraction of the run that is done."""
        state = self.state
        if state.step <= 1:  # the first step loads kernels, and says nothing of the pace
            state.startup_seconds = state.seconds
        overhead = state.startup_seconds + self.validation.expected_seconds(state)
        return self.length.progress(state.step, state.seconds - state.startup_seconds, overhead)

    def progress_at(self, step: int) -> float:
        """The progress at a coming step: exact where the length is in steps, and else as the clock last gave it."""
        return max(step / self.length.steps, self.latest_progress)

    def take_step(self, data: Iterator[list[Batch]], progress: float) -> None:
        started = self.clock()
        self.tensors = None
        self.latest_progress = progress
        batches = next(data)
        torch.manual_seed(int(batches[0].seeds[0]))  # for dropout, should a backbone have any
        factor = rate_factor(self.train.schedule, self.state.step, progress)
        report = self.step(batches, factor)
        self.state.step += 1
        self.monitor.add_step(report, self.step.peak_rate * factor, self.clock() - started)

    def publish(self) -> None:
        try:
            self.monitor.publish()
            return
        except CallbackError as error:
            cause = error.__cause__ or error  # only the first process has the callback's own exception
        self.save(wait=True)
        log.warning(f"A callback stopped the run at step {self.state.step}. Run it again to continue.")
        raise cause

    def evaluate(self) -> None:
        state = self.state
        metrics, loss = self.validation(self.checkpoint(), self.folder.picture(state.step))
        self.monitor.add_row({"val_loss": loss, **flatten_metrics(metrics), "protocol": metrics["protocol"]})
        log.info(f"step {state.step}  val loss {loss:.3f}  {format_headline(metrics)}")
        if state.record_evaluation(metrics):
            on_first(lambda: self.saver.save(replace(self.checkpoint(), path=self.folder.best)))
        [state.evaluated_at] = largest(self.clock())
        state.evaluation_seconds = state.evaluated_at - state.seconds

    def save_is_due(self) -> bool:
        by_steps = self.train.save_every_steps and self.state.step % self.train.save_every_steps == 0
        return by_steps or self.state.seconds - self.saved_at >= 60 * self.train.save_every_minutes

    def save(self, wait: bool = False) -> None:
        self.monitor.check()
        if not torch.nn.utils.get_total_norm(self.step.weights).isfinite():
            raise self.monitor.divergence(self.state.step, "the weights are not finite")
        self.state.save_seconds = on_first(lambda: self.saver.save(self.checkpoint(), self.folder.previous, wait))
        self.saved_step = self.state.step
        self.saved_at = self.state.seconds

    def checkpoint(self) -> Checkpoint:
        self.tensors = self.tensors or (self.step.inference_weights(), self.step.state_dict())
        weights, rest = self.tensors
        training = {**(self.template.training or {}), **rest, "state": deepcopy(vars(self.state))}
        return replace(self.template, model=weights, step=self.state.step, training=training)

    def clock(self) -> float:
        return time.monotonic() - self.clock_zero
