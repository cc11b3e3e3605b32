"""The stage that lost each object that was not found, and the setting that would help there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fpn_det.evaluation.analysis.mistakes import NONE, Mistakes, Outcome
from fpn_det.evaluation.metrics.proposals import AREAS
from fpn_det.geometry.pairs import Rows
from fpn_det.schema import Settings
from fpn_det.schema.input import LARGEST_SIDE

if TYPE_CHECKING:
    from fpn_det.models.spec import DetectorSpec

# Of each object: its stage, its side and pyramid level in the network, the score of the best box that fits it, and
# the cap that would have kept it.
PROGRESS = np.dtype([("stage", np.int8), ("side", np.float32), ("level", np.int8), ("score", float), ("cap", np.int32)])
SIZES = "small", "medium", "large"
ENLARGEMENT = 1.5


class Stage(IntEnum):
    NO_PROPOSAL = auto()
    PROPOSAL_CAP = auto()
    NO_ANCHOR = auto()
    NO_BOX = auto()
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


def no_box_stage(spec: "DetectorSpec") -> Stage:
    """Where an object is lost that none of the detector's boxes fits."""
    if spec.proposals:
        return Stage.NO_PROPOSAL
    return Stage.NO_ANCHOR if spec.anchors and spec.candidates else Stage.NO_BOX


def _route(spec: "DetectorSpec") -> Route:
    stages = [no_box_stage(spec)]
    if spec.proposals:
        stages += [Stage.PROPOSAL_CAP, Stage.CLASSIFIER]
    if spec.candidates:
        stages += [Stage.CLASSIFIER, Stage.CANDIDATE_CAP]
    level_is = "the one with the anchor that is most like the object"
    if spec.by_size:
        level_is = f"the one that the object would be {spec.by_size.verb}"
    return Route([*stages, Stage.NMS, Stage.DETECTION_CAP], spec.levels, level_is)


TITLES = {
    Stage.NO_PROPOSAL: "No proposal",
    Stage.PROPOSAL_CAP: "Cap on proposals",
    Stage.NO_ANCHOR: "No fitting anchor",
    Stage.NO_BOX: "No fitting box",
    Stage.CLASSIFIER: "Classifier",
    Stage.CANDIDATE_CAP: "Cap on candidates",
    Stage.NMS: "NMS",
    Stage.DETECTION_CAP: "Cap on detections",
    Stage.UNSEEN: "Not detected at any score",
    Stage.THRESHOLD: "Score threshold",
}
NO_BOX_FAULTS = {
    Stage.NO_PROPOSAL: "No box of the RPN fitted these.",
    Stage.NO_ANCHOR: "No anchor's box fitted these, at any score.",
    Stage.NO_BOX: "None of the head's boxes fitted these.",
}


class Advice(NamedTuple):
    text: str
    overrides: Sequence[str] = ()  # to try with `eval`


class StageRow(NamedTuple):
    stage: Stage
    total: int
    groups: list[int]  # in the order of `LostObjects.groups`
    advice: Advice | None


@dataclass(frozen=True)
class LostObjects:
    groups: dict[str, int]  # the objects to find, by size and then by pyramid level
    rows: list[StageRow]
    stages: Rows  # of each of the split's objects; NONE for those that were found or need not be
    route: Route


def find_lost_objects(
    mistakes: Mistakes, thresholds: Sequence[float], progress: np.ndarray | None, settings: Settings
) -> LostObjects:
    matches = mistakes.matches
    truth = mistakes.matches.split.objects
    wanted = mistakes.objects[mistakes.objects != NONE]
    lost = mistakes.objects[(mistakes.objects != NONE) & (mistakes.outcomes != Outcome.CORRECT)]
    stages = np.full(len(truth), NONE)
    stages[lost] = Stage.UNSEEN if progress is None else progress["stage"][lost]
    stages[np.intersect1d(lost, matches.claimed[matches.hit[0]])] = Stage.THRESHOLD

    sizes = np.searchsorted([AREAS["s"][1], AREAS["m"][1]], truth.areas[wanted])
    groups = {name: wanted[sizes == size] for size, name in enumerate(SIZES)}
    route = Route([Stage.UNSEEN])
    if progress is not None:
        from fpn_det.models.build import spec_of  # it imports torch, which only a traced model has needed

        spec = spec_of(settings.model)
        route = _route(spec)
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
            advice = _advise(stage, progress[here], sure, settings, spec)
        counts = [int((stages[members] == stage).sum()) for members in groups.values()]
        rows.append(StageRow(stage, len(here), counts, advice))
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


def _advise(stage: Stage, lost: np.ndarray, sure: int, settings: Settings, spec: "DetectorSpec") -> Advice:
    model = settings.model
    passing = f"{sure:,} of them scored enough to pass their class's threshold"
    if stage in NO_BOX_FAULTS:
        return _advise_on_sizes(NO_BOX_FAULTS[stage], lost, settings, spec)
    if stage == Stage.CANDIDATE_CAP and spec.candidates:
        return Advice(
            f"A box fitted these and scored above {model.detect.score_threshold:g}, but was not among its level's best "
            f"{spec.candidates.value:,}. More candidates take more time, and must still survive NMS.",
            [f"{spec.candidates.key}={_enough(lost)}"],
        )
    if stage == Stage.PROPOSAL_CAP and spec.proposals:
        return Advice(
            f"The RPN had a box for these, but not among the {spec.proposals.value:,} that it passes on. More "
            "proposals take more time, and the classifier must still accept them.",
            [f"{spec.proposals.key}={_enough(lost)}"],
        )
    if stage == Stage.CLASSIFIER:
        floor = model.detect.score_threshold
        fault = "scored their class too low or moved it away" if spec.proposals else "scored their class too low"
        return Advice(
            f"A box fitted these, but the head {fault}. The "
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


def _advise_on_sizes(fault: str, lost: np.ndarray, settings: Settings, spec: "DetectorSpec") -> Advice:
    if spec.anchors:
        smallest = min(min(level) for level in spec.anchors.sizes)
        limit = "the smallest anchor"
        cure = "train longer, with the model.anchors that the check command suggests"
    else:
        smallest = 2 * 2 ** spec.levels[0]
        limit = "two cells of the finest level"
        cure = "train longer"
    tiny = int((lost["side"] < smallest).sum())
    facts = f"{fault} Below {limit} ({smallest:g} px) once resized: {tiny:,} of them."
    if 2 * tiny < len(lost):
        return Advice(f"{facts} For the others, {cure}.")
    sides = {"test_side": settings.input.inference_side, "max_side": settings.input.max_side}
    return Advice(
        f"{facts} A larger input helps, most of all when input.short_sides is raised in training too. For large "
        "images, train with input.tile.",
        [f"input.{key}={min(round(side * ENLARGEMENT), LARGEST_SIDE)}" for key, side in sides.items()],
    )


def _enough(lost: np.ndarray) -> int:
    """A round cap that keeps them all."""
    return math.ceil(int(lost["cap"].max()) / 50) * 50
