"""The commands as functions. Each checks its settings first, and only then pays for importing torch.

`overrides` are a mapping, as {"train.epochs": 3} or {"train": {"epochs": 3}}, or texts, as ["train.epochs=3"].
A mistake in the input raises `UserError`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpn_det.commands.preparation import (
    RUNS,
    evaluation_settings,
    model_and_settings,
    preserving_caller_state,
    preset_settings,
    training_settings,
)
from fpn_det.config.chosen import chosen_keys
from fpn_det.config.mapping import OverridesLike, as_texts
from fpn_det.config.settings import Overrides, compose, data_name, key_of
from fpn_det.files import user_path
from fpn_det.inference.loading import importing
from fpn_det.progress import show_messages

if TYPE_CHECKING:
    from fpn_det.commands.predict import Outcome
    from fpn_det.commands.select import Selection
    from fpn_det.commands.train import Run
    from fpn_det.data.torch_datasets.labels import ClassNames
    from fpn_det.data_check.report import Report
    from fpn_det.training.custom_loop import TrainableModel
    from fpn_det.training.loggers.logger import Callback


def train(
    config: str | Path | None = None,
    overrides: OverridesLike = (),
    *,
    data: Any = None,
    classes: "ClassNames | None" = None,
    callbacks: "Sequence[Callback]" = (),
) -> "Run":
    """Train a detector, or continue the run that `output` holds.

    Args:
        config: A preset's name, or the path of a YAML file.
        overrides: Settings, as {"data.root": "cells"} or ["data.root=cells"].
        data: In place of `data.root`, torch-style data sets of (image, target), as (train_set, val_set). Of a training
            set alone, `data.val_fraction` is held out.
        classes: The names of the labels in `data`: a list, which counts from 0, or a mapping from label to name.
        callbacks: Each is called with each new row of `metrics.jsonl`. One that raises stops the run, after a save.

    Returns:
        The paths `output`, `best` and `last`, and the `metrics` of `best`.
    """
    texts = as_texts(overrides)
    settings = training_settings(config, texts, data=data)
    chosen = chosen_keys(config, Overrides.read(texts)) if settings.init or settings.resume else frozenset()
    with importing():
        from fpn_det.commands.train import run_training

    with preserving_caller_state(settings.device):
        return run_training(settings, chosen, data, classes, callbacks)


def evaluate(
    source: str | Path, overrides: OverridesLike = (), *, data: Any = None, classes: "ClassNames | None" = None
) -> dict[str, Any]:
    """Score a model or a results file, and write the report.

    Args:
        source: A checkpoint, an exported .onnx, or a COCO results file.
        overrides: Settings, as {"data.split": "test"} or ["data.split=test"].
        data: In place of `data.root`, one torch-style data set of (image, target). All of it is scored.
        classes: The names of the labels in `data`, as for `train`. By default, the model's, counted from 0.

    Returns:
        What `metrics.json` holds.
    """
    from fpn_det.commands.eval import read_source, run_evaluation

    show_messages()
    texts = as_texts(overrides)
    given = Overrides.read(texts)
    path = user_path(source)
    model = read_source(path)
    settings, sets = evaluation_settings(model.saved if model else None, given, data, classes)
    with preserving_caller_state():
        return run_evaluation(path, model, settings, texts, sets)


def predict(model: str | Path, sources: Sequence[str | Path] | str | Path, overrides: OverridesLike = ()) -> "Outcome":
    """Detect in files, and write the results. To get detections in memory, use `load`.

    Args:
        model: A checkpoint or an exported .onnx.
        sources: Images, folders and videos.
        overrides: Settings, as {"predict.threshold": 0.7} or ["predict.threshold=0.7"].

    Returns:
        What was done. Files that could not be read are in `skipped`.
    """
    saved, settings = model_and_settings(model, as_texts(overrides))
    with importing():
        from fpn_det.commands.predict import run_prediction

    with preserving_caller_state():
        return run_prediction(saved, _paths(sources), settings)


def select(model: str | Path, sources: Sequence[str | Path] | str | Path, overrides: OverridesLike = ()) -> "Selection":
    """Choose the images to label next, and write them with draft labels.

    Args:
        model: A checkpoint or an exported .onnx.
        sources: Unlabelled images, folders and videos.
        overrides: Settings, as {"select.count": 50} or ["select.count=50"].

    Returns:
        The `output` folder and what was `chosen`, best first. Files that could not be read are in `skipped`.
    """
    saved, settings = model_and_settings(model, as_texts(overrides))
    with importing():
        from fpn_det.commands.select import run_selection

    with preserving_caller_state():
        return run_selection(saved, _paths(sources), settings)


def _paths(sources: Sequence[str | Path] | str | Path) -> list[Path]:
    return [user_path(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]


def check(config: str | Path | None = None, overrides: OverridesLike = ()) -> "Report":
    """Report on a data set, as `config` would train on it.

    Args:
        config: A preset's name, or the path of a YAML file.
        overrides: Settings, as {"data.root": "cells"} or ["data.root=cells"].

    Returns:
        The findings. `trainable` says whether training can start, and `as_json()` is what `check.json` holds.
    """
    texts = as_texts(overrides)
    settings = preset_settings(config, Overrides.read(texts))
    name = data_name(settings.data)
    from fpn_det.commands.check import run_check

    arguments = [text for text in texts if key_of(text) != "output"]
    return run_check(settings, [str(config), *arguments] if config else arguments, RUNS / f"check-{name}")


def export(checkpoint: str | Path, overrides: OverridesLike = ()) -> Path:
    """Write a checkpoint as one ONNX file that is checked against it, or as a .pt without the training state.

    Args:
        checkpoint: The file to export.
        overrides: Settings, as {"output": "cells.onnx"} or ["output=cells.pt"]. The suffix decides the form.

    Returns:
        The path of the new file.
    """
    saved, settings = model_and_settings(checkpoint, as_texts(overrides))
    with importing():
        from fpn_det.commands.export import run_export

    with preserving_caller_state():
        return run_export(saved, settings)


def convert(weights: str | Path, overrides: OverridesLike = ()) -> Path:
    """Write another library's weights as a checkpoint.

    Args:
        weights: A file from torchvision, detectron2 or mmdetection.
        overrides: Settings, as {"output": "pets.pt", "convert.classes": ["cat", "dog"]}, or texts.

    Returns:
        The path of the checkpoint.
    """
    show_messages()
    given = Overrides.read(as_texts(overrides))
    settings = compose(None, given)
    with importing():
        from fpn_det.commands.convert import run_conversion

    with preserving_caller_state():
        return run_conversion(user_path(weights), settings, chosen_keys(None, given))


def ablate(config: str | Path | None = None, overrides: OverridesLike = ()) -> Path:
    """Train the paper's six ablations, and write their table with a plot."""
    from fpn_det.commands.ablate import run_ablations

    return run_ablations(config, as_texts(overrides), train)


def build_model(
    config: str | Path | None = None, overrides: OverridesLike = (), *, classes: "ClassNames"
) -> "TrainableModel":
    """Build a model with its first weights and the fast kernels, for a training loop of one's own.

    Args:
        config: A preset's name, or the path of a YAML file.
        overrides: Settings, as {"input.short_sides": [320]}. Those under `train` have no effect: the loop is yours.
        classes: The names of the labels: a list, which counts from 0, or a mapping from label to name.

    Returns:
        An `nn.Module` on the CPU, in training mode. It takes what `collate` gives, and returns a dict of losses.
    """
    given = Overrides.read(as_texts(overrides))
    settings = preset_settings(config, given)
    with importing():
        from fpn_det.training.custom_loop import build_trainable

    with preserving_caller_state():
        return build_trainable(settings, chosen_keys(config, given), classes)
