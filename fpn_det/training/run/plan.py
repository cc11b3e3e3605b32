"""What a command will train, on what, and from which step. All of it is decided before the run's folder is written."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from fpn_det.data.auto_scale import with_input_size
from fpn_det.data.dataset import Dataset
from fpn_det.data.load.loader import TrainingData
from fpn_det.data.sizes import tiny_objects
from fpn_det.data.split.history import Seen
from fpn_det.data.tiles import in_tiles
from fpn_det.data.torch_datasets.sets import ItemSets
from fpn_det.data.verify.depth import describe_range, with_range
from fpn_det.distributed import on_first
from fpn_det.schema import Settings
from fpn_det.training.optim.schedule import Length
from fpn_det.training.run.data import follow_history, warn_of_lost_classes
from fpn_det.training.run.folder import RunFolder
from fpn_det.training.run.initialise import fit_to_data_and_device, follow_init
from fpn_det.training.run.resume import continued_state, find_checkpoint, keep_recipe
from fpn_det.training.run.state import RunState
from fpn_det.training.validation import Validation
from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    settings: Settings
    dataset: Dataset
    data: TrainingData
    validation: Validation
    length: Length
    state: RunState
    saved: Checkpoint | None  # of the run that is continued
    init: Checkpoint | None  # the weights that a new run starts from

    @property
    def seen(self) -> Seen:
        start = self.saved or self.init
        return self.dataset.seen.after(start.seen if start else None)


def make_plan(
    asked: Settings,
    chosen: Collection[str],
    dataset: Dataset,
    sets: ItemSets | None,
    folder: RunFolder,
    device: torch.device,
) -> Plan:
    saved = on_first(lambda: find_checkpoint(folder, asked.resume))
    asked = keep_recipe(asked, saved) if saved else asked
    asked, init = on_first(lambda: follow_init(asked, chosen, saved))
    dataset = follow_history(dataset, sets, asked, saved, init)
    earlier = (checkpoint.input_settings if checkpoint else None for checkpoint in (saved, init))
    asked = replace(asked, input=on_first(lambda: with_range(asked.input, dataset.splits["train"], *earlier)))
    if sets:
        sets.require_reading(asked.input)
    dataset = dataset.read_as(asked.input)
    dataset.raise_if_unusable()
    log.info(dataset.summary())
    if init:
        warn_of_lost_classes(init, dataset)
    if asked.input.pixel_range:
        log.info(describe_range(asked.input))
    asked = with_input_size(asked, dataset.splits["train"])
    if warning := tiny_objects(dataset.splits["train"], asked.input, asked.model.neck.first_level):
        log.warning(warning)

    train, val = (in_tiles(dataset.splits[name], asked.input) for name in ("train", asked.data.split))
    settings = on_first(lambda: fit_to_data_and_device(asked, train, val, device, saved.settings if saved else None))
    data = TrainingData(train, settings, device)
    settings = with_length(settings, data.sampler.steps_per_epoch, saved)
    length = Length.of(settings.train, data.sampler.steps_per_epoch)
    state = on_first(lambda: continued_state(saved, settings, dataset.fingerprint(), length) if saved else RunState())
    validation = Validation(val, settings, device, data.sampler.steps_per_epoch)
    return Plan(settings, dataset, data, validation, length, state, saved, init)


def with_length(settings: Settings, steps_per_epoch: int, saved: Checkpoint | None) -> Settings:
    """Apply `train.min_steps`, so that the run stores plain epochs."""
    wanted = settings.train.min_steps
    if not wanted:
        return settings
    train = replace(settings.train, min_steps=None)
    steps = Length.of(train, steps_per_epoch).steps
    if steps < min(wanted, train.max_steps or math.inf):
        train.epochs = float(math.ceil(wanted / steps_per_epoch))
        if not saved:
            log.info(
                f"The run would have only {steps:,} steps, so training uses train.epochs={train.epochs:.0f}. "
                "To choose for yourself, set that key."
            )
    return replace(settings, train=train)
