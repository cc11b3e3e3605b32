"""How far each object got through the network, from the one pass that also gives the detections."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fpn_det.errors import UserError
from fpn_det.evaluation.analysis.stages import PROGRESS, Stage, no_box_stage
from fpn_det.evaluation.metrics.matches import MATCH_IOU
from fpn_det.geometry.boxes import Boxes, overlaps
from fpn_det.geometry.nearby import overlapping_nearby
from fpn_det.geometry.pairs import Pairs, Rows
from fpn_det.models.build import build_anchors, spec_of
from fpn_det.models.detector import PyramidDetector
from fpn_det.models.spec import DetectorSpec
from fpn_det.ops.nms import NMS
from fpn_det.records import Record
from fpn_det.schema.model import ModelSettings
from fpn_det.structures import Detections, Images, Proposals

ROOM = 4  # a box is lost to the cap on proposals if one this many times as large would keep it
LATE_CANDIDATES = 10_000  # of each level; a box that ranks still further behind the cap was lost by the classifier
REPLAYED = 5000  # boxes behind an NMS's cap on which it is run again, as its time grows with their square
SUPPRESSED = -1


class NMSCall(NamedTuple):
    """The boxes of one image that entered an NMS."""

    nms: NMS
    boxes: Tensor
    scores: Tensor
    groups: Tensor
    cap: int
    kept: Tensor  # the indices of those that it passed on, best first

    def fitting(self, boxes: Boxes, labels: Rows | None = None) -> tuple[Pairs, Rows]:
        """The pairs of a box and an object that it fits, and the place that it would take without the cap.

        With `labels`, a box fits only objects of its group. Behind the REPLAYED boxes, a place is an upper bound,
        and counts only for an object that no earlier box fits.
        """
        inputs = _to_numpy(self.boxes)
        groups = self.groups.cpu().numpy()
        if labels is None:
            pairs = overlapping_nearby(inputs, np.zeros_like(groups), boxes, np.zeros(len(boxes), int), MATCH_IOU)
        else:
            pairs = overlapping_nearby(inputs, groups, boxes, labels, MATCH_IOU)
        kept = self.kept.cpu().numpy()
        places = np.full(len(inputs), SUPPRESSED)
        places[kept] = np.arange(len(kept))
        if len(kept) < self.cap or not len(pairs.found):
            return pairs, places[pairs.found]

        order = (-self.scores.float().cpu().numpy()).argsort(kind="stable")
        ranks = order.argsort()
        # What ranks behind the last fitting box cannot change its place.
        late, unseen = np.split(order[ranks[kept[-1]] + 1 : ranks[pairs.found].max() + 1], [REPLAYED])
        survivors = self._survivors(kept, late)
        places[np.concatenate([survivors, unseen])] = len(kept) + np.arange(len(survivors) + len(unseen))
        is_unseen = np.isin(pairs.found, unseen)
        irrelevant = is_unseen & np.isin(pairs.truth, pairs.truth[~is_unseen])
        return pairs, np.where(irrelevant, SUPPRESSED, places[pairs.found])

    def _survivors(self, kept: Rows, late: Rows) -> Rows:
        """Those of the late boxes that the NMS would go on to keep, best first."""
        if not len(late):
            return late
        rows = np.concatenate([kept, late])
        chosen = torch.as_tensor(rows, device=self.scores.device)[None]
        everything = torch.ones_like(chosen, dtype=torch.bool)
        passed, valid = self.nms.forward(
            self.boxes[chosen], self.scores[chosen], self.groups[chosen], everything, len(rows)
        )
        return rows[passed[valid].cpu().numpy()[len(kept) :]]


class ProposalStage(NamedTuple):
    """A first stage that passes proposals through an NMS of its own."""

    nms: NMSCall

    def blame(self, progress: np.ndarray, boxes: Boxes, labels: Rows) -> None:
        cap = self.nms.cap
        fitting, places = self.nms.fitting(boxes)
        fitting = fitting._replace(found=places).take((places != SUPPRESSED) & (places < ROOM * cap))
        _mark_capped(progress, fitting, Stage.PROPOSAL_CAP)
        progress["stage"][fitting.truth[fitting.found < cap]] = Stage.CLASSIFIER


class DenseStage(NamedTuple):
    """A dense head: every anchor's box, and the pairs of anchor and class that scored enough, but ranked too late."""

    boxes: Tensor  # [A, 4]
    late: Tensor  # [N, 3] anchor, class and place in its level, which is past the cap on candidates

    def blame(self, progress: np.ndarray, boxes: Boxes, labels: Rows) -> None:
        every = _to_numpy(self.boxes)
        fits = overlapping_nearby(every, np.zeros(len(every), int), boxes, np.zeros_like(labels), MATCH_IOU)
        progress["stage"][fits.truth] = Stage.CLASSIFIER
        anchors, classes, places = self.late.cpu().numpy().T
        fitting = overlapping_nearby(every[anchors], classes, boxes, labels, MATCH_IOU)
        _mark_capped(progress, fitting._replace(found=places[fitting.found]), Stage.CANDIDATE_CAP)


