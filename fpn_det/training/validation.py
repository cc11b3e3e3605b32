"""Evaluating a run as it goes: when, and how."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import nn

from fpn_det.data.load.augment import Augmenter
from fpn_det.data.load.batches import Batcher
from fpn_det.data.tiles import Tiles
from fpn_det.distributed import gather, on_first, rank, world_size
from fpn_det.drawing import to_jpeg
from fpn_det.evaluation.evaluator import draw_samples, evaluate_split
from fpn_det.evaluation.metrics.scoring import Metrics
from fpn_det.fast.gpu.graphs import make_room, with_fallback
from fpn_det.fast.precision import pick_precision
from fpn_det.files import atomic_write
from fpn_det.inference.instances import SplitInstances
from fpn_det.inference.loading import open_detector
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.structures import to_device
from fpn_det.training.run.state import RunState
from fpn_det.weights.checkpoint import Checkpoint

EVALUATIONS = 10  # in a run, at most
WORK_PER_EVALUATION = 12  # training between two evaluations takes this many times as long as one of them
# An evaluation brings two saves. These keep them under 2% of the time: by the clock, and for a small model on a CPU.
WORK_PER_SAVE, FEWEST_IMAGES = 150, 1000
# Of evaluating, in training images: for each image, and for saving and drawing. The host's part is the same on a GPU.
COSTS = {"cpu": (0.6, 20), "cuda": (1.5, 400)}
LOSS_IMAGES = 16, 500  # the validation loss is over a tenth of the split, within these bounds


class Validation:
    def __init__(self, tiles: Split, settings: Settings, device: torch.device, steps_per_epoch: int) -> None:
        """`tiles` are what the model takes as images. The loss is over those, and the scores over whole images."""
        self.tiles = tiles
        self.settings = settings
        self.device = device
        epochs = settings.train.eval_every_epochs
        self.intervals = [
            steps for steps in (settings.train.eval_every_steps, epochs and epochs * steps_per_epoch) if steps
        ]
        self.split = tiles.whole if isinstance(tiles, Tiles) else tiles
        image_cost, fixed_cost = COSTS[device.type]
        self.cost_in_steps = (image_cost * len(self.tiles) + fixed_cost) / settings.train.batch_size

    def is_due(self, state: RunState, progress: float) -> bool:
        """Whether to evaluate now, before the run's end."""
        train = self.settings.train
        if self.intervals:
            return any(state.step % interval == 0 for interval in self.intervals)
        if progress == 0:
            return False
        since = state.step - state.evaluated_step
        total = state.step / progress
        gap = max(total / EVALUATIONS, WORK_PER_EVALUATION * self.cost_in_steps, FEWEST_IMAGES / train.batch_size)
        # The clock has no say in a run that can repeat bit for bit.
        pause = max(WORK_PER_EVALUATION * self.expected_seconds(state), WORK_PER_SAVE * state.save_seconds)
        too_soon = train.max_minutes and state.seconds - state.evaluated_at < pause
        return since + 0.5 >= gap and total - state.step >= gap / 2 and not too_soon

    def expected_seconds(self, state: RunState) -> float:
        pace = (state.seconds - state.startup_seconds) / max(state.step - 1, 1)
        return state.evaluation_seconds or self.cost_in_steps * pace

    def __call__(self, checkpoint: Checkpoint, picture: Path) -> tuple[Metrics, float]:
        """Scores and loss. The model is built from the checkpoint as `eval` builds it, so the metrics are the same."""
        make_room(self.device)
        settings = self.settings
        detector = open_detector(checkpoint, settings.device, settings.fast, precision=settings.inference_precision)
        evaluation = evaluate_split(detector, self.split, settings.eval)
        on_first(lambda: self._draw(evaluation.predictions, picture))
        count = min(int(np.clip(len(self.split) // 10, *LOSS_IMAGES)), len(self.split))
        images = [i * len(self.tiles) // count for i in range(count)]
        losses = gather(with_fallback(lambda: self._losses(detector.model, images[rank() :: world_size()])))
        return evaluation.metrics, fmean(loss for share in losses for loss in share)

    def _draw(self, predictions: SplitInstances, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(to_jpeg(draw_samples(self.split, predictions, self.settings.input)))

    @torch.no_grad()
    def _losses(self, model: nn.Module, images: Sequence[int]) -> list[float]:
        sizes = self.settings.input
        seed = self.settings.seed
        batcher = Batcher(self.tiles, Augmenter([]), [sizes.inference_side], sizes.max_side, seed, reading=sizes)
        precision = pick_precision(self.settings.train.precision, self.device)
        with torch.autocast(self.device.type, precision, self.device.type == "cuda" and precision != torch.float32):
            losses = [sum(model(to_device(batcher.alone(image), self.device)).values()) for image in images]
        return list(map(float, losses))
