"""The `train` command: open the data, claim the folder, start or continue the run, and report."""

import logging
import platform
import shlex
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import cv2
import torch

from fpn_det.data.dataset import Dataset, open_dataset
from fpn_det.data.loader import TrainingData
from fpn_det.data.sizes import tiny_objects
from fpn_det.distributed import gather, on_first, pick_device, process_group, rank, world_size
from fpn_det.errors import UserError
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.memory import keep_freed_memory
from fpn_det.models.build import build_model
from fpn_det.progress import show
from fpn_det.reports.scores import format_headline, format_scores
from fpn_det.schema import Settings
from fpn_det.training.folder import RunFolder
from fpn_det.training.loop import Loop
from fpn_det.training.messages import MessageFile, copy_messages, file_log
from fpn_det.training.monitor import Monitor
from fpn_det.training.resume import continued_state, find_checkpoint, move_in
from fpn_det.training.schedule import Length
from fpn_det.training.start import follow_init, initial_weights, settle
from fpn_det.training.state import RunState
from fpn_det.training.step import TrainStep
from fpn_det.training.validation import Validation
from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    output: Path
    last: Path
    best: Path
    metrics: dict[str, Any]  # of `best`, as in metrics.json
    last_metrics: dict[str, Any]  # of `last`


def run_training(settings: Settings, chosen: Collection[str] = ()) -> Run:
    """Train into `settings.output`, continuing the run that is there. `init` leaves the `chosen` keys alone."""
    started = time.monotonic()
    assert settings.output, "the configuration names the folder"
    folder, device = RunFolder(Path(settings.output)), pick_device(settings.device)
    with process_group(device), copy_messages() as messages, ExitStack() as lock:
        dataset = _open_data(settings)
        on_first(lambda: lock.enter_context(folder.locked()))
        state, loop = _prepare(settings, chosen, dataset, folder, device, messages, started)
        if loop:
            try:
                loop.run()
            except torch.OutOfMemoryError as error:
                images = loop.train.micro_batch
                cure = "Set it lower and run the command again: the batch size stays the same."
                if images == 1:
                    cure = "Free the device, or start in another `output` with a smaller model or input.short_sides."
                raise UserError(f"{device} ran out of memory with train.micro_batch={images}. {cure}") from error
        _report(state, folder)
    return Run(folder.path, folder.last, folder.best, state.best_metrics, state.metrics)


def _open_data(settings: Settings, held_out: tuple[str, ...] | None = None) -> Dataset:
    splits = list(dict.fromkeys(["train", settings.data.split]))
    dataset = open_dataset(
        settings.data, settings.seed, splits, held_out=held_out, masks=settings.model.has_masks, training=True
    )
    dataset.raise_if_unusable()
    if len(set(gather(dataset.fingerprint()))) > 1:
        raise UserError(f"The machines hold different data in {settings.data.root}. Give each the same copy.")
    return dataset


def _keep_split(dataset: Dataset, settings: Settings, start: Checkpoint | None) -> Dataset:
    """Weights from a run on this data have seen all but the images that it held out, so those stay the split."""
    earlier = start.held_out if start and dataset.held_out else ()
    if not earlier or set(earlier) == set(dataset.held_out):
        return dataset
    divided_alike = _open_data(settings, earlier)
    return divided_alike if 2 * len(set(earlier) & set(divided_alike.held_out)) > len(set(earlier)) else dataset


