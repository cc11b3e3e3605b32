"""Evaluating a detector on a split."""

from dataclasses import replace
from itertools import chain

import numpy as np

from fpn_det.distributed import gather, on_first, rank, world_size
from fpn_det.drawing import Picture, draw_boxes, sheet
from fpn_det.evaluation.analysis.report import Evaluation
from fpn_det.evaluation.analysis.tracing import follow
from fpn_det.evaluation.metrics.proposals import ProposalRecall
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.geometry.pairs import select
from fpn_det.inference.detector import Detector
from fpn_det.inference.runtimes.torch_network import TorchNetwork
from fpn_det.inference.sources import read_pixels
from fpn_det.masks.rle import decode, encode
from fpn_det.progress import track
from fpn_det.records import Classes, Predictions, Rles, Split
from fpn_det.schema.evaluation import EvalSettings
from fpn_det.schema.model import InputSettings

SAMPLES, SAMPLE_SIDE, SAMPLE_THRESHOLD = 9, 512, 0.5


def evaluate_split(detector: Detector, split: Split, settings: EvalSettings, trace: bool = False) -> Evaluation:
    """Detect and score. Every process must call this: each takes a share of the images, and all get the result.

    `trace` also follows each object through the network, where that is a torch model making one pass over an image.
    """
    is_torch, model = isinstance(detector.network, TorchNetwork), detector.model_settings
    with_recall = is_torch and (settings.proposals or model.proposals_only)
    trace = trace and is_torch and detector.is_plain
    if isinstance(detector.network, TorchNetwork):
        detector.network.tracing = trace

    # In order of shape, so that neighbours can share a batch.
    share = np.argsort(split.sizes[:, 0] / split.sizes[:, 1], kind="stable")[rank() :: world_size()].tolist()
    results = track(detector.stream(split[index] for index in share), f"Evaluating {split.name}", len(share))
    found, recall = {}, ProposalRecall()
    for index, result in zip(share, results, strict=True):
        progress = result.trace and follow(split[index], result.trace, model)
        rles = [encode(patch, *result.size) for patch in result.patches()]
        found[index] = result.boxes, result.scores, result.labels, rles, progress
        if with_recall:
            recall.add(result.proposals.astype(np.float64), split[index].objects)

    shares, recalls = zip(*gather((found, recall)), strict=True)
    found = {index: columns for share in shares for index, columns in share.items()}
    boxes, scores, labels, masks, followed = zip(*(found[index] for index in range(len(split))), strict=True)
    images = np.repeat(np.arange(len(split)), list(map(len, scores)))
    joined = Predictions(images, np.vstack(boxes, dtype=float), np.hstack(scores, dtype=float), np.hstack(labels))
    if model.has_masks:
        joined = replace(joined, masks=Rles.of(chain(*masks)))
    predictions = _match_classes(joined, detector.classes, split)

    metrics = on_first(lambda: score(split, predictions, settings))
    if with_recall:
        metrics["proposals"] = sum(recalls, ProposalRecall()).figures() | {"max_proposals": model.max_proposals}
    whole = all(progress is not None for progress in followed)  # a vast image is cut into tiles unasked
    return Evaluation(metrics, predictions, np.concatenate(followed) if whole else None)


def _match_classes(predictions: Predictions, own: Classes, split: Split) -> Predictions:
    """Relabel by name. A class that the data lacks, or `data.classes` leaves out, has nothing to be judged by."""
    judged = {*split.category_labels.values(), *np.unique(split.objects.labels).tolist()}
    places = {name: label for label, name in enumerate(split.classes.names) if label in judged}
    labels = np.array([places.get(name, -1) for name in own.names])[predictions.labels]
    return select(replace(predictions, labels=labels), labels >= 0)


def draw_samples(split: Split, predictions: Predictions, settings: InputSettings) -> Picture:
    """A sheet of the confident detections on a few images, spread over the split and the same ones each time."""
    # A model early in its training is sure of nothing, and its pictures would be bare.
    threshold = min(SAMPLE_THRESHOLD, 0.8 * predictions.scores.max(initial=0))
    pictures = []
    for index in np.linspace(0, len(split) - 1, min(SAMPLES, len(split))).round().astype(int):
        shown = select(predictions, (predictions.images == index) & (predictions.scores >= threshold))
        image = read_pixels(split[index], settings)
        names, masks = split.classes.names, (decode(rle, len(image)) for rle in shown.masks or ())
        pictures.append(draw_boxes(image, shown.boxes, shown.labels, names, shown.scores, SAMPLE_SIDE, masks))
    return sheet(pictures, SAMPLE_SIDE)
