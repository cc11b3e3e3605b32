"""The `train` command: open the data, claim the folder, start or continue the run, and report."""

import logging
import platform
import shlex
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import cv2
import torch

from fpn_det.commands.preparation import refuse_classes_without_data
from fpn_det.data.dataset import Dataset
from fpn_det.data.split.history import write_thumbnails
from fpn_det.data.torch_datasets.labels import ClassNames
from fpn_det.data.torch_datasets.sets import ItemSets
from fpn_det.distributed import on_first, pick_device, process_group, rank, world_size
from fpn_det.errors import UserError
from fpn_det.evaluation.summary import format_headline, format_scores
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.gpu.support import try_out
from fpn_det.fast.precision import pick_precision
from fpn_det.models.build import build_model
from fpn_det.progress import show
from fpn_det.schema import Settings
from fpn_det.training.loggers.log_file import MessageFile, copy_messages, file_log
from fpn_det.training.loggers.logger import Callback, is_evaluation
from fpn_det.training.loggers.registry import open_loggers, require_loggers
from fpn_det.training.loop import Loop
from fpn_det.training.monitor import Monitor
from fpn_det.training.run.data import open_data
from fpn_det.training.run.folder import RunFolder
from fpn_det.training.run.initialise import initial_weights
from fpn_det.training.run.plan import Plan, make_plan
from fpn_det.training.run.resume import recipe_mark, restore_folder
from fpn_det.training.run.state import RunState
from fpn_det.training.step import TrainStep
from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """The result of `fpn_det.train`.

    Attributes:
        output: The run's folder.
        last: The path of the latest checkpoint.
        best: The path of the checkpoint with the best validation metric.
        metrics: The validation metrics of `best`, with the keys of `metrics.json`.
        last_metrics: The validation metrics of `last`.
    """

    output: Path
    last: Path
    best: Path
    metrics: dict[str, Any]
    last_metrics: dict[str, Any]


def run_training(
    settings: Settings, chosen: Collection[str], data: Any, classes: ClassNames | None, callbacks: Sequence[Callback]
) -> Run:
    """Train into `settings.output`, continuing the run that is there. `init` leaves the `chosen` keys alone."""
    started = time.monotonic()
    assert settings.output, "the configuration names the folder"
    folder = RunFolder(Path(settings.output))
    device = pick_device(settings.device)
    require_loggers(settings, callbacks)
    if data is None:
        refuse_classes_without_data(classes)
    sets = None if data is None else ItemSets.for_training(data, classes, settings)
    with process_group(device), copy_messages() as messages, ExitStack() as lock:
        dataset = open_data(settings, sets)  # before the lock, so that unusable data leaves no folder
        on_first(lambda: lock.enter_context(folder.locked()))
        plan = make_plan(settings, chosen, dataset, sets, folder, device)
        state = _finished_state(plan, folder)
        twins = _describe_twins(plan)
        if not state:
            for line in twins:
                log.warning(line)
            loop = _set_up(plan, folder, device, messages, callbacks, started)
            del plan  # and with it the checkpoint that the run starts from
            state = _run(loop)
        _report(state, folder, twins)
    return Run(folder.path, folder.last, folder.best, state.best_metrics, state.metrics)


def _finished_state(plan: Plan, folder: RunFolder) -> RunState | None:
    saved = plan.saved
    if not (saved and saved.path == folder.last and plan.state.finished):
        return None
    log.info(
        f"The run in {folder.path} has finished. To train further, raise its epochs, steps or minutes. "
        "To start a new run, change `output`."
    )
    return on_first(lambda: restore_folder(saved, plan.state, folder))  # which writes only if best.pt is lost


