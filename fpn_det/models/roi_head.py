"""The second stage, Fast R-CNN on a pyramid: classify and refine each proposal (FPN paper, section 4.2)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.models.losses import box_loss, class_loss
from fpn_det.ops.boxes import clip_boxes, full_precision, is_larger, take
from fpn_det.ops.coder import BoxCoder
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.ops.sampling import sample_matches
from fpn_det.schema.model import RoISettings
from fpn_det.structures import Batch, Detections, Images, Proposals


class BoxHead(nn.Module):
    """Two fully connected layers, then a score for each class and for background, and a box for each class."""

    def __init__(self, inputs: int, hidden: int, num_classes: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden)
        self.fc2 = nn.Linear(hidden, hidden)
        self.classes = nn.Linear(hidden, num_classes + 1)
        self.deltas = nn.Linear(hidden, num_classes * 4)
        nn.init.kaiming_uniform_(self.fc1.weight, a=1)
        nn.init.kaiming_uniform_(self.fc2.weight, a=1)
        nn.init.normal_(self.classes.weight, std=0.01)
        nn.init.normal_(self.deltas.weight, std=0.001)
        for layer in self.fc1, self.fc2, self.classes, self.deltas:
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """[B, N, size, size, C] -> [B, N, K + 1] logits and [B, N, K, 4] deltas."""
        hidden = F.relu(self.fc2(F.relu(self.fc1(pooled.flatten(2)))))
        return full_precision(self.classes(hidden)), full_precision(self.deltas(hidden)).unflatten(2, (-1, 4))


class RoIHead(nn.Module):
    def __init__(self, pool: PyramidRoIAlign, head: BoxHead, settings: RoISettings) -> None:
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
        wanted = self.coder.encode(take(targets.boxes, sample.target), rois)
        return {
            "roi_class": class_loss(logits, labels, sample),
            "roi_box": settings.box_weight * box_loss(deltas, wanted, sample, settings.smooth_l1_beta),
        }

    def detect(self, pyramid: Sequence[Tensor], proposals: Proposals, images: Images) -> Detections:
        """Every proposal is a candidate for every class; NMS runs within each class."""
        settings = self.settings
        logits, deltas = self.head(self.pool(pyramid, proposals.boxes))
        scores = logits.softmax(-1)[..., :-1]
        valid = (proposals.valid[..., None] & (scores > settings.score_threshold)).flatten(1)
        labels = torch.arange(scores.shape[2], device=scores.device).repeat(scores.shape[1])
        boxes = clip_boxes(self.coder.decode(deltas, proposals.boxes[:, :, None]).flatten(1, 2), images.sizes)
        scores = scores.flatten(1)
        kept, valid = self.nms(
            boxes, scores, labels, valid & is_larger(boxes, settings.min_side), settings.max_detections
        )
        return Detections(take(boxes, kept), take(scores, kept), labels[kept], valid)
