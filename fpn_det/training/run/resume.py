"""Whether a command continues a run, and whether it may."""

import filecmp
import logging
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from fpn_det.errors import UserError
from fpn_det.schema import Settings
from fpn_det.schema.changes import describe_changes
from fpn_det.training.optim.schedule import Length
from fpn_det.training.run.folder import RunFolder
from fpn_det.training.run.state import RunState
from fpn_det.weights.checkpoint import Checkpoint, parse, read_checkpoint
from fpn_det.weights.transfer import values_of, with_values

log = logging.getLogger(__name__)

OLD_RECIPE = "old_recipe"
# Where things are kept. For the data, its fingerprint decides.
PLACES = ("output", "resume", "data.root", "data.format", "data.yolo_rows", "data.train.", "data.val.", "data.test.")
FIRST_WEIGHTS = ("init", "model.backbone.weights")  # read only at the start
LENGTH = ("train.epochs", "train.max_steps", "train.max_minutes")
# The presets' values in 0.1.0, and now.
CORRECTED = {
    "train.skip_empty_images": (False, True),
    "input.short_sides": ([1024], [800]),
    "input.test_side": (800, None),
    "model.mask.predictor_std": (None, 0.001),
}
# How the work is done and watched, not what is learned.
SAFE = (
    *("device", "fast", "data.workers", "train.micro_batch", "train.precision", "inference_precision"),
    *("predict.", "export.", "train.trackers"),
    *("train.save_every", "train.log_every", "train.eval_every", "train.patience", "eval.proposals", "eval.scorer"),
    *("eval.report", "eval.compare", "eval.target_", "eval.store_"),
)


def find_checkpoint(folder: RunFolder, resume: str | None) -> Checkpoint | None:
    """The folder's own run or the one named by `resume`, whichever has come further. They must be the same run."""
    own = folder.newest_checkpoint()
    if own and resume and Path(resume).resolve() == folder.last.resolve():
        return own  # also where that file is damaged, and the one before stands in for it
    named = read_checkpoint(resume) if resume else None
    found = [checkpoint for checkpoint in (own, named) if checkpoint]
    if len({read_state(checkpoint).id for checkpoint in found}) > 1:
        raise UserError(f"{folder.path} holds a different run from resume={resume}. Choose another `output`.")
    if own and named and own.step > named.step:
        log.warning(
            f"{folder.path} already holds this run up to step {own.step}, past {resume}. "
            f"To go back to step {named.step}, choose another `output`."
        )
    return max(found, key=lambda checkpoint: checkpoint.step, default=None)


def recipe_mark(checkpoint: Checkpoint | None) -> dict[str, bool]:
    """What each later checkpoint of a run must store, if the run began before the published presets were corrected."""
    if not (checkpoint and checkpoint.run_settings):
        return {}
    is_old = "skip_empty_images" not in checkpoint.run_settings["train"] or OLD_RECIPE in (checkpoint.training or {})
    return {OLD_RECIPE: True} if is_old else {}


def keep_recipe(asked: Settings, checkpoint: Checkpoint) -> Settings:
    """A run from before the published presets were corrected goes on as it began."""
    if not (checkpoint.settings and recipe_mark(checkpoint)):
        return asked
    old = values_of(checkpoint.settings, CORRECTED)
    new = values_of(asked, CORRECTED)
    kept = {key: old[key] for key, change in CORRECTED.items() if (old[key], new[key]) == change}
    return with_values(asked, kept, checkpoint.path)


def read_state(checkpoint: Checkpoint) -> RunState:
    if not (checkpoint.training and checkpoint.settings):
        raise UserError(
            f"{checkpoint.path} holds weights but no training state, so it cannot be resumed. "
            "Start from it with `init=`, in a new `output`."
        )
    return parse(RunState, checkpoint.training.get("state"), checkpoint.path)


def continued_state(checkpoint: Checkpoint, settings: Settings, fingerprint: str, length: Length) -> RunState:
    """The run's state, if these settings and this data continue it."""
    state = read_state(checkpoint)
    assert checkpoint.training and checkpoint.settings
    moved = [key for key in FIRST_WEIGHTS if _same_file(*map(attrgetter(key), (checkpoint.settings, settings)))]
    changes = describe_changes(checkpoint.settings, settings)
    changes = {key: text for key, text in changes.items() if not key.startswith((*PLACES, *moved))}
    refused = [text for key, text in changes.items() if not key.startswith(LENGTH + SAFE)]
    if fingerprint != checkpoint.training["origin"]["data_fingerprint"]:
        refused.insert(0, "the data (its images, boxes or classes) has changed")
    if refused:
        raise UserError(
            f"{checkpoint.path} is from a run that differs from this one: {'; '.join(refused)}. Undo that to continue "
            f"it, or start a new run in another `output`; init={checkpoint.path} would start it from these weights."
        )
    new_length = [changes[key] for key in LENGTH if key in changes]
    if new_length and (state.step > length.steps or state.seconds > length.seconds):
        # Ending here would give the longer run's metrics under the shorter one's settings.
        raise UserError(
            f"{checkpoint.path} is at step {state.step}, after {state.seconds / 60:.1f} minutes, and so past the new "
            f"length: {'; '.join(new_length)}. Make it longer, or start the shorter run in another `output`."
        )
    if new_length or "train.patience" in changes:
        state.finished = False
    if changes and not state.finished:
        log.info(f"Changed since the checkpoint: {'; '.join(changes.values())}.")
    if new_length:
        log.warning(f"The run has a new length, so its learning rate schedule is recomputed from step {state.step} on.")
    return state


def _same_file(old: str | None, new: str | None) -> bool:
    """Whether the path is all that has changed. Where a file is gone, only its name is left to go by."""
    if not (old and new):
        return False
    try:
        return filecmp.cmp(old, new, shallow=False)
    except OSError:
        return Path(old).name == Path(new).name


def restore_folder(checkpoint: Checkpoint, state: RunState, folder: RunFolder) -> RunState:
    """Make the folder hold the run, wherever the checkpoint is from, and make `state` describe its best.pt."""
    best = _best_of_run(folder.best, state) or _best_of_run(checkpoint.path.with_name(folder.best.name), state)
    if best and best.path != folder.best and best.step > state.step:
        best = None  # the future of the run that this one branches from
    if not best and state.evaluated_step == state.step:
        best = checkpoint
    if state.best_step and (not best or (best is checkpoint and best.step != state.best_step)):
        cure = f"Step {best.step} takes its place" if best else "The next evaluation makes a new one"
        log.warning(f"The best.pt of step {state.best_step} is gone. {cure}.")
    state.best_step, state.best_metrics = (best.step, read_state(best).metrics) if best else (0, {})
    for source, path in (best, folder.best), (checkpoint, folder.last):
        if source and source.path != path:
            replace(source, path=path).write()
    return state


def _best_of_run(path: Path, state: RunState) -> Checkpoint | None:
    with suppress(UserError):
        if read_state(best := read_checkpoint(path)).id == state.id:
            return best
    return None
