"""What the commands do, as functions. Each checks its settings first, and only then pays for importing torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpn_det.commands.preparation import RUNS, as_guest, model_and_settings, saved_settings, training_settings
from fpn_det.config.chosen import chosen_keys
from fpn_det.config.library import DEFAULT_PRESET
from fpn_det.config.settings import Overrides, compose, data_name, key_of
from fpn_det.files import user_path
from fpn_det.inference.loading import importing
from fpn_det.progress import show_messages

if TYPE_CHECKING:
    from fpn_det.commands.predict import Outcome
    from fpn_det.commands.train import Run
    from fpn_det.data_check.report import Report


def train(config: str | Path | None = None, overrides: Sequence[str] = ()) -> "Run":
    """Train from a preset or YAML file with `key=value` overrides, or continue the run that `output` holds."""
    settings = training_settings(config, overrides)
    chosen = chosen_keys(config, Overrides.read(overrides)) if settings.init or settings.resume else frozenset()
    with importing():
        from fpn_det.commands.train import run_training

    with as_guest(settings.device):
        return run_training(settings, chosen)


def evaluate(source: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Score a checkpoint or a COCO results file. Returns what `metrics.json` holds."""
    show_messages()
    given = Overrides.read(overrides)
    path = user_path(source)
    from fpn_det.commands.eval import read_source, run_evaluation

    model = read_source(path)
    settings = compose(None, given, saved_settings(model.saved, given) if model else None)
    data_name(settings.data)  # refuses when there is no data
    with as_guest():
        return run_evaluation(path, model, settings, overrides)


def predict(model: str | Path, sources: Sequence[str | Path] | str | Path, overrides: Sequence[str] = ()) -> "Outcome":
    """Detect in images, folders and videos, and write the results. Files that cannot be read are in `skipped`."""
    paths = [user_path(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]
    saved, settings = model_and_settings(model, overrides)
    with importing():
        from fpn_det.commands.predict import run_prediction

    with as_guest():
        return run_prediction(saved, paths, settings)


def export(checkpoint: str | Path, overrides: Sequence[str] = ()) -> Path:
    """Write a checkpoint as one ONNX file, checked against it."""
    saved, settings = model_and_settings(checkpoint, overrides)
    with importing():
        from fpn_det.commands.export import run_export

    with as_guest():
        return run_export(saved, settings)


def convert(weights: str | Path, overrides: Sequence[str] = ()) -> Path:
    """Write torchvision's, detectron2's or mmdetection's weights as a checkpoint."""
    show_messages()
    given = Overrides.read(overrides)
    settings = compose(None, given)
    with importing():
        from fpn_det.commands.convert import run_conversion

    with as_guest():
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
