"""From detections to the contents of metrics.json, under any protocol.

To add a metric, put an array with one value for each class beside the protocol's own in `_score`. It then reaches
metrics.json, the printed tables and every logger. `matches.match` tells which detection found which object.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from fpn_det.evaluation.metrics.coco import PerClassMetrics, coco_metrics
from fpn_det.evaluation.metrics.truth import count_objects, ignore_unmasked, is_required
from fpn_det.evaluation.metrics.voc import voc_ap
from fpn_det.inference.instances import SplitInstances
from fpn_det.records import Split
from fpn_det.schema.evaluation import EvalSettings

Metrics = dict[str, Any]


def score(split: Split, predictions: SplitInstances, settings: EvalSettings) -> Metrics:
    """Compute the metrics, from 0 to 1. A class without ground truth gets None, and is left out of the means."""
    metrics = _score(split, predictions, settings)
    if not split.sets:
        return metrics
    settings = replace(settings, max_detections=metrics["max_detections"])
    per_set = {name: _score(*part, settings) for name, part in _by_set(split, predictions)}
    for own in per_set.values():
        for part in filter(None, (own, own.get("segm"))):
            part["per_class"] = {name: row for name, row in part["per_class"].items() if row["objects"]}
    return metrics | {"per_set": per_set}


def _by_set(split: Split, predictions: SplitInstances) -> Iterator[tuple[str, tuple[Split, SplitInstances]]]:
    order = predictions.images.argsort(kind="stable")
    ends = np.bincount(predictions.images, minlength=len(split)).cumsum()
    rows = np.split(order, ends[:-1])
    for name, images in split.sets.items():
        found = predictions[np.concatenate([rows[image] for image in images])]
        yield name, (split.select(images), replace(found, images=images.searchsorted(found.images)))


def _score(split: Split, predictions: SplitInstances, settings: EvalSettings) -> Metrics:
    if settings.protocol == "coco":
        cap = settings.max_detections or split.detection_cap
        figures = coco_metrics(split, predictions, cap, settings.scorer)
    else:
        cap = None
        figures = {"AP50": voc_ap(split, predictions, eleven_points=settings.protocol == "voc07")}

    about = {"protocol": settings.protocol, "max_detections": cap, "split": split.name, "images": len(split)}
    if split.federated:
        about["federated" if split.is_lvis else "partly_labelled"] = True
    metrics = _overall(figures) | about | {"per_class": _per_class(figures, split)}
    if predictions.rles is None:
        return metrics
    if cap is None:
        return metrics | {"segm_skipped": "the VOC protocols evaluate only boxes, so use eval.protocol=coco for masks"}
    if split.objects.masks is None:
        return metrics | {"segm_skipped": f"no object in {split.name} has a mask to compare with"}
    unmasked = int((is_required(split.objects) & ~split.objects.masks.given).sum())
    split = ignore_unmasked(split)
    figures = coco_metrics(split, predictions, cap, settings.scorer, masks=True)
    segm = _overall(figures) | {"objects_without_masks": unmasked, "per_class": _per_class(figures, split)}
    return metrics | {"segm": segm}


def primary_metric(metrics: Metrics) -> str:
    """The key of the main metric by which the protocol ranks detectors."""
    return "AP" if metrics["protocol"] == "coco" else "AP50"


def primary_score(metrics: Metrics) -> float | None:
    """The value that chooses the best checkpoint: the main metric, averaged with that of the masks if there is one."""
    parts = [metrics[primary_metric(metrics)], metrics.get("segm", {}).get("AP")]
    return None if parts[0] is None else fmean(part for part in parts if part is not None)


def flatten_metrics(metrics: Metrics) -> dict[str, float | None]:
    """The overall metrics, with `segm_` before those of the masks."""
    parts = ("", metrics), ("segm_", metrics.get("segm", {}))
    return {start + key: part[key] for start, part in parts for key in metric_names(part)}


def metric_names(metrics: Metrics) -> list[str]:
    """The names of the metrics: every per-class value except the number of objects."""
    row: Metrics = next(iter(metrics.get("per_class", {}).values()), {})
    return [key for key in row if key != "objects"]


def _overall(figures: PerClassMetrics) -> Metrics:
    return {key: _mean(values.tolist()) for key, values in figures.items()}


def _per_class(figures: PerClassMetrics, split: Split) -> Metrics:
    return {
        name: {key: _mean([values[label]]) for key, values in figures.items()} | {"objects": int(count)}
        for label, (name, count) in enumerate(zip(split.classes.names, count_objects(split), strict=True))
    }


def _mean(values: list[float]) -> float | None:
    known = [value for value in values if not math.isnan(value)]
    # The sum is exact, so the order of the classes cannot matter. Rounding undoes the scorers' epsilon: perfect is 1.
    return round(fmean(known), 14) if known else None
