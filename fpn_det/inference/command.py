"""The `eval` command: score a checkpoint or a COCO results file, print the table, and write the files."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from fpn_det.data.dataset import Dataset, open_dataset
from fpn_det.errors import UserError
from fpn_det.files import atomic_write, writing
from fpn_det.inference.results import encode_results, read_results
from fpn_det.metrics.scoring import Metrics, score
from fpn_det.progress import is_first_process, show
from fpn_det.records import Predictions, Split
from fpn_det.reports.scores import format_scores
from fpn_det.schema import Settings

log = logging.getLogger(__name__)


def run_evaluation(source: Path, settings: Settings) -> Metrics:
    evaluate = _evaluate_results if source.suffix.lower() == ".json" else _evaluate_checkpoint
    return evaluate(source, settings)


def _evaluate_results(source: Path, settings: Settings) -> Metrics:
    if settings.eval.proposals:
        raise UserError(f"eval.proposals needs a checkpoint: {source} holds detections only. Leave the key out.")
    dataset = open_dataset(settings.data, settings.seed, [settings.data.split], need_images=False)
    split = _usable_split(dataset, settings)
    predictions = read_results(source, split)
    metrics = score(split, predictions, settings.eval)
    if is_first_process():
        show(format_scores(metrics))
        _write(_contents(metrics, predictions, split), _make_output(source, dataset, settings), source)
    return metrics


def _evaluate_checkpoint(source: Path, settings: Settings) -> Metrics:
    # Imported here, because importing torch takes longer than scoring a whole results file.
    from fpn_det.distributed import on_first, pick_device, process_group
    from fpn_det.fast.memory import keep_freed_memory
    from fpn_det.inference.detector import Detector
    from fpn_det.inference.evaluation import draw_samples, evaluate_split
    from fpn_det.models.build import with_detection_cap
    from fpn_det.reports.pictures import to_jpeg
    from fpn_det.weights.checkpoint import read_checkpoint

    saved = read_checkpoint(source)
    with process_group(pick_device(settings.device)):
        wanted = [settings.data.split]
        dataset = on_first(
            lambda: open_dataset(settings.data, settings.seed, wanted, classes=saved.classes, held_out=saved.held_out)
        )
        split = _usable_split(dataset, settings)
        output = on_first(lambda: _make_output(source, dataset, settings))  # before the hours of work, not after

        if settings.fast:
            keep_freed_memory()
        model = with_detection_cap(settings.model, settings.eval.max_detections or split.detection_cap)
        checkpoint = replace(saved, model_settings=model, input_settings=settings.input)
        detector = Detector.from_checkpoint(checkpoint, settings.device, settings.fast)
        evaluation = evaluate_split(detector, split, settings.eval)
    if is_first_process():
        show(format_scores(evaluation.metrics))
        picture = {"detections.jpg": to_jpeg(draw_samples(split, evaluation.predictions))}
        _write(_contents(evaluation.metrics, evaluation.predictions, split) | picture, output, source)
    return evaluation.metrics


def _usable_split(dataset: Dataset, settings: Settings) -> Split:
    dataset.raise_if_unusable()
    log.info("%s", dataset.summary())
    return dataset.splits[settings.data.split]


def _make_output(source: Path, dataset: Dataset, settings: Settings) -> Path:
    """By default a folder of its own: a run's folder, or the one with the user's results, is not ours to fill."""
    name = "-".join([source.absolute().parent.name, source.stem, "on", dataset.name, settings.data.split])
    output = Path(settings.output) if settings.output else Path("runs", "eval", name)
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
    return output


def _contents(metrics: Metrics, predictions: Predictions, split: Split) -> dict[str, bytes]:
    return {
        "metrics.json": json.dumps(metrics, indent=2).encode(),
        "predictions.json": encode_results(predictions, split),
    }


def _write(contents: dict[str, bytes], output: Path, source: Path) -> None:
    # The file being scored may have one of these names, and it is the user's.
    names = [name for name in contents if not ((output / name).exists() and (output / name).samefile(source))]
    for name in names:
        with atomic_write(output / name) as file:
            file.write(contents[name])
    log.info("Wrote %s to %s", ", ".join(names), output)
