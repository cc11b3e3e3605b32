"""The second stage, Fast R-CNN on a pyramid: classify and refine each proposal (FPN paper, section 4.2)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fpn_det.models.losses import BoxLoss, class_loss, sample_mean
from fpn_det.ops.boxes import clip_boxes, take
from fpn_det.ops.coder import stage_coder
from fpn_det.ops.matching import Matcher
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.ops.sampling import Sample, sample_matches
from fpn_det.schema.roi import RoISettings
from fpn_det.structures import Batch, Detections, Images, Proposals, Targets


class Regions(NamedTuple):
    """The RoIs that a step learns from. As they are sampled, the positives come first."""

    boxes: Tensor  # [B, S, 4]
    objects: Tensor  # [B, S, 4] the box that each was matched to
    labels: Tensor  # [B, S] and its label
    sample: Sample


def matched_regions(boxes: Tensor, sample: Sample, targets: Targets) -> Regions:
    return Regions(boxes, take(targets.boxes, sample.target), take(targets.labels, sample.target), sample)


def deltas_of(deltas: Tensor, labels: Tensor) -> Tensor:
    """Each RoI's deltas for one class: [B, N, K, 4] and [B, N] -> [B, N, 4]."""
    return take(deltas.flatten(0, 1), labels.view(-1, 1)).view(*labels.shape, 4)


class RoIHead(nn.Module):
    def __init__(self, pool: PyramidRoIAlign, head: nn.Module, settings: RoISettings, stage: int = 0) -> None:
        super().__init__()
        self.pool = pool
        self.head = head
        self.settings = settings
        self.coder = stage_coder(stage)
        self.matcher = Matcher(settings.positive_iou, settings.positive_iou)
        self.box_loss = BoxLoss(self.coder, settings.box_weight, settings.box_loss, settings.smooth_l1_beta)

    def sample(self, proposals: Proposals, batch: Batch) -> Regions:
        settings = self.settings
        targets = batch.targets
        # The objects join the proposals, so that there are positives from the first step on.
        boxes = torch.cat([proposals.boxes, torch.where(targets.valid[..., None], targets.boxes, 0)], 1)
        valid = torch.cat([proposals.valid, targets.valid], 1)
        matches = self.matcher(boxes, targets)
        matches = matches._replace(negative=matches.negative & valid)
        # The inverted seeds give other random keys than the RPN drew.
        sample = sample_matches(matches, ~batch.seeds, settings.samples, settings.positive_fraction)
        return matched_regions(take(boxes, sample.chosen), sample, targets)

    def forward(self, pyramid: Sequence[Tensor], regions: Regions, batch: Batch) -> dict[str, Tensor]:
        logits, deltas = self.head(self.pool(pyramid, regions.boxes))
        return self.losses(logits, deltas, regions, batch)

    def losses(self, logits: Tensor, deltas: Tensor, regions: Regions, batch: Batch) -> dict[str, Tensor]:
        rois, objects, labels, sample = regions
        deltas = deltas_of(deltas, torch.where(sample.positive, labels, 0))
        return {
            "roi_class": class_loss(logits, labels, sample, batch.targets.unlabelled),
            "roi_box": sample_mean(self.box_loss(deltas, rois, objects, sample.positive), sample),
        }

    def candidates(self, pyramid: Sequence[Tensor], proposals: Proposals, images: Images) -> Detections:
        logits, deltas = self.head(self.pool(pyramid, proposals.boxes))
        return self.for_every_class(logits.softmax(-1), deltas, proposals.boxes, proposals.valid, images)

    def for_every_class(
        self, scores: Tensor, deltas: Tensor, rois: Tensor, valid: Tensor, images: Images
    ) -> Detections:
        """Every RoI is a candidate for every class."""
        boxes = clip_boxes(self.coder.decode(deltas, rois[:, :, None]).flatten(1, 2), images.sizes)
        scores = scores[..., : deltas.shape[2]]
        labels = torch.arange(scores.shape[2], device=scores.device).expand_as(scores)
        valid = valid[..., None].expand_as(scores)
        return Detections(boxes, scores.flatten(1), labels.flatten(1), valid.flatten(1))


class ProposalsOnly(RoIHead):
    """No second stage, as in the paper's table 1: nothing to learn, and the proposals are the candidates."""

    def forward(self, pyramid: Sequence[Tensor], regions: Regions, batch: Batch) -> dict[str, Tensor]:
        return {}

    def candidates(self, pyramid: Sequence[Tensor], proposals: Proposals, images: Images) -> Detections:
        boxes, logits, valid = proposals
        return Detections(boxes, logits.sigmoid(), torch.zeros_like(valid, dtype=torch.int64), valid)
