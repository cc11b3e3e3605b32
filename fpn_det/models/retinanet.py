"""RetinaNet (Lin et al., 2017): one stage, which classifies every anchor under the focal loss."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.models.dense import DenseHead, DenseOutputs, TopCandidates
from fpn_det.models.detector import PyramidDetector
from fpn_det.models.layers import convolution
from fpn_det.models.losses import BoxLoss, FocalLoss, without_unlabelled
from fpn_det.models.outputs import ClassOutput, Output
from fpn_det.models.spec import Cap, DetectorSpec
from fpn_det.ops.anchors import Anchors
from fpn_det.ops.boxes import clip_boxes, full_precision, take
from fpn_det.ops.coder import BoxCoder
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nearest import with_nearest
from fpn_det.schema.anchors import RetinaSettings
from fpn_det.schema.model import ModelSettings
from fpn_det.structures import Batch, Detections, Images, Proposals

PRIOR = 0.01  # every score starts here, or the background's loss would swamp the first steps (section 4.1)


class RetinaHead(DenseHead):
    """Two towers of 3x3 convolutions, for classes and for boxes, shared by all levels (figure 3)."""

    def __init__(self, channels: int, anchors_per_position: int, num_classes: int, settings: RetinaSettings) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.class_convs, self.box_convs = (
            nn.ModuleList(convolution(channels, channels, 3, settings.norm) for _ in range(settings.convs))
            for _ in range(2)
        )
        self.classes = convolution(channels, anchors_per_position * num_classes, 3)
        self.deltas = convolution(channels, anchors_per_position * 4, 3)
        self.output_layers = {"classes": ClassOutput(anchors=anchors_per_position), "deltas": Output()}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, std=0.01)
                if layer.bias is not None:
                    nn.init.constant_(layer.bias, math.log(PRIOR / (1 - PRIOR)) if layer is self.classes else 0)

    def guess(self, level: int, features: Tensor) -> DenseOutputs:
        logits = self.tower(features, self.class_convs, self.classes).reshape(len(features), -1, self.num_classes)
        deltas = self.tower(features, self.box_convs, self.deltas).reshape(len(features), -1, 4)
        return DenseOutputs(logits, full_precision(deltas))  # the logits are many, so their readers convert them

    def tower(self, features: Tensor, convs: nn.ModuleList, output: nn.Conv2d) -> Tensor:
        """[B, C, H, W] -> [B, H, W, outputs]"""
        for conv in convs:
            features = F.relu(conv(features))
        return output(features).permute(0, 2, 3, 1)


class RetinaNet(PyramidDetector):
    def __init__(self, *shared: Any, head: DenseHead, anchors: Anchors, num_classes: int, settings: RetinaSettings):
        super().__init__(*shared)
        self.head = head
        self.anchors = anchors
        self.num_classes = num_classes
        self.settings = settings
        self.coder = BoxCoder()
        self.top_candidates = TopCandidates()
        self.matcher = Matcher(settings.positive_iou, settings.negative_iou, keep_best=not settings.nearest_anchors)
        self.class_loss = FocalLoss(settings.focal_alpha, settings.focal_gamma)
        self.box_loss = BoxLoss(self.coder, settings.box_weight, settings.box_loss, settings.smooth_l1_beta)

    @classmethod
    def spec(cls, settings: ModelSettings) -> DetectorSpec:
        candidates = Cap("model.retina.candidates", settings.retina.candidates)
        return DetectorSpec(settings.neck.levels, anchors=settings.anchors, candidates=candidates)

    @property
    def scores_per_pixel(self) -> float:
        return self.num_classes * self.anchors.per_position * sum(stride**-2 for stride in self.strides)

    def losses(self, pyramid: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        """Each image's losses are divided by its number of positive anchors."""
        anchors, _ = self.anchors.over(pyramid, batch.images)
        matches = self.matcher(anchors, batch.targets)
        if self.settings.nearest_anchors:
            candidates = self.anchors.around(batch.targets.boxes, pyramid, batch.images)
            matches = with_nearest(matches, anchors, candidates, batch.targets, self.settings.nearest_anchors)
        target, positive, negative = matches
        labels = torch.where(positive, take(batch.targets.labels, target), -1)
        share = 1 / (len(positive) * positive.sum(1, keepdim=True).clamp(min=1).to(anchors.dtype))
        logits, deltas = self.head(pyramid)
        logits = without_unlabelled(logits, positive, batch.targets.unlabelled)
        return {
            "retina_class": self.class_loss(logits, labels, share * (positive | negative)),
            "retina_box": (share * self.box_loss(deltas, anchors, take(batch.targets.boxes, target), positive)).sum(),
        }

    def find(self, pyramid: list[Tensor], images: Images) -> tuple[Proposals, Detections]:
        anchors, counts = self.anchors.over(pyramid, images)
        logits, deltas = self.head(pyramid)

        def decode(index: Tensor) -> Tensor:
            return clip_boxes(self.coder.decode(take(deltas, index), take(anchors, index)), images.sizes)

        considered, candidates = self.top_candidates(logits, counts, decode, self.settings.candidates)
        return considered, self.select(candidates)
