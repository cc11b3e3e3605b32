"""Faster R-CNN with a Feature Pyramid Network."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fpn_det.models.detector import PyramidDetector
from fpn_det.models.roi_head import Regions, RoIHead
from fpn_det.models.rpn import RPN
from fpn_det.models.spec import Cap, DetectorSpec, LevelsBySize
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import CANONICAL_LEVEL, assign_levels
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.pyramid import BACKBONE_LEVELS
from fpn_det.structures import Batch, Detections, Images, Proposals


class FasterRCNN(PyramidDetector):
    def __init__(self, *shared: Any, rpn: RPN, roi_head: RoIHead) -> None:
        super().__init__(*shared)
        self.rpn = rpn
        self.roi_head = roi_head

    @classmethod
    def spec(cls, settings: ModelSettings) -> DetectorSpec:
        first_stage = DetectorSpec(
            settings.neck.levels,
            anchors=settings.anchors,
            proposals=Cap("model.rpn.test_proposals", settings.rpn.test_proposals),
            training_proposals=Cap("model.rpn.train_proposals", settings.rpn.train_proposals),
        )
        if not settings.has_box_head:
            return first_stage
        roi = settings.roi
        levels = settings.neck.pooled_levels
        assign = partial(assign_levels, canonical_side=roi.canonical_side, coarsest=levels[-1], finest=levels[0])
        bounds = [roi.canonical_side * 2 ** (level - CANONICAL_LEVEL) for level in levels[1:]]
        return replace(
            first_stage,
            levels=levels,
            by_size=LevelsBySize(assign, bounds, "pooled from"),
            roi_samples=Cap("model.roi.samples", roi.samples),
            positive_fraction=roi.positive_fraction,
        )

    @property
    def first_stage(self) -> NMS:
        return self.rpn.nms

    @property
    def rois_per_image(self) -> int:
        return self.rpn.settings.test_proposals

    def losses(self, pyramid: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        proposals, losses = self.rpn(pyramid, batch)
        return losses | self.region_losses(self.pooled(pyramid), self.roi_head.sample(proposals, batch), batch)

    def region_losses(self, maps: list[Tensor], regions: Regions, batch: Batch) -> dict[str, Tensor]:
        return self.roi_head(maps, regions, batch)

    def find(self, pyramid: list[Tensor], images: Images) -> tuple[Proposals, Detections]:
        proposals = self.rpn.propose(pyramid, images)
        return proposals, self.select(self.roi_head.candidates(self.pooled(pyramid), proposals, images))

    def pooled(self, pyramid: list[Tensor]) -> list[Tensor]:
        """The maps up to P5. Coarser ones serve the RPN only."""
        return pyramid[: sum(stride <= 2 ** BACKBONE_LEVELS[-1] for stride in self.strides)]