def _prepare(
    asked: Settings,
    chosen: Collection[str],
    dataset: Dataset,
    folder: RunFolder,
    device: torch.device,
    messages: MessageFile,
    started: float,
) -> tuple[RunState, Loop | None]:
    """Everything that can refuse the command does so before the folder is written to."""
    saved = on_first(lambda: find_checkpoint(folder, asked.resume))
    with_masks = asked.model.has_masks
    asked, first = on_first(lambda: follow_init(asked, chosen, saved))
    if asked.model.has_masks != with_masks:
        dataset = _open_data(asked)
    dataset = _keep_split(dataset, asked, saved or first)
    train, val = dataset.splits["train"], dataset.splits[asked.data.split]
    log.info(dataset.summary())
    if warning := tiny_objects(train, asked.input, asked.model.neck.first_level):
        log.warning(warning)
    settings = on_first(lambda: settle(asked, train, val, device, saved.settings if saved else None))
    origin, data = _origin(dataset, device), TrainingData(train, settings, device)
    length = Length.of(settings.train, data.sampler.steps_per_epoch)
    fingerprint = origin["data_fingerprint"]
    state = on_first(lambda: continued_state(saved, settings, fingerprint, length) if saved else RunState())
    if saved and saved.path == folder.last and state.finished:
        log.info(f"The run in {folder.path} has finished. To go on, make it longer; to start anew, change `output`.")
        return on_first(lambda: move_in(saved, state, folder)), None  # which writes only if best.pt is lost

    step = _build_step(settings, dataset, device, saved, first)
    if rank() == 0:
        messages.path = folder.log
    on_first(lambda: folder.describe(settings, origin, [record.path for record in val] if dataset.held_out else []))
    if saved:
        state = on_first(lambda: move_in(saved, state, folder))
        log.info(f"Continuing from step {state.step} of {saved.path}.")
    log.info(
        f"Training on {device.type}{f' in {world_size()} processes' if world_size() > 1 else ''}, into {folder.path}: "
        f"{settings.train.batch_size} images a step, {data.sampler.steps_per_epoch} steps an epoch, "
        f"{settings.train.optim.name} at a peak learning rate of {step.peak_rate:.3g}."
    )
    monitor = Monitor(state, data, folder)
    template = Checkpoint(
        folder.last,
        {},
        settings.model,
        settings.input,
        dataset.classes,
        held_out=dataset.held_out,
        run_settings=asdict(settings),
        training={"origin": origin},
    )
    validation = Validation(val, settings, device)
    clock_zero = started - state.seconds
    return state, Loop(settings.train, length, state, data, step, validation, monitor, folder, template, clock_zero)


def _build_step(
    settings: Settings, dataset: Dataset, device: torch.device, saved: Checkpoint | None, first: Checkpoint | None
) -> TrainStep:
    torch.manual_seed(settings.seed % 2**63)
    if saved:
        model = saved.build()
    else:
        model = build_model(settings.model, len(dataset.classes))
        model.load_state_dict(on_first(lambda: initial_weights(model, settings, dataset.classes, first)))
    model.to(device)
    if settings.fast:
        keep_freed_memory()
        model = accelerate(model)
    step = TrainStep(model, settings.train, device)
    if saved and saved.training:
        step.load_state_dict(saved.model, saved.training, saved.step)
    return step


def _origin(dataset: Dataset, device: torch.device) -> dict[str, Any]:
    """What, besides the settings, decided the result."""
    versions = {"python": platform.python_version(), "opencv": cv2.__version__}
    for library in ("fpn_det", "torch", "torchvision", "timm", "albumentations", "numpy"):
        with suppress(PackageNotFoundError):  # a checkout need not be installed
            versions[library] = version(library)
    return {
        "data_fingerprint": dataset.fingerprint(),
        "versions": versions,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
        "processes": world_size(),
        "threads": torch.get_num_threads(),
    }


def _report(state: RunState, folder: RunFolder) -> None:
    lines = [
        f"\n{folder.best.name} on {format_scores(state.best_metrics)}\n",
        f"Best: {folder.best}  step {state.best_step}  {format_headline(state.best_metrics)}",
        f"Last: {folder.last}  step {state.step}  {format_headline(state.metrics)}",
        *(f"Detections: {path}" for path in [folder.picture(state.best_step)] if path.exists()),
        f"Curves: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}",
    ]
    show("\n".join(lines))
    file_log.info("\n".join(lines))
