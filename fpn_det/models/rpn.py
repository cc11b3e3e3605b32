"""The Region Proposal Network on a pyramid (FPN paper, section 4.1)."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.models.dense import DenseHead, DenseOutputs, best_of_levels
from fpn_det.models.losses import BoxLoss, objectness_loss, sample_mean
from fpn_det.models.outputs import Output
from fpn_det.ops.anchors import Anchors
from fpn_det.ops.boxes import clip_boxes, full_precision, is_larger, take
from fpn_det.ops.coder import BoxCoder
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nearest import with_nearest
from fpn_det.ops.nms import NMS
from fpn_det.ops.sampling import sample_matches
from fpn_det.schema.anchors import RPNSettings
from fpn_det.structures import Batch, Images, Proposals


class RPNHead(DenseHead):
    """A 3x3 convolution and two sibling 1x1 convolutions, shared by all levels."""

    def __init__(self, channels: int, anchors_per_position: int, convs: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.more_convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(convs - 1))
        self.objectness = nn.Conv2d(channels, anchors_per_position, 1)
        self.deltas = nn.Conv2d(channels, anchors_per_position * 4, 1)
        self.output_layers = {"objectness": Output(), "deltas": Output()}
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01) if name.endswith("weight") else nn.init.zeros_(parameter)

    @property
    def convs(self) -> list[nn.Conv2d]:
        return cast(list[nn.Conv2d], [self.conv, *self.more_convs])

    def guess(self, level: int, features: Tensor) -> DenseOutputs:
        return self.read_out(self.hidden(features))

    def hidden(self, features: Tensor) -> Tensor:
        for conv in self.convs:
            features = F.relu(conv(features))
        return features

    def read_out(self, hidden: Tensor) -> DenseOutputs:
        logits = self.objectness(hidden).permute(0, 2, 3, 1).flatten(1)
        deltas = self.deltas(hidden).permute(0, 2, 3, 1).reshape(len(hidden), -1, 4)
        return DenseOutputs(full_precision(logits), full_precision(deltas))


class SeparateHeads(DenseHead):
    """A head for each level, which the paper tries and finds no better."""

    def __init__(self, heads: Sequence[RPNHead]) -> None:
        super().__init__()
        self.levels = nn.ModuleList(heads)

    def guess(self, level: int, features: Tensor) -> DenseOutputs:
        return self.levels[level]([features])


class RPN(nn.Module):
    def __init__(self, head: DenseHead, anchors: Anchors, settings: RPNSettings) -> None:
        super().__init__()
        self.head = head
        self.anchors = anchors
        self.settings = settings
        self.coder = BoxCoder()
        self.matcher = Matcher(settings.positive_iou, settings.negative_iou, keep_best=not settings.nearest_anchors)
        self.box_loss = BoxLoss(self.coder, settings.box_weight, settings.box_loss, settings.smooth_l1_beta)
        self.nms = NMS(settings.nms_iou)

    def forward(self, pyramid: Sequence[Tensor], batch: Batch) -> tuple[Proposals, dict[str, Tensor]]:
        """The proposals that the second stage trains on, and this stage's losses."""
        settings = self.settings
        anchors, counts = self.anchors.over(pyramid, batch.images)
        matches = self.matcher(anchors, batch.targets)
        if settings.nearest_anchors:
            candidates = self.anchors.around(batch.targets.boxes, pyramid, batch.images)
            matches = with_nearest(matches, anchors, candidates, batch.targets, settings.nearest_anchors)
        sample = sample_matches(matches, batch.seeds, settings.samples, settings.positive_fraction)
        outputs, sampled = self.head.with_sample(pyramid, sample.chosen)
        objects = take(batch.targets.boxes, sample.target)
        box = self.box_loss(sampled.deltas, take(anchors, sample.chosen), objects, sample.positive)
        losses = {"rpn_class": objectness_loss(sampled.logits, sample), "rpn_box": sample_mean(box, sample)}
        caps = settings.train_candidates, settings.train_proposals
        return self._select(outputs, anchors, counts, batch.images, *caps), losses

    def propose(self, pyramid: Sequence[Tensor], images: Images) -> Proposals:
        anchors, counts = self.anchors.over(pyramid, images)
        caps = self.settings.test_candidates, self.settings.test_proposals
        return self._select(self.head(pyramid), anchors, counts, images, *caps)

    @torch.no_grad()
    def _select(
        self, outputs: DenseOutputs, anchors: Tensor, counts: list[int], images: Images, candidates: int, cap: int
    ) -> Proposals:
        """Decode the best `candidates` of each level, and keep the best `cap` that survive NMS in their level."""
        best = best_of_levels(outputs.logits, counts, candidates)
        levels = torch.cat([torch.full_like(index, level) for level, index in enumerate(best)], 1)
        index = torch.cat(best, 1)
        scores = take(outputs.logits, index)
        boxes = clip_boxes(self.coder.decode(take(outputs.deltas, index), take(anchors, index)), images.sizes)
        kept, valid = self.nms(boxes, scores, levels, is_larger(boxes, self.settings.min_side), cap)
        return Proposals(torch.where(valid[..., None], take(boxes, kept), 0), take(scores, kept), valid)
