"""The second stage, Fast R-CNN on a pyramid: classify and refine each proposal (FPN paper, section 4.2)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fpn_det.models.losses import box_loss, class_loss, giou_loss
from fpn_det.ops.boxes import clip_boxes, is_larger, take
from fpn_det.ops.coder import BoxCoder
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.ops.sampling import sample_matches
from fpn_det.schema.model import RoISettings
from fpn_det.structures import Batch, Detections, Images, Proposals


class RoIHead(nn.Module):
    def __init__(self, pool: PyramidRoIAlign, head: nn.Module, settings: RoISettings) -> None:
        super().__init__()
        self.pool, self.head, self.settings = pool, head, settings
        self.coder = BoxCoder(shift_weight=10, scale_weight=5)
        self.matcher = Matcher(settings.positive_iou, settings.positive_iou)
        self.nms = NMS(settings.nms_iou)

    def forward(self, pyramid: Sequence[Tensor], proposals: Proposals, batch: Batch) -> dict[str, Tensor]:
        """This stage's losses."""
        settings, targets = self.settings, batch.targets
        # The objects join the proposals, so that there are positives from the first step on.
        boxes = torch.cat([proposals.boxes, torch.where(targets.valid[..., None], targets.boxes, 0)], 1)
        valid = torch.cat([proposals.valid, targets.valid], 1)
        matches = self.matcher(boxes, targets)
        matches = matches._replace(negative=matches.negative & valid)
        # The inverted seeds give other lots than the RPN drew.
        sample = sample_matches(matches, ~batch.seeds, settings.samples, settings.positive_fraction)
        rois, labels = take(boxes, sample.chosen), take(targets.labels, sample.target)

        logits, deltas = self.head(self.pool(pyramid, rois))
        own_class = torch.where(sample.positive, labels, 0)
        deltas = take(deltas.flatten(0, 1), own_class.view(-1, 1)).view_as(rois)
        objects = take(targets.boxes, sample.target)
        if settings.box_loss == "giou":
            box = giou_loss(self.coder.decode(deltas, rois), objects, sample)
        else:
            box = box_loss(deltas, self.coder.encode(objects, rois), sample, settings.smooth_l1_beta)
        return {"roi_class": class_loss(logits, labels, sample), "roi_box": settings.box_weight * box}

    def candidates(self, pyramid: Sequence[Tensor], proposals: Proposals, images: Images) -> tuple[Tensor, Tensor]:
        """Every proposal is a candidate for every class: [B, N, K, 4] boxes and [B, N, K] scores."""
        logits, deltas = self.head(self.pool(pyramid, proposals.boxes))
        boxes = self.coder.decode(deltas, proposals.boxes[:, :, None])
        return clip_boxes(boxes.flatten(1, 2), images.sizes).view_as(boxes), logits.softmax(-1)[..., : deltas.shape[2]]

    def detect(self, pyramid: Sequence[Tensor], proposals: Proposals, images: Images) -> Detections:
        """The candidates that score enough and survive NMS within their class."""
        settings = self.settings
        boxes, scores = self.candidates(pyramid, proposals, images)
        valid = proposals.valid[..., None] & (scores > settings.score_threshold) & is_larger(boxes, settings.min_side)
        labels = torch.arange(scores.shape[2], device=scores.device).repeat(scores.shape[1])
        boxes, scores = boxes.flatten(1, 2), scores.flatten(1)
        kept, valid = self.nms(boxes, scores, labels, valid.flatten(1), settings.max_detections)
        return Detections(take(boxes, kept), take(scores, kept), labels[kept], valid)


class ProposalsOnly(RoIHead):
    """No second stage, as in the paper's table 1: nothing to learn, and the proposals are the candidates."""

    def forward(self, pyramid: Sequence[Tensor], proposals: Proposals, batch: Batch) -> dict[str, Tensor]:
        return {}

    def candidates(self, pyramid: Sequence[Tensor], proposals: Proposals, images: Images) -> tuple[Tensor, Tensor]:
        return proposals.boxes[:, :, None], proposals.scores.sigmoid()[..., None]