def _set_up(
    plan: Plan,
    folder: RunFolder,
    device: torch.device,
    messages: MessageFile,
    callbacks: Sequence[Callback],
    started: float,
) -> Loop:
    settings = plan.settings
    step = _build_step(plan, device)  # the last thing that can refuse the command
    if rank() == 0:
        messages.path = folder.log
    origin = _origin(plan.dataset, device)
    state = on_first(lambda: _prepare_folder(plan, folder, origin))
    if plan.saved:
        log.info(f"Continuing from step {state.step} of {plan.saved.path}.")
    processes = f" in {world_size()} processes" if world_size() > 1 else ""
    log.info(
        f"Training on {device.type}{processes}, into {folder.path}: "
        f"{settings.train.batch_size} images per step, {plan.data.sampler.steps_per_epoch} steps per epoch, "
        f"{settings.train.optim.name} at a peak learning rate of {step.peak_rate:.3g}."
    )
    template = Checkpoint(
        folder.last,
        {},
        settings.model,
        settings.input,
        plan.dataset.classes,
        held_out=plan.dataset.held_out,
        run_settings=asdict(settings),
        training={"origin": origin, **recipe_mark(plan.saved)},
        seen=plan.seen,
    )
    monitor = Monitor(state, plan.data, open_loggers(settings, folder, state.id, callbacks))
    clock_zero = started - state.seconds
    return Loop(
        settings.train, plan.length, state, plan.data, step, plan.validation, monitor, folder, template, clock_zero
    )


def _prepare_folder(plan: Plan, folder: RunFolder, origin: dict[str, Any]) -> RunState:
    """Make the folder describe the run as it stands."""
    held_out = plan.dataset.splits[plan.settings.data.split] if plan.dataset.held_out else ()
    folder.describe(plan.settings, origin, [record.path for record in held_out])
    write_thumbnails(plan.seen, folder.path)
    state = restore_folder(plan.saved, plan.state, folder) if plan.saved else plan.state
    folder.keep_pictures(row["step"] for row in state.rows if is_evaluation(row))
    return state


def _run(loop: Loop) -> RunState:
    try:
        loop.run()
    except torch.OutOfMemoryError as error:
        images = loop.train.micro_batch
        device = loop.step.device
        cure = "Lower it and run the command again. Gradient accumulation keeps the batch size the same."
        if images == 1:
            cure = "Free some of its memory, or start in another `output` with a smaller model or input.short_sides."
        raise UserError(f"{device} ran out of memory with train.micro_batch={images}. {cure}") from error
    return loop.state


def _build_step(plan: Plan, device: torch.device) -> TrainStep:
    settings = plan.settings
    classes = plan.dataset.classes
    saved = plan.saved
    torch.manual_seed(settings.seed % 2**63)
    if saved:
        model = saved.build()
    else:
        model = build_model(settings.model, len(classes))
        model.load_state_dict(on_first(lambda: initial_weights(model, settings, classes, plan.init)))
    model.to(device)
    if settings.fast:
        model = accelerate(model)
        if device.type == "cuda":  # evaluation's precision too, so that both trials run at once
            try_out(device, pick_precision(settings.train.precision, device), torch.float16)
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


def _describe_twins(plan: Plan) -> list[str]:
    """A warning for the metrics, if this run or its initial weights were trained on duplicates of the scored images."""
    split = plan.settings.data.split
    twins = plan.dataset.twins[split]
    if split != "train":
        twins = twins | plan.seen.recognise(plan.dataset.pictures[split])[0]
    if not twins.any():
        return []
    share = f"{twins.sum():,} of the {len(twins):,} {split} images"
    return [f"The metrics look better than they are: {share} have a duplicate that was trained on."]


def _report(state: RunState, folder: RunFolder, caveats: list[str]) -> None:
    lines = [
        f"\n{folder.best.name} on {format_scores(state.best_metrics)}\n",
        f"Best: {folder.best}  step {state.best_step}  {format_headline(state.best_metrics)}",
        f"Last: {folder.last}  step {state.step}  {format_headline(state.metrics)}",
        *caveats,
        *(f"Detections: {path}" for path in [folder.picture(state.best_step)] if path.exists()),
        f"Curves: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}",
    ]
    show("\n".join(lines))
    file_log.info("\n".join(lines))
