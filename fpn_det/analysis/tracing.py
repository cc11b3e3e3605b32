"""How far each object got through the network, from the one pass that also gives the detections."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpn_det.analysis.stages import PROGRESS, Stage
from fpn_det.metrics.matches import MATCH_IOU
from fpn_det.metrics.pairs import Pairs, overlapping
from fpn_det.models.detector import PyramidDetector
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import assign_levels
from fpn_det.records import Record
from fpn_det.schema.model import ModelSettings
from fpn_det.structures import Detections, Images, Proposals

ROOM = 4  # a box is lost to the cap on proposals if one this many times as large would keep it


class Contest(NamedTuple):
    """The boxes of one image that entered an NMS."""

    nms: NMS
    boxes: Tensor
    scores: Tensor
    groups: Tensor
    cap: int

    def survivors(self, cap: int) -> Tensor:
        """Best first, under another cap."""
        if not len(self.scores):
            return self.groups
        everything = torch.ones_like(self.scores, dtype=torch.bool)
        kept, valid = self.nms.forward(self.boxes[None], self.scores[None], self.groups[None], everything[None], cap)
        return kept[valid]


class Trace(NamedTuple):
    size: Sequence[int]  # height and width in the network
    proposals: Contest
    detections: Contest


def traced(model: PyramidDetector, images: Images) -> tuple[Proposals, Detections, list[Trace]]:
    """`propose_and_detect`, and for each image what went into the two stages' NMS."""
    stages: list[list[Contest]] = []

    def note(nms: Any, arguments: Any) -> None:
        boxes, scores, groups, valid, cap = arguments
        stages.append(
            [Contest(nms, b[v], s[v], g[v], cap) for b, s, g, v in zip(boxes, scores, groups, valid, strict=True)]
        )

    with ExitStack() as hooks:
        for stage in model.rpn, model.select:
            hooks.enter_context(stage.nms.register_forward_pre_hook(note))
        proposals, detections = model.propose_and_detect(images)
    return proposals, detections, list(map(Trace, images.sizes.tolist(), *stages))


def follow(record: Record, trace: Trace, settings: ModelSettings) -> np.ndarray:
    """A PROGRESS row for each of the image's objects: the stage that lost it, should it prove not to be found."""
    progress = np.zeros(len(record.objects), PROGRESS)
    if not len(progress):
        return progress
    boxes = record.objects.boxes * np.tile([trace.size[1] / record.width, trace.size[0] / record.height], 2)
    progress["side"] = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    levels = settings.neck.pooled_levels
    progress["level"] = assign_levels(torch.from_numpy(boxes), settings.roi.canonical_side, levels[-1], levels[0])

    contest = trace.detections
    scores, labels = contest.scores.cpu().numpy(), contest.groups.cpu().numpy()
    fitting = overlapping(contest.boxes.cpu().double().numpy(), labels, boxes, record.objects.labels, MATCH_IOU)
    progress["stage"][fitting.truth] = Stage.NMS  # also where one box survives for two objects
    np.maximum.at(progress["score"], fitting.truth, scores[fitting.found])
    if len(scores) > contest.cap:
        places = np.full(len(scores), -1)
        survivors = contest.survivors(len(scores)).cpu().numpy()
        places[survivors] = np.arange(len(survivors))
        late = fitting._replace(found=places[fitting.found])
        _mark_capped(progress, late.take(late.found >= contest.cap), Stage.DETECTION_CAP)

    if len(rest := np.flatnonzero(progress["stage"] == Stage.NO_PROPOSAL)):
        contest = trace.proposals
        proposals = contest.boxes[contest.survivors(ROOM * contest.cap)].cpu().double().numpy()
        fitting = overlapping(proposals, np.zeros(len(proposals), int), boxes[rest], np.zeros_like(rest), MATCH_IOU)
        fitting = fitting._replace(truth=rest[fitting.truth])
        _mark_capped(progress, fitting, Stage.PROPOSAL_CAP)
        progress["stage"][fitting.truth[fitting.found < contest.cap]] = Stage.CLASSIFIER
    return progress


def _mark_capped(progress: np.ndarray, fitting: Pairs, stage: Stage) -> None:
    """The pairs hold places in a ranking. An object needs a cap that reaches its first."""
    progress["stage"][fitting.truth], progress["cap"][fitting.truth] = stage, np.iinfo(np.int32).max
    np.minimum.at(progress["cap"], fitting.truth, fitting.found + 1)
