"""Bootstrap confidence intervals: how much AP would vary on other images of the same kind.

A resample draws the split's images with replacement, which gives each image a weight. Matches stay as they are, so AP
follows from running sums of those weights.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.evaluation.metrics.matches import Flags, Matches
from fpn_det.evaluation.metrics.truth import is_required
from fpn_det.geometry.pairs import Rows
from fpn_det.records import Split

Floats = NDArray[np.float64]
Weights = NDArray[np.uint8]  # [images, resamples]

RESAMPLES = 100, 1000  # for large and for small splits
RESAMPLED_OBJECTS = 1_000_000  # which sets the number in between
FEWEST_IMAGES = 5  # with fewer, resamples say too little about other images
Z_95 = 1.96
BLOCK = 2**22  # weights in memory at a time
RECALL_POINTS = {"coco": np.linspace(0, 1, 101), "voc07": np.arange(11) / 10}


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def draw_weights(split: Split, seed: int) -> Weights:
    count = int(np.clip(RESAMPLED_OBJECTS // max(len(split.objects), len(split)), *RESAMPLES))
    generator = np.random.default_rng(seed)
    images = len(split)
    draws = (np.bincount(generator.integers(images, size=images), minlength=images) for _ in range(count))
    return np.stack([draw.astype(np.uint8) for draw in draws], 1)


def weighted_ap(matches: Matches, weights: Weights) -> Floats:
    """The protocol's AP, [classes, resamples], with NaN where a resample has no object of a class."""
    split = matches.split
    wanted = is_required(split.objects)
    totals = np.zeros((len(split.classes), weights.shape[1]))
    owners = split.owners[wanted]
    labels = split.objects.labels[wanted]
    ap = np.zeros_like(totals)
    for label in np.flatnonzero(matches.objects):
        totals[label] = weights[owners[labels == label]].sum(0)
        rows = np.r_[matches.classes[label]]
        rows = rows[matches.scored[rows]]
        rows = rows[: np.flatnonzero(matches.hit[:, rows].any(0)).max(initial=-1) + 1]  # the rest cannot raise AP
        images = matches.found.images[rows]
        hit = matches.hit[:, rows]
        excused = matches.excused[:, rows]
        step = max(BLOCK // max(len(rows), 1), 1)
        for block in (slice(start, start + step) for start in range(0, weights.shape[1], step)):
            own = weights[images, block].T
            ap[label, block] = _class_ap(own, hit, excused, totals[label, block].clip(1), matches.protocol)
    return np.where(totals > 0, ap, np.nan)


def _class_ap(weights: Weights, hit: Flags, excused: Flags, totals: Floats, protocol: str) -> Floats:
    """[resamples, N] weights of the ranked detections, and their [IoUs, N] outcomes -> [resamples]."""
    seen = weights.cumsum(1, np.int32)
    ap = np.zeros(len(weights))
    for hits, skipped in zip(map(np.flatnonzero, hit), map(np.flatnonzero, excused), strict=True):
        right = weights[:, hits].cumsum(1, np.int32)
        counted = seen[:, hits]
        if len(skipped):
            before = np.pad(weights[:, skipped], ((0, 0), (1, 0))).cumsum(1, np.int32)
            counted -= before[:, skipped.searchsorted(hits)]
        best_from_here = np.maximum.accumulate((right / counted.clip(1))[:, ::-1], 1)[:, ::-1]
        gains = np.diff(_recall_covered(right / totals[:, None], protocol), axis=1, prepend=0)
        ap += (best_from_here * gains).sum(1)
    return ap / len(hit)


def _recall_covered(recall: Floats, protocol: str) -> Floats:
    """The share of the protocol's recall points that each recall reaches."""
    points = RECALL_POINTS.get(protocol)
    if points is None:
        return recall
    nearest = (recall * (len(points) - 1) + 0.5).astype(np.intp)
    return (nearest + (recall >= points[nearest])) / len(points)


def mean_over_classes(ap: Floats) -> Floats:
    known = np.isfinite(ap).sum(0)
    return np.divide(np.nansum(ap, 0), known, out=np.full(len(known), np.nan), where=known > 0)


def labelled_images(split: Split, among: Flags | None = None) -> tuple[int, Rows]:
    """How many images have an object to find: of any class, and of each."""
    wanted = is_required(split.objects) & (True if among is None else among[split.owners])
    groups = np.unique(split.objects.labels[wanted] * len(split) + split.owners[wanted])
    return len(np.unique(groups % len(split))), np.bincount(groups // len(split), minlength=len(split.classes))


def interval(value: float, resampled: Floats, images: int, lowest: float) -> Interval | None:
    """A 95% interval from the resamples' spread. Their percentiles would be too high, as repeated images raise AP."""
    if images < FEWEST_IMAGES:
        return None
    margin = Z_95 * float(np.nanstd(resampled, ddof=1))
    return Interval(value, max(value - margin, lowest), min(value + margin, 1))
