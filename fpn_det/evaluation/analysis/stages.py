"""Find the stage at which each missed object was lost, and suggest a setting that would help."""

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

# For each object: its stage, its side and pyramid level in the network, the score of the best box that matches it, and
# the limit that would have kept it.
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
    """The stage at which an object is lost if none of the detector's boxes matches it."""
    if spec.proposals:
        return Stage.NO_PROPOSAL
    return Stage.NO_ANCHOR if spec.anchors and spec.candidates else Stage.NO_BOX


def _route(spec: "DetectorSpec") -> Route:
    stages = [no_box_stage(spec)]
    if spec.proposals:
        stages += [Stage.PROPOSAL_CAP, Stage.CLASSIFIER]
    if spec.candidates:
        stages += [Stage.CLASSIFIER, Stage.CANDIDATE_CAP]
    level_is = "the one whose anchor is most similar to it"
    if spec.by_size:
        level_is = f"the one that it would be {spec.by_size.verb}"
    return Route([*stages, Stage.NMS, Stage.DETECTION_CAP], spec.levels, level_is)


TITLES = {
    Stage.NO_PROPOSAL: "No proposal",
    Stage.PROPOSAL_CAP: "Limit on proposals",
    Stage.NO_ANCHOR: "No matching anchor",
    Stage.NO_BOX: "No matching box",
    Stage.CLASSIFIER: "Classifier",
    Stage.CANDIDATE_CAP: "Limit on candidates",
    Stage.NMS: "NMS",
    Stage.DETECTION_CAP: "Limit on detections",
    Stage.UNSEEN: "Not detected at any score",
    Stage.THRESHOLD: "Confidence threshold",
}
NO_BOX_FAULTS = {
    Stage.NO_PROPOSAL: "No box from the region proposal network (RPN) matched these objects.",
    Stage.NO_ANCHOR: "No anchor's predicted box matched these objects, at any score.",
    Stage.NO_BOX: "None of the head's boxes matched these objects.",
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
        return Advice(
            "No detection of the right class is left to match these objects, so a lower threshold would not find them."
        )
    correct, objects = mistakes.total.correct, mistakes.total.objects
    return Advice(
        "These objects were detected, but with a confidence below their class's threshold. "
        f"Lower thresholds would raise recall from {correct / objects:.2f} to as much as "
        f"{(correct + count) / objects:.2f}, but give more false positives.",
        [f"eval.target_recall={math.ceil((correct + count / 2) / objects * 100) / 100:g}"],
    )


def _advise(stage: Stage, lost: np.ndarray, sure: int, settings: Settings, spec: "DetectorSpec") -> Advice:
    model = settings.model
    passing = f"For {sure:,} of them, the score was above their class's threshold"
    if stage in NO_BOX_FAULTS:
        return _advise_on_sizes(NO_BOX_FAULTS[stage], lost, settings, spec)
    if stage == Stage.CANDIDATE_CAP and spec.candidates:
        return Advice(
            f"A box matched these objects and scored above {model.detect.score_threshold:g}, but it was not among the "
            f"best {spec.candidates.value:,} of its pyramid level. "
            "Keeping more candidates takes more time, and NMS may still remove them.",
            [f"{spec.candidates.key}={_enough(lost)}"],
        )
    if stage == Stage.PROPOSAL_CAP and spec.proposals:
        return Advice(
            "The region proposal network (RPN) had a box for these objects, but it was not among the "
            f"{spec.proposals.value:,} proposals that are kept. "
            "Keeping more takes more time, and the classifier may still reject them.",
            [f"{spec.proposals.key}={_enough(lost)}"],
        )
    if stage == Stage.CLASSIFIER:
        floor = model.detect.score_threshold
        fault = "gave their class too low a score" + (" or moved the box away" if spec.proposals else "")
        return Advice(
            f"A box matched these objects, but the head {fault}. Train for more steps, or add more examples of these "
            f"classes. Lowering the minimum score below {floor:g} adds only a little AP.",
            [f"model.detect.score_threshold={floor / 5:g}"] if floor else [],
        )
    if stage == Stage.NMS:
        return Advice(
            "A box matched these objects, but NMS removed it because it overlaps a box with a higher score. "
            f"That box is on a neighbouring object, or is less accurate. {passing}. "
            "A higher IoU threshold for NMS keeps more of these objects, but also more duplicates.",
            [f"model.detect.nms_iou={min(model.detect.nms_iou + 0.1, 1):g}"] if model.detect.nms_iou < 1 else [],
        )
    return Advice(
        f"These objects were detected, but were not among the best {model.detect.max_detections:,} detections of "
        f"their image. {passing}.",
        [f"model.detect.max_detections={_enough(lost)}"],
    )


def _advise_on_sizes(fault: str, lost: np.ndarray, settings: Settings, spec: "DetectorSpec") -> Advice:
    if spec.anchors:
        smallest = min(min(level) for level in spec.anchors.sizes)
        limit = "the smallest anchor"
        cure = "train longer, and see whether the check command suggests other model.anchors"
    else:
        smallest = 2 * 2 ** spec.levels[0]
        limit = "two cells of the finest level"
        cure = "train longer"
    tiny = int((lost["side"] < smallest).sum())
    facts = f"{fault} After resizing, {tiny:,} of them are smaller than {limit} ({smallest:g} px)."
    if 2 * tiny < len(lost):
        return Advice(f"{facts} For the others, {cure}.")
    sides = {"test_side": settings.input.inference_side, "max_side": settings.input.max_side}
    return Advice(
        f"{facts} A larger input size helps, especially if you also raise input.short_sides in training. "
        "For large images, train on tiles with input.tile.",
        [f"input.{key}={min(round(side * ENLARGEMENT), LARGEST_SIDE)}" for key, side in sides.items()],
    )


def _enough(lost: np.ndarray) -> int:
    """A round limit that is high enough to keep them all."""
    return math.ceil(int(lost["cap"].max()) / 50) * 50
