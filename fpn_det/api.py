"""The commands as Python functions.

Each takes `overrides`, which change settings as `key=value` does on the command line. Give a mapping, such as
`{"train.epochs": 3}` or `{"train": {"epochs": 3}}`, or a list of strings, such as `["train.epochs=3"]`. A mistake in
the input raises `UserError`.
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
    """Train a detector. If the `output` folder already holds this run, resume it.

    Args:
        config: The name of a preset, such as `"laptop"` or `"finetune"`, or the path of a YAML file. The default is
            Faster R-CNN with a ResNet-50 FPN from ImageNet weights.
        overrides: Settings to change, as `{"data.root": "cells"}` or `["data.root=cells"]`.
        data: Your own PyTorch data sets, instead of `data.root`: a pair `(train_set, val_set)`, or a training set
            alone, of which the share `data.val_fraction` is held out for validation. Each item is `(image, target)`, as
            described for `collate`.
        classes: The class names for the labels in `data`: a list, where label 0 is the first name, or a mapping from
            label to name.
        callbacks: Functions that are called with each new row of `metrics.jsonl`, as a dict. Every row has `step`. A
            training row has `epoch`, `loss` and `lr`, and a validation row has `val_loss` and metrics such as `AP50`.
            If a callback raises an exception, the run is saved and stops, and `train` raises that exception.

    Returns:
        An object with the paths `output` (the run's folder), `best` (the checkpoint with the best validation metric)
        and `last` (the latest checkpoint). Its dicts `metrics` and `last_metrics` hold the validation metrics of those
        two checkpoints, with the keys that `evaluate` returns.

    Raises:
        UserError: A setting or the data is invalid. The message says how to fix it.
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
    """Compute mAP and the other metrics of a model or a results file, and write `report.html`.

    Args:
        source: The path of a checkpoint, an exported `.onnx` file, or a COCO results file (`.json`).
        overrides: Settings to change, as `{"data.split": "test"}` or `["data.split=test"]`. By default, a checkpoint is
            evaluated on the validation split of the data that it was trained on.
        data: Your own PyTorch data set of `(image, target)` items, instead of `data.root`. All of it is evaluated.
        classes: The class names for the labels in `data`, as for `train`. The default is the model's classes, with
            labels from 0.

    Returns:
        The content of `metrics.json`. It has `AP` (mAP50-95), `AP50` (mAP50), `AP75`, `APs`, `APm`, `APl`, `AR1`,
        `AR10`, `AR100`, `ARs`, `ARm` and `ARl`. Each is from 0 to 1, or None if there are no such objects. `per_class`
        has the metrics by class name, and `segm` has those of the masks. With a VOC protocol, the metric is `AP50`.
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
    """Detect objects in images and videos, and write the results to files. To get them in memory, use `load`.

    Args:
        model: The path of a checkpoint or an exported `.onnx` file.
        sources: One path or a list of paths, of images, folders and videos.
        overrides: Settings to change, as `{"predict.threshold": 0.7}` or `["predict.threshold=0.7"]`.

    Returns:
        An object with `output` (the folder of results), `images` (the number of images and video frames), `detections`
        (the number of detections by class name) and `skipped` (the error message for each file that could not be read).
    """
    saved, settings = model_and_settings(model, as_texts(overrides))
    with importing():
        from fpn_det.commands.predict import run_prediction

    with preserving_caller_state():
        return run_prediction(saved, _paths(sources), settings)


def select(model: str | Path, sources: Sequence[str | Path] | str | Path, overrides: OverridesLike = ()) -> "Selection":
    """Choose which images to label next (active learning), and write them with draft labels.

    Args:
        model: The path of a checkpoint or an exported `.onnx` file.
        sources: One path or a list of paths, of unlabelled images, folders and videos.
        overrides: Settings to change, as `{"select.count": 50}` or `["select.count=50"]`.

    Returns:
        An object with `output` (the folder of results), `chosen` (the chosen images, most useful first) and `skipped`
        (the error message for each file that could not be read).
    """
    saved, settings = model_and_settings(model, as_texts(overrides))
    with importing():
        from fpn_det.commands.select import run_selection

    with preserving_caller_state():
        return run_selection(saved, _paths(sources), settings)


def _paths(sources: Sequence[str | Path] | str | Path) -> list[Path]:
    return [user_path(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]


def check(config: str | Path | None = None, overrides: OverridesLike = ()) -> "Report":
    """Find the problems in a data set, suggest settings for it, and write `check.json` and `report.html`.

    Args:
        config: The preset or YAML file that you plan to train with. Object sizes and anchors are checked against it.
        overrides: Settings to change, as `{"data.root": "cells"}` or `["data.root=cells"]`.

    Returns:
        A report. `trainable` says whether training can start, `problems` and `suggestions` list the findings, and
        `as_json()` returns the content of `check.json`.
    """
    texts = as_texts(overrides)
    settings = preset_settings(config, Overrides.read(texts))
    name = data_name(settings.data)
    from fpn_det.commands.check import run_check

    arguments = [text for text in texts if key_of(text) != "output"]
    return run_check(settings, [str(config), *arguments] if config else arguments, RUNS / f"check-{name}")


def export(checkpoint: str | Path, overrides: OverridesLike = ()) -> Path:
    """Export a checkpoint to ONNX, or to a smaller `.pt` file without the training state.

    An ONNX file is checked against the checkpoint. It includes the preprocessing and non-maximum suppression (NMS): it
    takes a uint8 RGB image `[H, W, 3]` of any size, and returns `boxes`, `scores` and `labels`.

    Args:
        checkpoint: The path of the checkpoint to export.
        overrides: Settings to change, as `{"output": "cells.onnx"}` or `["output=cells.pt"]`. The suffix of `output`
            chooses the format. For int8 quantisation, set `export.int8` and `data.root`.

    Returns:
        The path of the new file.
    """
    saved, settings = model_and_settings(checkpoint, as_texts(overrides))
    with importing():
        from fpn_det.commands.export import run_export

    with preserving_caller_state():
        return run_export(saved, settings)


def convert(weights: str | Path, overrides: OverridesLike = ()) -> Path:
    """Convert a detector's weights from another library into a checkpoint.

    Args:
        weights: The path of a weights file from torchvision, detectron2 or mmdetection.
        overrides: Settings to change, as `{"output": "pets.pt", "convert.classes": ["cat", "dog"]}` or
            `["output=pets.pt"]`.

    Returns:
        The path of the new checkpoint.
    """
    show_messages()
    given = Overrides.read(as_texts(overrides))
    settings = compose(None, given)
    with importing():
        from fpn_det.commands.convert import run_conversion

    with preserving_caller_state():
        return run_conversion(user_path(weights), settings, chosen_keys(None, given))


def ablate(config: str | Path | None = None, overrides: OverridesLike = ()) -> Path:
    """Train the six ablations of the FPN paper, and write a table and a plot of the results."""
    from fpn_det.commands.ablate import run_ablations

    return run_ablations(config, as_texts(overrides), train)


def build_model(
    config: str | Path | None = None, overrides: OverridesLike = (), *, classes: "ClassNames"
) -> "TrainableModel":
    """Build a model with its initial weights and the fast kernels, for your own training loop or for Lightning.

    Args:
        config: The name of a preset, such as `"laptop"`, or the path of a YAML file.
        overrides: Settings to change, as `{"input.short_sides": [320]}`. Those under `train` have no effect, because
            your loop provides the optimiser, the learning rate and the augmentation.
        classes: The class names: a list, where label 0 is the first name, or a mapping from label to name.

    Returns:
        A `torch.nn.Module` on the CPU, in training mode. Call it on a batch from `collate` to get a dict of losses, and
        minimise their sum. To detect objects with it, write it with `save` and open the file with `load`.
    """
    given = Overrides.read(as_texts(overrides))
    settings = preset_settings(config, given)
    with importing():
        from fpn_det.training.custom_loop import build_trainable

    with preserving_caller_state():
        return build_trainable(settings, chosen_keys(config, given), classes)
