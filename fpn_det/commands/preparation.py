"""What comes before a command's work: its settings, which are checked before torch is imported."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpn_det.config.library import DEFAULT_PRESET
from fpn_det.config.settings import DATA_KEYS, Overrides, compose, data_name, real_paths
from fpn_det.errors import UserError
from fpn_det.fast.memory import release_pool
from fpn_det.files import user_path
from fpn_det.inference.loading import importing
from fpn_det.progress import show_messages
from fpn_det.schema import Settings
from fpn_det.schema.data import SPLITS, SplitSettings
from fpn_det.schema.export import ExportSettings
from fpn_det.schema.prediction import PredictSettings
from fpn_det.schema.selection import SelectSettings

if TYPE_CHECKING:
    from fpn_det.data.torch_datasets.labels import ClassNames
    from fpn_det.data.torch_datasets.sets import ItemSets
    from fpn_det.inference.runtimes.exported import Exported
    from fpn_det.weights.checkpoint import Checkpoint

RUNS = Path("runs")


def preset_settings(config: str | Path | None, given: Overrides) -> Settings:
    show_messages()
    if not isinstance(config, str | os.PathLike | None):
        raise UserError(
            "The first argument is a preset or a YAML file. Give the settings after it, or as `overrides=`."
        )
    return compose(config or DEFAULT_PRESET, given)


def training_settings(
    config: str | Path | None, overrides: Sequence[str], suffix: str = "", data: Any = None
) -> Settings:
    """`suffix` goes on the default folder's name. `data` is what the call gave in place of `data.root`."""
    show_messages()
    given = Overrides.read(overrides)
    if config is None and (resume := given.value("resume")):
        checkpoint = user_path(resume)
        settings = compose(None, given, _resumed_settings(checkpoint, given))
        if (checkpoint.parent / "config.yaml").exists():
            settings.output = settings.output or str(checkpoint.parent)
    else:
        settings = preset_settings(config, given)
    if data is not None:
        settings = _without_data_files(settings, given)
    name = data_name(settings.data) if data is None else "dataset"
    settings.output = settings.output or str(RUNS / f"{Path(config or DEFAULT_PRESET).stem}-{name}{suffix}")
    return settings


def evaluation_settings(
    saved: "Checkpoint | Exported | None", given: Overrides, data: Any, classes: "ClassNames | None"
) -> tuple[Settings, "ItemSets | None"]:
    settings = compose(None, given, _saved_settings(saved, given) if saved else None)
    if data is None:
        refuse_classes_without_data(classes)
        data_name(settings.data)  # refuses when there is no data
        return settings, None
    from fpn_det.data.torch_datasets.sets import ItemSets

    settings = _without_data_files(settings, given)
    return settings, ItemSets.for_scoring(data, classes, settings, saved.classes if saved else None)


def refuse_classes_without_data(classes: "ClassNames | None") -> None:
    if classes is not None:
        raise UserError("`classes` names the labels of `data`. To choose among a folder's classes, set data.classes.")


def _without_data_files(settings: Settings, given: Overrides) -> Settings:
    """Data that is given from Python replaces what a preset, a file or a checkpoint names."""
    for key in filter(given.value, DATA_KEYS):
        raise UserError(f"Both `data` and {key} are given. Leave one out.")
    no_paths: dict[str, Any] = {split: SplitSettings() for split in SPLITS}
    return replace(settings, data=replace(settings.data, root=None, format=None, generated=False, **no_paths))


def _resumed_settings(path: Path, overrides: Overrides) -> Settings:
    """Where a run's `last.pt` is damaged or gone, training falls back to the save before, and so do its settings."""
    from fpn_det.training.run.folder import RunFolder

    folder = RunFolder(path.parent)
    try:
        return _saved_settings(_read(path), overrides)
    except UserError:
        if path != folder.last or not folder.previous.exists():
            raise
        return _saved_settings(_read(folder.previous), overrides)


def model_and_settings(path: str | Path, overrides: Sequence[str]) -> tuple["Checkpoint | Exported", Settings]:
    show_messages()
    given = Overrides.read(overrides)
    saved = _read(path)
    return saved, compose(None, given, _saved_settings(saved, given))


def _read(path: str | Path) -> "Checkpoint | Exported":
    with importing():
        from fpn_det.inference.loading import read_model

        return read_model(user_path(path))


def _saved_settings(model: "Checkpoint | Exported", overrides: Overrides) -> Settings:
    """A model's settings, without those of the machine, of one command, or of data that the overrides replace."""
    saved = model.settings or Settings()
    data = replace(saved.data, workers=None)
    if (root := overrides.value("data.root")) and not set(real_paths(root)) >= set(real_paths(data.root or ".")):
        data.format = None
    scoring = replace(saved.eval, compare=None, store_thresholds=False, store_as=None)
    scoring = replace(scoring, target_recall=None, target_precision=None)  # these would overrule stored thresholds
    scoring = replace(scoring, corrections=None, apply_corrections=False)
    saved = replace(saved, output=None, device=None, predict=PredictSettings(), export=ExportSettings())
    saved = replace(saved, select=SelectSettings())
    return replace(saved, data=data, model=model.model_settings, input=model.input_settings, eval=scoring)


@contextmanager
def preserving_caller_state(seeded: str | None = "cpu") -> Iterator[None]:
    """Leave the calling program's memory as it was, and its random generators, on the CPU and the `seeded` device."""
    with ExitStack() as stack:
        stack.callback(release_pool)
        if torch := sys.modules.get("torch"):  # an exported model does without
            gpus = torch.cuda.device_count() if seeded != "cpu" and torch.cuda.is_available() else 0
            stack.enter_context(torch.random.fork_rng(range(gpus)))
        yield
