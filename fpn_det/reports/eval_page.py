"""The HTML page of the evaluation report."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpn_det.evaluation.analysis.examples import SUSPECTS, pick_examples
from fpn_det.evaluation.analysis.mistakes import CONFIDENT, DOUBTFUL, ERRORS, LOOSE_IOU, NEAR_IOU, Mistakes, Tally
from fpn_det.evaluation.analysis.report import Report
from fpn_det.evaluation.analysis.stages import TITLES
from fpn_det.evaluation.metrics.bootstrap import FEWEST_IMAGES
from fpn_det.evaluation.metrics.matches import Matches
from fpn_det.evaluation.summary import PRECISIONS, RECALLS, describe_protocol, set_rows
from fpn_det.reports.pages import render

MOST_ROWS, MOST_PLOTTED = 2000, 100  # classes in the table, and in the curves and the matrix
CURVE_POINTS, CURVE_MARKS = 50, 10
STRICT = 5  # the index of IoU 0.75 among the IoU thresholds
WEAK_AP50 = 0.4
LAGGING_MASKS = 0.75  # of the boxes' AP50
NOT_REPEATED = ("output=", "eval.compare=", "eval.store_", "eval.corrections=", "eval.apply_corrections=")


class Curve(NamedTuple):
    line: str  # an SVG path in a square of 100
    marks: list[tuple[float, float, float]]  # recall, precision and score


class Matrix(NamedTuple):
    names: list[str]
    cells: list[list[int]]  # [true class, detected class]
    tallies: list[Tally]


def render_page(report: Report, arguments: Sequence[str], output: Path, storing: str | None) -> str:
    """Render the page.

    `arguments` are the command's overrides, which the page's commands repeat. `storing` is the override that stores the
    thresholds.
    """
    matches = report.mistakes.matches
    names = report.split.classes.names
    busy = np.array([(tally.objects, tally.detections) for tally in report.mistakes.by_class]).reshape(-1, 2)
    commonest = [label for label in np.lexsort(-busy.T[::-1]).tolist() if busy[label].any()]
    plotted = commonest[:MOST_PLOTTED]

    def command(*overrides: str) -> str:
        replaced = tuple(text.partition("=")[0] + "=" for text in overrides)
        replaced += ("eval.target_",) * any(text.startswith("eval.target_") for text in overrides)
        kept = [text for text in arguments if not text.lstrip("+").startswith(NOT_REPEATED + replaced)]
        return shlex.join(["fpn-det", "eval", str(report.source), *kept, *overrides])

    def trial(overrides: Sequence[str]) -> str:
        """The command that compares a changed setting with this run's detections, in a folder of its own."""
        if overrides[0].startswith("eval."):
            return command(*overrides)
        return command(*overrides, f"eval.compare={output / 'predictions.json'}", f"output={output / 'trial'}")

    levels = [0, STRICT] if len(matches.hit) > 1 else [0]
    return render(
        "reports/eval_page.html",
        report=report,
        names=names,
        protocol=describe_protocol(report.metrics),
        figures=[key for key in PRECISIONS + RECALLS if key in report.metrics],
        set_rows=set_rows(report.metrics) if "per_set" in report.metrics else [],
        listed=commonest[:MOST_ROWS],
        idle=[name for name, counts in zip(names, busy, strict=True) if not counts.any()],
        unlisted=max(len(commonest) - MOST_ROWS, 0),
        curves={k: [_curve(matches, k, level) for level in levels] for k in plotted if matches.objects[k]},
        matrix=_matrix(report.mistakes, plotted, commonest[MOST_PLOTTED:]),
        examples=pick_examples(report),
        errors=[error.key for error in ERRORS],
        suspects_key=SUSPECTS,
        stage_titles=TITLES,
        command=command,
        trial=trial,
        storing=storing,
        limits={
            "loose": LOOSE_IOU,
            "near": NEAR_IOU,
            "images": FEWEST_IMAGES,
            "plotted": MOST_PLOTTED,
            "weak": WEAK_AP50,
            "lagging": LAGGING_MASKS,
            "confident": CONFIDENT,
            "doubtful": DOUBTFUL,
        },
    )


def _curve(matches: Matches, label: int, level: int) -> Curve:
    """The raw precision at each true positive, not interpolated, so that the chosen threshold lies on the line."""
    scores, hits = matches.curve(label, level)
    at = np.flatnonzero(np.diff(hits, prepend=0))
    points = np.column_stack([hits[at] / matches.objects[label], hits[at] / (at + 1), scores[at]])

    def thinned(count: int) -> list[Any]:
        return points[np.linspace(0, len(at) - 1, min(count, len(at))).round().astype(int)].tolist()

    line = [(0, points[0, 1]), *(point[:2] for point in thinned(CURVE_POINTS)), (points[-1, 0], 0)] if len(at) else []
    path = "L".join(f"{100 * recall:.1f} {100 - 100 * precision:.1f}" for recall, precision in line)
    return Curve(path and f"M{path}", thinned(CURVE_MARKS))


def _matrix(mistakes: Mistakes, shown: list[int], others: list[int]) -> Matrix:
    """The rarest classes share the last row and column, so that every object still has its cell."""
    names = [mistakes.matches.split.classes.names[label] for label in shown]
    groups = [[label] for label in shown]
    if others:
        names.append("all others")
        groups.append(others)
    place = {label: index for index, group in enumerate(groups) for label in group}
    tallies = [Tally(*np.sum([mistakes.by_class[label] for label in group], 0).tolist()) for group in groups]
    counts = Counter({(index, index): tally.correct for index, tally in enumerate(tallies)})
    for (true, detected), count in mistakes.confusions.items():
        counts[place[true], place[detected]] += count
    return Matrix(names, [[counts[row, column] for column in range(len(names))] for row in range(len(names))], tallies)
