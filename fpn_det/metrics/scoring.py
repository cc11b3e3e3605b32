"""From detections to the contents of metrics.json, under any protocol."""

import math
from statistics import fmean
from typing import Any

from fpn_det.metrics.coco import coco_figures
from fpn_det.metrics.truth import count_objects
from fpn_det.metrics.voc import voc_ap
from fpn_det.records import Predictions, Split
from fpn_det.schema.evaluation import EvalSettings

Metrics = dict[str, Any]


def score(split: Split, predictions: Predictions, settings: EvalSettings) -> Metrics:
    """Figures run from 0 to 1. They are None where there is no ground truth, and such classes are in no mean."""
    if settings.protocol == "coco":
        cap = settings.max_detections or split.detection_cap
        figures = coco_figures(split, predictions, cap, settings.scorer)
    else:
        cap = None
        figures = {"AP50": voc_ap(split, predictions, eleven_points=settings.protocol == "voc07")}

    per_class = {
        name: {key: _mean([values[label]]) for key, values in figures.items()} | {"objects": int(count)}
        for label, (name, count) in enumerate(zip(split.classes.names, count_objects(split), strict=True))
    }
    return {key: _mean(values.tolist()) for key, values in figures.items()} | {
        "protocol": settings.protocol,
        "max_detections": cap,
        "split": split.name,
        "images": len(split),
        "per_class": per_class,
    }


def headline(metrics: Metrics) -> str:
    """The key of the one figure by which the protocol ranks detectors."""
    return "AP" if metrics["protocol"] == "coco" else "AP50"


def _mean(values: list[float]) -> float | None:
    known = [value for value in values if not math.isnan(value)]
    # The sum is exact, so the order of the classes cannot matter. Rounding undoes the scorers' epsilon: perfect is 1.
    return round(fmean(known), 14) if known else None