class Trace(NamedTuple):
    size: Sequence[int]  # height and width in the network
    first_stage: ProposalStage | DenseStage | None
    detections: NMSCall


def traced(model: PyramidDetector, images: Images) -> tuple[Proposals, Detections, list[Trace]]:
    """`propose_and_detect`, and for each image what its stages held."""
    first: list[ProposalStage | DenseStage] = []
    last: list[NMSCall] = []

    def watch_first(stage: nn.Module, given: tuple[Any, ...], result: Any) -> None:
        if isinstance(stage, NMS):
            first.extend(map(ProposalStage, _nms_calls(stage, given, result)))
        else:
            first.extend(_dense_stages(given, model.select.settings.score_threshold))

    def watch_last(nms: Any, given: tuple[Any, ...], result: Any) -> None:
        last.extend(_nms_calls(nms, given, result))

    with ExitStack() as hooks:
        if (stage := model.first_stage) is not None:
            hooks.enter_context(stage.register_forward_hook(watch_first))
        hooks.enter_context(model.select.nms.register_forward_hook(watch_last))
        proposals, detections = model.propose_and_detect(images)
    sizes = images.sizes.tolist()
    if len(last) != len(sizes) or (stage is not None and len(first) != len(sizes)):
        raise UserError(
            f"model.custom.detector: the `find` of {type(model).__name__} must call `self.select` once, and any first "
            "stage that it declares. See docs/extending.md."
        )
    return proposals, detections, list(map(Trace, sizes, first or repeat(None), last))


def _nms_calls(nms: NMS, given: tuple[Any, ...], result: tuple[Tensor, Tensor]) -> Iterator[NMSCall]:
    *columns, cap = given
    for boxes, scores, groups, valid, kept, real in zip(*columns, *result, strict=True):
        among_valid = valid.cumsum(0) - 1
        yield NMSCall(nms, boxes[valid], scores[valid], groups[valid], cap, among_valid[kept[real]])


def _dense_stages(given: tuple[Any, ...], score_threshold: float) -> Iterator[DenseStage]:
    """From the arguments of a `TopCandidates`."""
    all_logits, counts, decode, cap = given
    images, anchors, classes = all_logits.shape
    all_boxes = decode(torch.arange(anchors, device=all_logits.device).expand(images, -1))
    floor = torch.tensor(score_threshold).logit().item()
    for boxes, logits in zip(all_boxes, all_logits, strict=True):
        late = []
        for level, scores in enumerate(logits.split(counts)):
            passing = int((scores > floor).sum())
            pairs = scores.flatten().topk(min(passing, cap + LATE_CANDIDATES) if passing > cap else 0).indices[cap:]
            places = cap + torch.arange(len(pairs), device=pairs.device)
            late.append(torch.stack([sum(counts[:level]) + pairs // classes, pairs % classes, places], 1))
        yield DenseStage(boxes, torch.cat(late))


def _levels(boxes: Boxes, spec: DetectorSpec) -> Rows:
    """By the detector's own rule, or else by the anchor that is most like each box."""
    if spec.by_size:
        return spec.by_size.assign(torch.from_numpy(boxes)).numpy()
    assert spec.anchors
    shapes = build_anchors(spec.anchors, spec.levels).shapes
    halves = (boxes[:, 2:] - boxes[:, :2]) / 2
    likeness = overlaps(np.hstack([-halves, halves]), _to_numpy(shapes.flatten(0, 1)))
    return np.array(spec.levels)[likeness.argmax(1) // shapes.shape[1]]


def follow(record: Record, trace: Trace, settings: ModelSettings) -> np.ndarray:
    """A PROGRESS row for each of the image's objects: the stage that lost it, should it prove not to be found."""
    progress = np.zeros(len(record.objects), PROGRESS)
    if not len(progress):
        return progress
    spec = spec_of(settings)
    labels = record.objects.labels
    boxes = record.objects.boxes * np.tile([trace.size[1] / record.width, trace.size[0] / record.height], 2)
    progress["side"] = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    progress["level"] = _levels(boxes, spec)

    nms = trace.detections
    scores = nms.scores.cpu().numpy()
    fitting, places = nms.fitting(boxes, labels)
    progress["stage"] = Stage.NMS  # also where one box survives for two objects
    np.maximum.at(progress["score"], fitting.truth, scores[fitting.found])
    _mark_capped(progress, fitting._replace(found=places).take(places >= nms.cap), Stage.DETECTION_CAP)

    if len(rest := np.setdiff1d(np.arange(len(progress)), fitting.truth)):
        lost = progress[rest]
        lost["stage"] = no_box_stage(spec)
        if trace.first_stage:
            trace.first_stage.blame(lost, boxes[rest], labels[rest])
        progress[rest] = lost
    return progress


def _to_numpy(boxes: Tensor) -> Boxes:
    return boxes.cpu().double().numpy()


def _mark_capped(progress: np.ndarray, fitting: Pairs, stage: Stage) -> None:
    """The pairs hold places in a ranking. An object needs a cap that reaches its first."""
    progress["stage"][fitting.truth] = stage
    progress["cap"][fitting.truth] = np.iinfo(np.int32).max
    np.minimum.at(progress["cap"], fitting.truth, fitting.found + 1)
