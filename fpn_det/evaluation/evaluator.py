"""Evaluating a detector on a split."""

from dataclasses import replace

import numpy as np

from fpn_det.data.images import to_pixels
from fpn_det.distributed import gather, on_first, rank, world_size
from fpn_det.drawing import Picture, draw_boxes, sheet
from fpn_det.evaluation.analysis.report import Evaluation
from fpn_det.evaluation.analysis.tracing import follow, traced
from fpn_det.evaluation.metrics.proposals import ProposalRecall
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.inference.detector import Detector
from fpn_det.inference.instances import SplitInstances
from fpn_det.inference.runtimes.torch_network import TorchNetwork
from fpn_det.masks.rle import decode
from fpn_det.progress import track
from fpn_det.records import Classes, Split
from fpn_det.schema.evaluation import EvalSettings
from fpn_det.schema.input import InputSettings

SAMPLES = 9
SAMPLE_SIDE = 512
SAMPLE_THRESHOLD = 0.5


def evaluate_split(detector: Detector, split: Split, settings: EvalSettings, trace: bool = False) -> Evaluation:
    """Detect and score. Every process must call this: each takes a share of the images, and all get the result.

    `trace` also follows each object through the network, where that is a torch model making one pass over an image.
    """
    model = detector.model_settings
    is_torch = isinstance(detector.network, TorchNetwork)
    with_recall = is_torch and (settings.proposals or model.proposals_only)
    if isinstance(detector.network, TorchNetwork):
        detector.network.observer = traced if trace and detector.is_single_pass else None

    # In order of shape, so that neighbours can share a batch.
    share = np.argsort(split.sizes[:, 0] / split.sizes[:, 1], kind="stable")[rank() :: world_size()].tolist()
    results = track(detector.stream(split[index] for index in share), f"Evaluating {split.name}", len(share))
    found: dict[int, SplitInstances] = {}
    progress: dict[int, np.ndarray] = {}
    recall = ProposalRecall()
    for index, result in zip(share, results, strict=True):
        found[index] = SplitInstances.from_image(result, index)
        if result.observation is not None:
            progress[index] = follow(split[index], result.observation, model)
        if with_recall:
            recall.add(result.proposals.astype(np.float64), split[index].objects)

    predictions = _match_classes(SplitInstances.concatenate(_gather_in_order(found)), detector.classes, split)
    followed = _gather_in_order(progress)
    recalls = gather(recall)

    metrics = on_first(lambda: score(split, predictions, settings))
    if with_recall:
        metrics["proposals"] = sum(recalls, ProposalRecall()).figures() | {"max_proposals": model.max_proposals}
    all_followed = len(followed) == len(split)  # a huge image is cut into tiles automatically
    return Evaluation(metrics, predictions, np.concatenate(followed) if all_followed else None)


def _gather_in_order[T](by_image: dict[int, T]) -> list[T]:
    """Every process's values, in the order of the split's images."""
    joined = {index: value for share in gather(by_image) for index, value in share.items()}
    return [joined[index] for index in sorted(joined)]


def _match_classes(predictions: SplitInstances, own: Classes, split: Split) -> SplitInstances:
    """Relabel by name. A class that the data lacks, or that `data.classes` leaves out, cannot be evaluated."""
    judged = {*split.category_labels.values(), *np.unique(split.objects.labels).tolist()}
    places = {name: label for label, name in enumerate(split.classes.names) if label in judged}
    labels = np.array([places.get(name, -1) for name in own.names])[predictions.labels]
    return replace(predictions, labels=labels)[labels >= 0]


def draw_samples(split: Split, predictions: SplitInstances, settings: InputSettings) -> Picture:
    """A sheet of the confident detections on a few images, spread over the split and the same ones each time."""
    # Early in training a model has no confident detections, and its pictures would be empty.
    threshold = min(SAMPLE_THRESHOLD, 0.8 * predictions.scores.max(initial=0))
    pictures = []
    for index in np.linspace(0, len(split) - 1, min(SAMPLES, len(split))).round().astype(int):
        shown = predictions[(predictions.images == index) & (predictions.scores >= threshold)]
        image = to_pixels(split[index], settings)
        names = split.classes.names
        masks = (decode(rle, len(image)) for rle in shown.rles or ())
        pictures.append(draw_boxes(image, shown.boxes, shown.labels, names, shown.scores, SAMPLE_SIDE, masks))
    return sheet(pictures, SAMPLE_SIDE)
