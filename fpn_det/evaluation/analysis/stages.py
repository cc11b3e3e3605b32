"""The stage that lost each object that was not found, and the setting that would help there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from fpn_det.evaluation.analysis.mistakes import NONE, Mistakes, Outcome
from fpn_det.evaluation.metrics.proposals import AREAS
from fpn_det.geometry.pairs import Rows
from fpn_det.schema import Settings
from fpn_det.schema.model import LARGEST_SIDE, ModelSettings

# Of each object: its stage, its side and pyramid level in the network, the score of the best box that fits it, and
# the cap that would have kept it.
PROGRESS = np.dtype([("stage", np.int8), ("side", np.float32), ("level", np.int8), ("score", float), ("cap", np.int32)])
SIZES = "small", "medium", "large"
ENLARGEMENT = 1.5


class Stage(IntEnum):
    NO_PROPOSAL = auto()
    PROPOSAL_CAP = auto()
    NO_ANCHOR = auto()
    CLASSIFIER = auto()
    CANDIDATE_CAP = auto()
    NMS = auto()
    DETECTION_CAP = auto()
    UNSEEN = auto()  # any of the above, where only the detections are known
    THRESHOLD = auto()


class Route(NamedTuple):
    """A detector's stages in the order that a box passes them, and the pyramid levels among which it shares objects."""

    stages: list[Stage]
    levels: Sequence[int] = ()  # none where the network was not traced
    level_is: str = ""


def _route(model: ModelSettings) -> Route:
    last = [Stage.NMS, Stage.DETECTION_CAP]
    if model.has_rpn:
        first = [Stage.NO_PROPOSAL, Stage.PROPOSAL_CAP, Stage.CLASSIFIER]
        return Route(first + last, model.neck.pooled_levels, "the one that the object would be pooled from")
    first = [Stage.NO_ANCHOR, Stage.CLASSIFIER, Stage.CANDIDATE_CAP]
    return Route(first + last, model.neck.levels, "the one with the anchor that is most like the object")


TITLES = {
    Stage.NO_PROPOSAL: "No proposal",
    Stage.PROPOSAL_CAP: "Cap on proposals",
    Stage.NO_ANCHOR: "No fitting anchor",
    Stage.CLASSIFIER: "Classifier",
    Stage.CANDIDATE_CAP: "Cap on candidates",
    Stage.NMS: "NMS",
    Stage.DETECTION_CAP: "Cap on detections",
    Stage.UNSEEN: "Not detected at any score",
    Stage.THRESHOLD: "Score threshold",
}


class Advice(NamedTuple):
    text: str
    overrides: Sequence[str] = ()  # to try with `eval`


class Row(NamedTuple):
    stage: Stage
    total: int
    groups: list[int]  # in the order of `LostObjects.groups`
    advice: Advice | None


@dataclass(frozen=True)
class LostObjects:
    groups: dict[str, int]  # the objects to find, by size and then by pyramid level
    rows: list[Row]
    stages: Rows  # of each of the split's objects; NONE for those that were found or need not be
    route: Route


def find_lost_objects(
    mistakes: Mistakes, thresholds: Sequence[float], progress: np.ndarray | None, settings: Settings
) -> LostObjects:
    matches, truth = mistakes.matches, mistakes.matches.split.objects
    wanted = mistakes.objects[mistakes.objects != NONE]
    lost = mistakes.objects[(mistakes.objects != NONE) & (mistakes.outcomes != Outcome.CORRECT)]
    stages = np.full(len(truth), NONE)
    stages[lost] = Stage.UNSEEN if progress is None else progress["stage"][lost]
    stages[np.intersect1d(lost, matches.claimed[matches.hit[0]])] = Stage.THRESHOLD

    sizes = np.searchsorted([AREAS["s"][1], AREAS["m"][1]], truth.areas[wanted])
    groups = {name: wanted[sizes == size] for size, name in enumerate(SIZES)}
    route = Route([Stage.UNSEEN])
    if progress is not None:
        route = _route(settings.model)
        groups |= {f"P{k}": wanted[progress["level"][wanted] == k] for k in route.levels}
    rows = []
    for stage in (*route.stages, Stage.THRESHOLD):
        here = np.flatnonzero(stages == stage)
        if not len(here):
            advice = None
        elif progress is None or stage == Stage.THRESHOLD:
            advice = _advise_on_output(stage, len(here), mistakes)
        else:
            sure = int((progress["score"][here] >= np.array(thresholds)[truth.labels[here]]).sum())
            advice = _advise(stage, progress[here], sure, settings)
        rows.append(Row(stage, len(here), [int((stages[rows] == stage).sum()) for rows in groups.values()], advice))
    return LostObjects({name: len(rows) for name, rows in groups.items()}, rows, stages, route)


