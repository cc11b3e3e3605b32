"""FCOS (Tian et al., 2019), a detector without anchors, written outside the package.

python examples/fcos.py train retinanet_laptop model.custom.detector=FCOS data.root=cells
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn

import fpn_det
from fpn_det.cli import main
from fpn_det.models.dense import TopCandidates
from fpn_det.models.detector import PyramidDetector
from fpn_det.models.layers import normalisation
from fpn_det.models.losses import FocalLoss, generalised_iou, without_unlabelled
from fpn_det.models.outputs import ClassOutput, Output
from fpn_det.models.spec import Cap, DetectorSpec, LevelsBySize
from fpn_det.ops.boxes import box_area, box_sides, clip_boxes, full_precision, take

PRIOR = 0.01  # every class score starts here
REACH = 8  # a position predicts edges up to this many of its strides away; the next level takes over from there
CENTRE_RADIUS = 1.5  # in strides: only positions this near to an object's centre train on it


def tower(channels, convs):
    layers = []
    for _ in range(convs):
        layers += [nn.Conv2d(channels, channels, 3, padding=1), normalisation("group", channels), nn.ReLU()]
    return nn.Sequential(*layers)


def as_rows(maps):
    """One [B, C, H, W] map for each level -> [B, A, C], by level, row and column."""
    return full_precision(torch.cat([own.permute(0, 2, 3, 1).flatten(1, 2) for own in maps], 1))


@fpn_det.part
class FCOS(PyramidDetector):
    def __init__(self, *shared, channels, num_classes, settings, convs=2):
        super().__init__(*shared)
        self.class_tower = tower(channels, convs)
        self.box_tower = tower(channels, convs)
        self.cls_score = nn.Conv2d(channels, num_classes, 3, padding=1)
        self.bbox_pred = nn.Conv2d(channels, 4, 3, padding=1)
        self.centerness = nn.Conv2d(channels, 1, 3, padding=1)
        self.output_layers = {"cls_score": ClassOutput(), "bbox_pred": Output(), "centerness": Output()}
        for name in self.output_layers:
            nn.init.normal_(self.get_submodule(name).weight, std=0.01)
        nn.init.constant_(self.cls_score.bias, math.log(PRIOR / (1 - PRIOR)))
        self.focal_loss = FocalLoss(settings.retina.focal_alpha, settings.retina.focal_gamma)
        self.top_candidates = TopCandidates()
        self.candidates = settings.retina.candidates

    @classmethod
    def spec(cls, settings):
        """Seen from its centre, an object's farthest edge is half of its longer side away."""
        levels = settings.neck.levels
        bounds = [2 * REACH * 2**level for level in levels[:-1]]

        def assign(boxes):
            return levels[0] + torch.bucketize(box_sides(boxes).amax(1), boxes.new_tensor(bounds))

        candidates = Cap("model.retina.candidates", settings.retina.candidates)
        return DetectorSpec(levels, by_size=LevelsBySize(assign, bounds), candidates=candidates)

    def positions(self, pyramid):
        """The [A, 2] centres of all cells, and their [A, 1] strides."""
        rows = []
        for features, stride in zip(pyramid, self.strides, strict=True):
            ys, xs = (torch.arange(side, device=features.device) + 0.5 for side in features.shape[2:])
            y, x = torch.meshgrid(ys, xs, indexing="ij")
            rows.append(stride * torch.stack([x, y, torch.ones_like(x)], 2).flatten(0, 1))
        return torch.cat(rows).split([2, 1], 1)

    def predict(self, pyramid):
        """For every position: [B, A, K] class logits, a [B, A, 4] box and a [B, A] logit of centerness."""
        centres, strides = self.positions(pyramid)
        logits = as_rows(self.cls_score(self.class_tower(features)) for features in pyramid)
        hidden = [self.box_tower(features) for features in pyramid]
        distances = strides * as_rows(map(self.bbox_pred, hidden)).clamp(max=8).exp()
        boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 2)
        return logits, boxes, as_rows(map(self.centerness, hidden))[..., 0]

    def match(self, centres, strides, targets):
        """The [B, A] index of the smallest object that each position may predict, and whether there is one."""
        objects = targets.boxes[:, :, None]
        distances = torch.cat([centres - objects[..., :2], objects[..., 2:] - centres], 3)  # [B, G, A, 4]
        stride = strides[:, 0]
        off_centre = (distances[..., :2] - distances[..., 2:]).abs().amax(3) / 2
        farthest = distances.amax(3) / stride
        fits = targets.valid[..., None] & (distances.amin(3) > 0) & (off_centre < CENTRE_RADIUS * stride)
        fits &= (farthest > REACH / 2) | (stride == self.strides[0])
        fits &= (farthest <= REACH) | (stride == self.strides[-1])
        area, index = torch.where(fits, box_area(objects), torch.inf).min(1)
        return index, area.isfinite()

    def losses(self, pyramid, batch):
        logits, boxes, centerness = self.predict(pyramid)
        centres, strides = self.positions(pyramid)
        index, positive = self.match(centres, strides, batch.targets)
        labels = torch.where(positive, take(batch.targets.labels, index), -1)
        objects = take(batch.targets.boxes, index)
        sides = torch.stack([centres - objects[..., :2], objects[..., 2:] - centres]).clamp(min=1e-3)
        wanted = (sides.amin(0) / sides.amax(0)).prod(2).sqrt()  # the paper's eq. 3
        centerness_terms = F.binary_cross_entropy_with_logits(centerness, wanted, reduction="none")
        share = 1 / (len(positive) * positive.sum(1, keepdim=True).clamp(min=1))
        logits = without_unlabelled(logits, positive, batch.targets.unlabelled)
        return {
            "fcos_class": self.focal_loss(logits, labels, share.expand_as(positive)),
            "fcos_box": (share * positive * (1 - generalised_iou(boxes, objects))).sum(),
            "fcos_centerness": (share * positive * centerness_terms).sum(),
        }

    def find(self, pyramid, images):
        logits, boxes, centerness = self.predict(pyramid)
        scores = (logits.sigmoid() * centerness.sigmoid()[..., None]).sqrt()
        counts = [features.shape[2] * features.shape[3] for features in pyramid]

        def decode(index):
            return clip_boxes(take(boxes, index), images.sizes)

        considered, candidates = self.top_candidates(scores.logit(1e-6), counts, decode, self.candidates)
        return considered, self.select(candidates)


if __name__ == "__main__":
    sys.exit(main())
