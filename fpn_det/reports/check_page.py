"""The HTML page of the data check."""

from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.verify.problems import SEVERITIES, Problem
from fpn_det.data_check.fit import COVERED_IOU, Fit
from fpn_det.data_check.report import Report
from fpn_det.drawing import colour
from fpn_det.reports.pages import render

EXAMPLES = 100  # of each kind of problem
MOST_CLASSES = 2000
LEAK = "duplicate_across_splits"


class Bar(NamedTuple):
    label: str
    total: int
    marked: int = 0  # how many of those have a problem


def render_page(report: Report) -> str:
    groups: dict[tuple[str, str], list[Problem]] = defaultdict(list)
    for problem in sorted(report.problems, key=lambda problem: SEVERITIES.index(problem.severity)):
        groups[problem.severity, problem.kind].append(problem)
    return render(
        "reports/check_page.html",
        report=report,
        groups=groups,
        leaks=[problem for problem in report.problems if problem.kind == LEAK],
        classes=_class_rows(report),
        charts=report.fit and _charts(report.fit),
        examples=EXAMPLES,
        covered_iou=COVERED_IOU,
    )


def _class_rows(report: Report) -> list[dict[str, Any]]:
    names = report.dataset.classes.names
    counts = [np.bincount(s.objects.labels[s.usable], minlength=len(names)) for s in report.dataset.splits.values()]
    totals = sum(counts, np.zeros(len(names)))
    return [
        {
            "name": names[label],
            "colour": "#{:02x}{:02x}{:02x}".format(*colour(label)),
            "counts": [int(column[label]) for column in counts],
            "share": totals[label] / max(totals.max(), 1),
        }
        for label in np.argsort(-totals, kind="stable")[:MOST_CLASSES].tolist()
    ]


def _charts(fit: Fit) -> dict[str, list[Bar]]:
    sides = fit.objects.sides
    size_edges = [0, *(2**power for power in range(2, 11))]
    iou_edges = [0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]
    crowd_edges = [0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
    spec = fit.spec
    spans = _ranges([0, *spec.by_size.bounds]) if spec.by_size else [f"stride {2**level}" for level in spec.levels]
    charts = {
        "sizes": _histogram(sides, size_edges, fit.objects.tiny),
        "levels": [
            Bar(f"P{level}: {label} px", int((fit.levels == level).sum()))
            for level, label in zip(spec.levels, spans, strict=True)
        ],
        "crowding": _histogram(fit.per_image, crowd_edges, fit.per_image > fit.summary()["max_detections"], whole=True),
    }
    if fit.anchor_iou is not None:
        charts["anchors"] = _histogram(fit.anchor_iou, iou_edges, fit.anchor_iou < COVERED_IOU)
    return charts


def _histogram(values: NDArray[Any], edges: list[Any], marked: NDArray[np.bool_], whole: bool = False) -> list[Bar]:
    """Bars up to the last one that holds anything."""
    bins = np.digitize(values, edges) - 1
    totals = np.bincount(bins)
    columns = _ranges(edges, whole), totals.tolist(), np.bincount(bins[marked], minlength=len(totals)).tolist()
    return list(map(Bar, *columns))


def _ranges(edges: list[Any], whole: bool = False) -> list[str]:
    ends = [(low, high - whole) for low, high in pairwise(edges)]
    return [*(f"{low:g}" if low == high else f"{low:g}–{high:g}" for low, high in ends), f"≥ {edges[-1]:g}"]
