"""Evaluating a detector on a split, and the whole `eval` command."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fpn_det.data.dataset import Dataset, open_dataset
from fpn_det.distributed import gather, on_first, pick_device, process_group, rank, world_size
from fpn_det.errors import UserError
from fpn_det.files import atomic_write, writing
from fpn_det.inference.detector import Detector
from fpn_det.inference.results import encode_results, read_results
from fpn_det.inference.sources import read_pixels
from fpn_det.metrics.proposals import ProposalRecall
from fpn_det.metrics.scoring import Metrics, score
from fpn_det.models.build import with_detection_cap
from fpn_det.progress import is_first_process, show, track
from fpn_det.records import Classes, Predictions, Split
from fpn_det.reports.pictures import Picture, draw_boxes, sheet, to_jpeg
from fpn_det.reports.scores import format_scores
from fpn_det.schema import Settings
from fpn_det.schema.evaluation import EvalSettings
from fpn_det.weights.checkpoint import read_checkpoint

log = logging.getLogger(__name__)

SAMPLES, SAMPLE_SIDE, SAMPLE_THRESHOLD = 9, 512, 0.5


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    predictions: Predictions


def evaluate_split(detector: Detector, split: Split, settings: EvalSettings) -> Evaluation:
    """Detect and score. Every process must call this: each takes a share of the images, and all get the result."""
    # In order of shape, so that neighbours can share a batch.
    share = np.argsort(split.sizes[:, 0] / split.sizes[:, 1], kind="stable")[rank() :: world_size()].tolist()
    results = track(detector.stream(split[index] for index in share), f"Evaluating {split.name}", len(share))
    found, recall = {}, ProposalRecall()
    for index, result in zip(share, results, strict=True):
        found[index] = result.boxes, result.scores, result.labels
        if settings.proposals:
            recall.add(result.proposals.astype(np.float64), split[index].objects)

    shares, recalls = zip(*gather((found, recall)), strict=True)
    found = {index: columns for share in shares for index, columns in share.items()}
    boxes, scores, labels = zip(*(found[index] for index in range(len(split))), strict=True)
    images = np.repeat(np.arange(len(split)), list(map(len, scores)))
    joined = Predictions(images, np.vstack(boxes, dtype=float), np.hstack(scores, dtype=float), np.hstack(labels))
    predictions = _match_classes(joined, detector.classes, split.classes)

    metrics = on_first(lambda: score(split, predictions, settings))
    if settings.proposals:
        most = detector.model.rpn.settings.test_proposals
        metrics["proposals"] = sum(recalls, ProposalRecall()).figures() | {"max_proposals": most}
    return Evaluation(metrics, predictions)


def _match_classes(predictions: Predictions, own: Classes, wanted: Classes) -> Predictions:
    """Relabel by name. A class that the data lacks has no id there, and nothing to be scored against."""
    places = {name: label for label, name in enumerate(wanted.names)}
    labels = np.array([places.get(name, -1) for name in own.names])[predictions.labels]
    keep = labels >= 0
    return Predictions(predictions.images[keep], predictions.boxes[keep], predictions.scores[keep], labels[keep])


def draw_samples(split: Split, predictions: Predictions) -> Picture:
    """A sheet of the confident detections on a few images, spread over the split and the same ones each time."""
    pictures = []
    for index in np.linspace(0, len(split) - 1, min(SAMPLES, len(split))).round().astype(int):
        rows = (predictions.images == index) & (predictions.scores >= SAMPLE_THRESHOLD)
        boxes, labels, scores = predictions.boxes[rows], predictions.labels[rows], predictions.scores[rows]
        pictures.append(draw_boxes(read_pixels(split[index]), boxes, labels, split.classes.names, scores, SAMPLE_SIDE))
    return sheet(pictures, SAMPLE_SIDE)


def run_evaluation(source: Path, settings: Settings) -> Metrics:
    """Evaluate a checkpoint or a COCO results file, print the table, and write the files."""
    if source.suffix.lower() == ".json":
        return _evaluate_results(source, settings)
    with process_group(pick_device(settings.device)):
        return _evaluate_checkpoint(source, settings)


def _evaluate_results(source: Path, settings: Settings) -> Metrics:
    if settings.eval.proposals:
        raise UserError(f"eval.proposals needs a checkpoint: {source} holds detections only. Leave the key out.")
    dataset = open_dataset(settings.data, settings.seed, [settings.data.split], need_images=False)
    split = _scorable_split(dataset, settings)
    predictions = read_results(source, split)
    evaluation = Evaluation(score(split, predictions, settings.eval), predictions)
    if is_first_process():
        _report(evaluation, split, source, _make_output(source, dataset, settings), pictures=False)
    return evaluation.metrics


def _evaluate_checkpoint(source: Path, settings: Settings) -> Metrics:
    checkpoint = read_checkpoint(source)
    wanted = [settings.data.split]
    dataset = open_dataset(
        settings.data, settings.seed, wanted, classes=checkpoint.classes, held_out=checkpoint.held_out
    )
    split = _scorable_split(dataset, settings)
    output = _make_output(source, dataset, settings)

    model_settings = with_detection_cap(settings.model, settings.eval.max_detections or split.detection_cap)
    checkpoint = replace(checkpoint, model_settings=model_settings, input_settings=settings.input)
    evaluation = evaluate_split(
        Detector.from_checkpoint(checkpoint, settings.device, settings.fast), split, settings.eval
    )
    on_first(lambda: _report(evaluation, split, source, output, pictures=True))
    return evaluation.metrics


def _scorable_split(dataset: Dataset, settings: Settings) -> Split:
    dataset.raise_if_unusable()
    log.info("%s", dataset.summary())
    return dataset.splits[settings.data.split]


def _make_output(source: Path, dataset: Dataset, settings: Settings) -> Path:
    """By default a folder of its own: a run's folder, or the one with the user's results, is not ours to fill."""
    name = "-".join([source.resolve().parent.name, source.stem, dataset.name, settings.data.split])
    output = Path(settings.output) if settings.output else Path("runs", "eval", name)
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
    return output


def _report(evaluation: Evaluation, split: Split, source: Path, output: Path, pictures: bool) -> None:
    show(format_scores(evaluation.metrics))
    contents = {
        "metrics.json": json.dumps(evaluation.metrics, indent=2).encode(),
        "predictions.json": encode_results(evaluation.predictions, split),
    }
    if pictures:
        contents["detections.jpg"] = to_jpeg(draw_samples(split, evaluation.predictions))
    # The file being scored may be one of these, and it is the user's.
    names = [name for name in contents if not ((output / name).exists() and (output / name).samefile(source))]
    for name in names:
        with atomic_write(output / name) as file:
            file.write(contents[name])
    log.info("Wrote %s to %s", ", ".join(names), output)
