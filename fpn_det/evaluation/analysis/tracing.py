"""How far each object got through the network, from the one pass that also gives the detections."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpn_det.evaluation.analysis.stages import PROGRESS, Stage
from fpn_det.evaluation.metrics.matches import MATCH_IOU
from fpn_det.geometry.boxes import Boxes, overlaps
from fpn_det.geometry.nearby import overlapping_nearby
from fpn_det.geometry.pairs import Pairs, Rows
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
REPLAYED = 5000  # boxes behind an NMS's cap on which it is run again, as its time grows with their square
SUPPRESSED = -1


class Contest(NamedTuple):
    """The boxes of one image that entered an NMS."""

    nms: NMS
    boxes: Tensor
    scores: Tensor
    groups: Tensor
    cap: int
    kept: Tensor  # the indices of those that it passed on, best first

    def fitting(self, boxes: Boxes, labels: Rows | None = None) -> tuple[Pairs, Rows]:
        """The pairs of an entrant and an object that it fits, and the place that it would take without the cap.

        With `labels`, an entrant fits only objects of its group. Behind the REPLAYED boxes, a place is an upper bound,
        and counts only for an object that no earlier entrant fits.
        """
        entrants = _to_numpy(self.boxes)
        groups = self.groups.cpu().numpy()
        if labels is None:
            pairs = overlapping_nearby(entrants, np.zeros_like(groups), boxes, np.zeros(len(boxes), int), MATCH_IOU)
        else:
            pairs = overlapping_nearby(entrants, groups, boxes, labels, MATCH_IOU)
        kept = self.kept.cpu().numpy()
        places = np.full(len(entrants), SUPPRESSED)
        places[kept] = np.arange(len(kept))
        if len(kept) < self.cap:
            return pairs, places[pairs.found]

        order = (-self.scores.float().cpu().numpy()).argsort(kind="stable")
        late, unseen = np.split(order[np.flatnonzero(order == kept[-1])[0] + 1 :], [REPLAYED])
        rivals = overlapping_nearby(entrants[late], groups[late], entrants[kept], groups[kept], self.nms.iou)
        survivors = self._survivors(np.delete(late, rivals.found[rivals.iou > self.nms.iou]))
        places[np.concatenate([survivors, unseen])] = len(kept) + np.arange(len(survivors) + len(unseen))
        is_unseen = np.isin(pairs.found, unseen)
        moot = is_unseen & np.isin(pairs.truth, pairs.truth[~is_unseen])
        return pairs, np.where(moot, SUPPRESSED, places[pairs.found])

    def _survivors(self, rows: Rows) -> Rows:
        """Of an NMS among these entrants alone, best first."""
        if not len(rows):
            return rows
        chosen = torch.as_tensor(rows, device=self.scores.device)[None]
        everything = torch.ones_like(chosen, dtype=torch.bool)
        kept, valid = self.nms.forward(
            self.boxes[chosen], self.scores[chosen], self.groups[chosen], everything, len(rows)
        )
        return rows[kept[valid].cpu().numpy()]


class RegionStage(NamedTuple):
    """What came before the last NMS in a detector with an RPN."""

    proposals: Contest

    def levels(self, boxes: Boxes, settings: ModelSettings) -> Rows:
        """Where each box would be pooled from."""
        levels = settings.neck.pooled_levels
        return assign_levels(torch.from_numpy(boxes), settings.roi.canonical_side, levels[-1], levels[0]).numpy()

    def blame(self, progress: np.ndarray, boxes: Boxes, labels: Rows) -> None:
        contest = self.proposals
        fitting, places = contest.fitting(boxes)
        fitting = fitting._replace(found=places).take((places != SUPPRESSED) & (places < ROOM * contest.cap))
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
        fits = overlapping_nearby(every, np.zeros(len(every), int), boxes, np.zeros_like(labels), MATCH_IOU)
        progress["stage"] = Stage.NO_ANCHOR
        progress["stage"][fits.truth] = Stage.CLASSIFIER
        anchors, classes, places = self.late.cpu().numpy().T
        fitting = overlapping_nearby(every[anchors], classes, boxes, labels, MATCH_IOU)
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
            hook = model.get_submodule("rpn.nms").register_forward_hook(
                lambda nms, given, result: earlier.extend(map(RegionStage, _contests(nms, given, result)))
            )
        hooks.enter_context(hook)
        hooks.enter_context(
            model.select.nms.register_forward_hook(
                lambda nms, given, result: last.extend(_contests(nms, given, result))
            )
        )
        proposals, detections = model.propose_and_detect(images)
    return proposals, detections, list(map(Trace, images.sizes.tolist(), earlier, last))


def _contests(nms: NMS, given: tuple[Any, ...], result: tuple[Tensor, Tensor]) -> Iterator[Contest]:
    *columns, cap = given
    for boxes, scores, groups, valid, kept, real in zip(*columns, *result, strict=True):
        among_valid = valid.cumsum(0) - 1
        yield Contest(nms, boxes[valid], scores[valid], groups[valid], cap, among_valid[kept[real]])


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
    fitting, places = contest.fitting(boxes, labels)
    progress["stage"] = Stage.NMS  # also where one box survives for two objects
    np.maximum.at(progress["score"], fitting.truth, scores[fitting.found])
    _mark_capped(progress, fitting._replace(found=places).take(places >= contest.cap), Stage.DETECTION_CAP)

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
