"""What the commands do, as functions. Each checks its settings first, and only then pays for importing torch."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpn_det.config.chosen import chosen_keys
from fpn_det.config.library import DEFAULT_PRESET
from fpn_det.config.settings import Overrides, compose, data_name, key_of
from fpn_det.config.sweep import expand
from fpn_det.errors import UserError
from fpn_det.fast.memory import release_pool
from fpn_det.files import atomic_write, user_path
from fpn_det.inference.loading import importing
from fpn_det.progress import is_first_process, show_messages
from fpn_det.schema import Settings
from fpn_det.schema.export import ExportSettings
from fpn_det.schema.prediction import PredictSettings

if TYPE_CHECKING:
    from fpn_det.commands.predict import Outcome
    from fpn_det.commands.train import Run
    from fpn_det.data_check.report import Report
    from fpn_det.inference.runtimes.exported import Exported
    from fpn_det.weights.checkpoint import Checkpoint

RUNS = Path("runs")

log = logging.getLogger(__name__)


def train(config: str | Path | None = None, overrides: Sequence[str] = ()) -> "Run":
    """Train from a preset or YAML file with `key=value` overrides, or continue the run that `output` holds."""
    return _train(_training_settings(config, overrides), config, overrides)


def evaluate(source: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Score a checkpoint or a COCO results file. Returns what `metrics.json` holds."""
    show_messages()
    given = Overrides.read(overrides)
    path = user_path(source)
    from fpn_det.commands.eval import read_source, run_evaluation

    model = read_source(path)
    settings = compose(None, given, _saved_settings(model.saved, given) if model else None)
    data_name(settings.data)  # refuses when there is no data
    with _as_guest():
        return run_evaluation(path, model, settings, overrides)


def predict(model: str | Path, sources: Sequence[str | Path] | str | Path, overrides: Sequence[str] = ()) -> "Outcome":
    """Detect in images, folders and videos, and write the results. Files that cannot be read are in `skipped`."""
    paths = [user_path(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]
    saved, settings = _model_and_settings(model, overrides)
    with importing():
        from fpn_det.commands.predict import run_prediction

    with _as_guest():
        return run_prediction(saved, paths, settings)


def export(checkpoint: str | Path, overrides: Sequence[str] = ()) -> Path:
    """Write a checkpoint as one ONNX file, checked against it."""
    saved, settings = _model_and_settings(checkpoint, overrides)
    with importing():
        from fpn_det.commands.export import run_export

    with _as_guest():
        return run_export(saved, settings)


def convert(weights: str | Path, overrides: Sequence[str] = ()) -> Path:
    """Write torchvision's, detectron2's or mmdetection's weights as a checkpoint."""
    show_messages()
    given = Overrides.read(overrides)
    settings = compose(None, given)
    with importing():
        from fpn_det.commands.convert import run_conversion

    with _as_guest():
        return run_conversion(user_path(weights), settings, chosen_keys(None, given))


def ablate(config: str | Path | None = None, overrides: Sequence[str] = ()) -> Path:
    """Train the paper's six ablations, and write their table with a plot."""
    from fpn_det.commands.ablate import run_ablations

    return run_ablations(config, overrides, train)


def check(config: str | Path | None = None, overrides: Sequence[str] = ()) -> "Report":
    """Report on a data set, as this preset or YAML file would train on it."""
    show_messages()
    settings = compose(config or DEFAULT_PRESET, Overrides.read(overrides))
    name = data_name(settings.data)
    from fpn_det.commands.check import run_check

    arguments = [str(config)] * bool(config) + [text for text in overrides if key_of(text) != "output"]
    return run_check(settings, arguments, RUNS / f"check-{name}")


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    swept: dict[str, str]
    output: str
    metrics: dict[str, Any]
    error: str | None = None


def sweep(config: str | Path | None, overrides: Sequence[str]) -> list[Trial]:
    """Train every combination of the comma-separated values in turn, each in a folder of its own."""
    named = [text for text in overrides if key_of(text) == "output"]
    variants = expand([text for text in overrides if text not in named])
    planned = [_training_settings(config, [*variant.overrides, *named], "-sweep") for variant in variants]
    from fpn_det.distributed import pick_device, process_group, world_size

    trials: list[Trial] = []
    with process_group(pick_device("cpu" if planned[0].device == "cpu" else None)):
        for variant, settings in zip(variants, planned, strict=True):
            output = str(Path(str(settings.output), variant.folder))
            log.info("Run %d of %d: %s", len(trials) + 1, len(variants), output)
            try:
                run = _train(replace(settings, output=output), config, variant.overrides)
                trials.append(Trial(variant.swept, output, run.metrics))
            except UserError as error:  # one rate that diverges must not cost the other runs their night
                if world_size() > 1:  # but the other processes may not know, and would wait
                    raise
                log.error("%s", error)
                trials.append(Trial(variant.swept, output, {}, str(error)))
    if is_first_process():
        with atomic_write(Path(str(planned[0].output), "sweep.json")) as file:
            file.write(json.dumps([vars(trial) for trial in trials], indent=1).encode())
    return trials


def _train(settings: Settings, config: str | Path | None, overrides: Sequence[str]) -> "Run":
    chosen = chosen_keys(config, Overrides.read(overrides)) if settings.init or settings.resume else frozenset()
    with importing():
        from fpn_det.commands.train import run_training

    with _as_guest(settings.device):
        return run_training(settings, chosen)


@contextmanager
def _as_guest(seeded: str | None = "cpu") -> Iterator[None]:
    """Leave the calling program's memory as it was, and its random generators, on the CPU and the `seeded` device."""
    with ExitStack() as stack:
        stack.callback(release_pool)
        if torch := sys.modules.get("torch"):  # an exported model does without
            gpus = torch.cuda.device_count() if seeded != "cpu" and torch.cuda.is_available() else 0
            stack.enter_context(torch.random.fork_rng(range(gpus)))
        yield


def _training_settings(config: str | Path | None, overrides: Sequence[str], suffix: str = "") -> Settings:
    show_messages()
    given = Overrides.read(overrides)
    if config is None and (resume := given.value("resume")):
        checkpoint = user_path(resume)
        settings = compose(None, given, _resumed_settings(checkpoint, given))
        if (checkpoint.parent / "config.yaml").exists():
            settings.output = settings.output or str(checkpoint.parent)
    else:
        settings = compose(config or DEFAULT_PRESET, given)
    name = f"{Path(config or DEFAULT_PRESET).stem}-{data_name(settings.data)}"
    settings.output = settings.output or str(RUNS / f"{name}{suffix}")
    return settings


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


def _model_and_settings(path: str | Path, overrides: Sequence[str]) -> tuple["Checkpoint | Exported", Settings]:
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
    if (root := overrides.value("data.root")) and user_path(root).resolve() != Path(data.root or "").resolve():
        data.format = None
    scoring = replace(saved.eval, compare=None, store_thresholds=False, store_as=None)
    scoring = replace(scoring, target_recall=None, target_precision=None)  # these would overrule stored thresholds
    saved = replace(saved, output=None, device=None, predict=PredictSettings(), export=ExportSettings())
    return replace(saved, data=data, model=model.model_settings, input=model.input_settings, eval=scoring)
