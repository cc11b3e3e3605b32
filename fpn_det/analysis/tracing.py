"""How far each object got through the network, from the one pass that also gives the detections."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpn_det.analysis.stages import PROGRESS, Stage
from fpn_det.metrics.boxes import Boxes, overlaps
from fpn_det.metrics.matches import MATCH_IOU
from fpn_det.metrics.pairs import Pairs, Rows, overlapping
from fpn_det.models.dense import Guesses
from fpn_det.models.detector import PyramidDetector
from fpn_det.models.retinanet import RetinaNet
from fpn_det.ops.boxes import clip_boxes
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import assign_levels
from fpn_det.records import Record
from fpn_det.schema.model import ModelSettings
from fpn_det.structures import Detections, Images, Proposals

ROOM = 4  # a box is lost to the cap on proposals if one this many times as large would keep it
LATE_CANDIDATES = 10_000  # of each level; a box that ranks still further behind the cap was lost by the classifier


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


class RegionStage(NamedTuple):
    """What came before the last NMS in a detector with an RPN."""

    proposals: Contest

    def levels(self, boxes: Boxes, settings: ModelSettings) -> Rows:
        """Where each box would be pooled from."""
        levels = settings.neck.pooled_levels
        return assign_levels(torch.from_numpy(boxes), settings.roi.canonical_side, levels[-1], levels[0]).numpy()

    def blame(self, progress: np.ndarray, boxes: Boxes, labels: Rows) -> None:
        contest = self.proposals
        proposals = _to_numpy(contest.boxes[contest.survivors(ROOM * contest.cap)])
        fitting = overlapping(proposals, np.zeros(len(proposals), int), boxes, np.zeros_like(labels), MATCH_IOU)
        progress["stage"] = Stage.NO_PROPOSAL
        _mark_capped(progress, fitting, Stage.PROPOSAL_CAP)
        progress["stage"][fitting.truth[fitting.found < contest.cap]] = Stage.CLASSIFIER


class AnchorStage(NamedTuple):
    """The same in RetinaNet: every anchor's box, and the pairs of anchor and class that scored enough, but too late."""

    shapes: Tensor  # [levels, anchors per position, 4]
    boxes: Tensor  # [A, 4]
    late: Tensor  # [N, 3] anchor, class and place in its level, which is past the cap on candidates

    def levels(self, boxes: Boxes, settings: ModelSettings) -> Rows:
        """Which has the anchor that is most like each box."""
        halves = (boxes[:, 2:] - boxes[:, :2]) / 2
        likeness = overlaps(np.hstack([-halves, halves]), _to_numpy(self.shapes.flatten(0, 1)))
        return np.array(settings.neck.levels)[likeness.argmax(1) // self.shapes.shape[1]]

    def blame(self, progress: np.ndarray, boxes: Boxes, labels: Rows) -> None:
        every = _to_numpy(self.boxes)
        x, y = (every[:, :2] + every[:, 2:]).T / 2
        for row, box in enumerate(boxes):
            near = every[(x >= box[0]) & (x <= box[2]) & (y >= box[1]) & (y <= box[3])]  # no other can fit
            fits = (overlaps(box[None], near) >= MATCH_IOU).any()
            progress["stage"][row] = Stage.CLASSIFIER if fits else Stage.NO_ANCHOR
        anchors, classes, places = self.late.cpu().numpy().T
        fitting = overlapping(every[anchors], classes, boxes, labels, MATCH_IOU)
        _mark_capped(progress, fitting._replace(found=places[fitting.found]), Stage.CANDIDATE_CAP)


class Trace(NamedTuple):
    size: Sequence[int]  # height and width in the network
    earlier: RegionStage | AnchorStage
    detections: Contest


def traced(model: PyramidDetector, images: Images) -> tuple[Proposals, Detections, list[Trace]]:
    """`propose_and_detect`, and for each image what its stages held."""
    earlier: list[RegionStage | AnchorStage] = []
    last: list[Contest] = []
    with ExitStack() as hooks:
        if isinstance(model, RetinaNet):
            hook = model.head.register_forward_hook(
                lambda _, given, guesses: earlier.extend(_anchor_stages(model, given[0], guesses, images))
            )
        else:
            hook = model.get_submodule("rpn.nms").register_forward_pre_hook(
                lambda nms, given: earlier.extend(map(RegionStage, _contests(nms, *given)))
            )
        hooks.enter_context(hook)
        hooks.enter_context(
            model.select.nms.register_forward_pre_hook(lambda nms, given: last.extend(_contests(nms, *given)))
        )
        proposals, detections = model.propose_and_detect(images)
    return proposals, detections, list(map(Trace, images.sizes.tolist(), earlier, last))


def _contests(nms: NMS, boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, cap: int) -> list[Contest]:
    return [Contest(nms, b[v], s[v], g[v], cap) for b, s, g, v in zip(boxes, scores, groups, valid, strict=True)]


def _anchor_stages(model: RetinaNet, pyramid: list[Tensor], guesses: Guesses, images: Images) -> Iterator[AnchorStage]:
    anchors, counts = model.anchors.over(pyramid, images)
    boxes = clip_boxes(model.coder.decode(guesses.deltas, anchors), images.sizes)
    floor, cap = torch.tensor(model.select.settings.score_threshold).logit().item(), model.settings.candidates
    for own, logits in zip(boxes, guesses.logits, strict=True):
        late, classes = [], logits.shape[1]
        for level, scores in enumerate(logits.split(counts)):
            passing = int((scores > floor).sum())
            pairs = scores.flatten().topk(min(passing, cap + LATE_CANDIDATES) if passing > cap else 0).indices[cap:]
            places = cap + torch.arange(len(pairs), device=pairs.device)
            late.append(torch.stack([sum(counts[:level]) + pairs // classes, pairs % classes, places], 1))
        yield AnchorStage(model.anchors.shapes, own, torch.cat(late))


def follow(record: Record, trace: Trace, settings: ModelSettings) -> np.ndarray:
    """A PROGRESS row for each of the image's objects: the stage that lost it, should it prove not to be found."""
    progress, labels = np.zeros(len(record.objects), PROGRESS), record.objects.labels
    if not len(progress):
        return progress
    boxes = record.objects.boxes * np.tile([trace.size[1] / record.width, trace.size[0] / record.height], 2)
    progress["side"] = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    progress["level"] = trace.earlier.levels(boxes, settings)

    contest = trace.detections
    scores = contest.scores.cpu().numpy()
    fitting = overlapping(_to_numpy(contest.boxes), contest.groups.cpu().numpy(), boxes, labels, MATCH_IOU)
    progress["stage"] = Stage.NMS  # also where one box survives for two objects
    np.maximum.at(progress["score"], fitting.truth, scores[fitting.found])
    if len(scores) > contest.cap:
        places = np.full(len(scores), -1)
        survivors = contest.survivors(len(scores)).cpu().numpy()
        places[survivors] = np.arange(len(survivors))
        late = fitting._replace(found=places[fitting.found])
        _mark_capped(progress, late.take(late.found >= contest.cap), Stage.DETECTION_CAP)

    if len(rest := np.setdiff1d(np.arange(len(progress)), fitting.truth)):
        lost = progress[rest]
        trace.earlier.blame(lost, boxes[rest], labels[rest])
        progress[rest] = lost
    return progress


def _to_numpy(boxes: Tensor) -> Boxes:
    return boxes.cpu().double().numpy()


def _mark_capped(progress: np.ndarray, fitting: Pairs, stage: Stage) -> None:
    """The pairs hold places in a ranking. An object needs a cap that reaches its first."""
    progress["stage"][fitting.truth], progress["cap"][fitting.truth] = stage, np.iinfo(np.int32).max
    np.minimum.at(progress["cap"], fitting.truth, fitting.found + 1)
