"""Cascade R-CNN (Cai and Vasconcelos, 2018): each box head refines the last one's boxes, and asks a higher IoU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from fpn_det.models.roi_head import Regions, RoIHead, deltas_of, matched_regions
from fpn_det.ops.boxes import clip_boxes, is_larger
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.schema.roi import RoISettings
from fpn_det.structures import Batch, Detections, Images, Proposals, Targets


class CascadeRoIHead(RoIHead):
    """It is its own first stage: that one samples the RoIs, and its weights have the names of a single box head's."""

    def __init__(self, pool: PyramidRoIAlign, heads: Sequence[nn.Module], settings: RoISettings) -> None:
        own = [replace(settings, positive_iou=iou) for iou in settings.cascade_ious]
        super().__init__(pool, heads[0], own[0])
        self.later = nn.ModuleList(RoIHead(pool, heads[t], own[t], stage=t) for t in range(1, len(heads)))
        self.loss_weights = settings.cascade_loss_weights or [1.0] * len(heads)
        self.gradient_scale = 1.0 if settings.cascade_loss_weights else 1 / len(heads)

    @property
    def stages(self) -> list[RoIHead]:
        return cast(list[RoIHead], [self, *self.later])

    def forward(self, pyramid: Sequence[Tensor], regions: Regions, batch: Batch) -> dict[str, Tensor]:
        """The losses of every stage (eq. 8). Those of the second end in `_2`, and so on."""
        stages = self.stages
        losses = {}
        for t, (stage, weight) in enumerate(zip(stages, self.loss_weights, strict=True)):
            pooled = ScaleGradient.apply(self.pool(pyramid, regions.boxes), self.gradient_scale)
            logits, deltas = stage.head(pooled)
            suffix = f"_{t + 1}" if t else ""
            for name, loss in stage.losses(logits, deltas, regions, batch).items():
                losses[name + suffix] = weight * loss
            if stage is not stages[-1]:
                boxes, valid = refine(stage, logits, deltas, regions.boxes, regions.sample.valid, batch.images)
                regions = match_again(stages[t + 1], regions, boxes, valid, batch.targets)
        return losses

    def candidates(self, pyramid: Sequence[Tensor], proposals: Proposals, images: Images) -> Detections:
        """The last stage's boxes, with the mean of all stages' scores."""
        stages = self.stages
        boxes = proposals.boxes
        valid = proposals.valid
        all_logits = []
        for stage in stages:
            logits, deltas = stage.head(self.pool(pyramid, boxes))
            all_logits.append(logits)
            if stage is not stages[-1]:
                boxes, valid = refine(stage, logits, deltas, boxes, valid, images)
        return stages[-1].for_every_class(self.mean_scores(torch.stack(all_logits)), deltas, boxes, valid, images)

    def mean_scores(self, logits: Tensor) -> Tensor:
        """[stages, B, N, K + 1] -> [B, N, K + 1]"""
        if self.settings.cascade_average == "logits":
            return logits.mean(0).softmax(-1)
        return logits.softmax(-1).mean(0)


def refine(
    stage: RoIHead, logits: Tensor, deltas: Tensor, rois: Tensor, valid: Tensor, images: Images
) -> tuple[Tensor, Tensor]:
    """The next stage's [B, N, 4] RoIs, without a gradient, and which of them still cover some of the image."""
    if stage.settings.class_agnostic:
        deltas = deltas[:, :, 0]
    else:
        deltas = deltas_of(deltas, logits[..., : deltas.shape[2]].argmax(-1))
    boxes = clip_boxes(stage.coder.decode(deltas.detach(), rois), images.sizes)
    valid = valid & is_larger(boxes, 0)
    return torch.where(valid[..., None], boxes, 0), valid


def match_again(stage: RoIHead, regions: Regions, boxes: Tensor, valid: Tensor, targets: Targets) -> Regions:
    """As in detectron2, the refined RoIs are not sampled again, so any number of them may be positive."""
    matches = stage.matcher(boxes, targets)
    sample = regions.sample._replace(target=matches.target, positive=matches.positive & valid, valid=valid)
    return matched_regions(boxes, sample, targets)


class ScaleGradient(torch.autograd.Function):
    """The identity, with a gradient that is multiplied by `scale`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.scale, None