def _advise_on_output(stage: Stage, count: int, mistakes: Mistakes) -> Advice:
    if stage == Stage.UNSEEN:
        return Advice("No detection of the right class is left to fit these, so no threshold brings them back.")
    correct, objects = mistakes.total.correct, mistakes.total.objects
    return Advice(
        "These were detected, but scored below their class's threshold. Lower thresholds would raise recall from "
        f"{correct / objects:.2f} to as much as {(correct + count) / objects:.2f}, and let in more false alarms.",
        [f"eval.target_recall={math.ceil((correct + count / 2) / objects * 100) / 100:g}"],
    )


def _advise(stage: Stage, lost: np.ndarray, sure: int, settings: Settings) -> Advice:
    model, passing = settings.model, f"{sure:,} of them scored enough to pass their class's threshold"
    if stage == Stage.NO_PROPOSAL:
        return _advise_on_anchors("No box of the RPN fitted these.", lost, settings)
    if stage == Stage.NO_ANCHOR:
        return _advise_on_anchors("No anchor's box fitted these, at any score.", lost, settings)
    if stage == Stage.CANDIDATE_CAP:
        return Advice(
            f"A box fitted these and scored above {model.detect.score_threshold:g}, but was not among its level's best "
            f"{model.retina.candidates:,}. More candidates take more time, and must still survive NMS.",
            [f"model.retina.candidates={_enough(lost)}"],
        )
    if stage == Stage.PROPOSAL_CAP:
        return Advice(
            f"The RPN had a box for these, but not among the {model.rpn.test_proposals:,} that it passes on. More "
            "proposals take more time, and the classifier must still accept them.",
            [f"model.rpn.test_proposals={_enough(lost)}"],
        )
    if stage == Stage.CLASSIFIER:
        floor = model.detect.score_threshold
        return Advice(
            f"A box fitted these, but the head scored their class too low{' or moved it away' * model.has_rpn}. The "
            f"cure is in training: more steps, or more examples of these classes. A floor below {floor:g} adds only a "
            "little AP.",
            [f"model.detect.score_threshold={floor / 5:g}"] if floor else [],
        )
    if stage == Stage.NMS:
        return Advice(
            "A box fitted these, but gave way to a surer one that overlaps it: a neighbour's, or a looser one. "
            f"{passing}. Milder NMS keeps more of them, and more duplicates.",
            [f"model.detect.nms_iou={min(model.detect.nms_iou + 0.1, 1):g}"] if model.detect.nms_iou < 1 else [],
        )
    return Advice(
        f"These were detected, but not among their image's best {model.detect.max_detections:,}. {passing}.",
        [f"model.detect.max_detections={_enough(lost)}"],
    )


def _advise_on_anchors(fault: str, lost: np.ndarray, settings: Settings) -> Advice:
    smallest = min(min(level) for level in settings.model.anchors.sizes)
    tiny = int((lost["side"] < smallest).sum())
    facts = f"{fault} Below the smallest anchor ({smallest:g} px) once resized: {tiny:,} of them."
    if 2 * tiny < len(lost):
        return Advice(f"{facts} For the others, train longer, with the model.anchors that the check command suggests.")
    sides = {"test_side": settings.input.inference_side, "max_side": settings.input.max_side}
    return Advice(
        f"{facts} A larger input helps, most of all when input.short_sides is raised in training too. For large "
        "images, train with input.tile.",
        [f"input.{key}={min(round(side * ENLARGEMENT), LARGEST_SIDE)}" for key, side in sides.items()],
    )


def _enough(lost: np.ndarray) -> int:
    """A round cap that keeps them all."""
    return math.ceil(int(lost["cap"].max()) / 50) * 50
