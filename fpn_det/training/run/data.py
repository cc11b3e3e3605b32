"""Opening a run's data, with the split and the classes that its checkpoint calls for."""

import logging
from dataclasses import replace
from pathlib import Path

from fpn_det.data.dataset import Dataset, open_dataset
from fpn_det.data.read.join import some_names
from fpn_det.data.split.history import History
from fpn_det.data.torch_datasets.sets import ItemSets
from fpn_det.distributed import gather
from fpn_det.errors import UserError
from fpn_det.schema import Settings
from fpn_det.training.run.folder import RunFolder
from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def open_data(
    settings: Settings, sets: ItemSets | None, held_out: tuple[str, ...] | None = None, history: History | None = None
) -> Dataset:
    splits = list(dict.fromkeys(["train", settings.data.split]))
    masks = settings.model.has_masks
    dataset = open_dataset(
        settings.data, splits, held_out=held_out, history=history, masks=masks, training=True, sets=sets
    )
    if settings.resume or (settings.output and RunFolder(Path(settings.output)).last.exists()):
        dataset = _allow_truncated(dataset)
    dataset.raise_if_unusable()
    if len(set(gather(dataset.fingerprint()))) > 1:
        raise UserError(
            f"The machines hold different data in {settings.data.root or dataset.name}. Give each the same copy."
        )
    return dataset


def _allow_truncated(dataset: Dataset) -> Dataset:
    """Release 0.1.0 let such files pass, and its runs need them to continue. The fingerprint refuses a new one."""
    action = "It is used unchanged, because the run started with it. Replace it before the next run."
    problems = [
        replace(problem, severity="warning", action=action)
        if (problem.kind, problem.severity) == ("truncated_image", "error")
        else problem
        for problem in dataset.problems
    ]
    return replace(dataset, problems=problems)


def follow_history(
    dataset: Dataset, sets: ItemSets | None, settings: Settings, saved: Checkpoint | None, init: Checkpoint | None
) -> Dataset:
    """A run that continues keeps its split and classes as they are. One that starts from `init` adds to them."""
    if saved and (saved.held_out, saved.classes) != (dataset.held_out, dataset.classes):
        return open_data(settings, sets, saved.held_out, saved.history)
    if init and init.history.numbers(dataset.classes.names):
        return open_data(settings, sets, None, init.history)
    return dataset


def warn_of_lost_classes(init: Checkpoint, dataset: Dataset) -> None:
    """Who goes on with some of a run's classes may expect the model to keep the others."""
    lost = set(init.classes.names) - set(dataset.classes.names)
    if init.history.is_run and 0 < len(lost) < len(init.classes):
        log.warning(
            f"The new model will not detect {some_names(lost)}, which {init.path} detects but this data does not "
            "label. "
            "To keep a class, add a root that labels it: data.root=[OLD,NEW]."
        )
