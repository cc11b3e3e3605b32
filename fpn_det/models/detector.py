"""What the pyramid's detectors share: the way from pixels to maps, and from candidates to detections."""

import torch
from torch import Tensor, nn

from fpn_det.models.backbone import Backbone
from fpn_det.models.dense import TopCandidates
from fpn_det.models.drop_path import with_dropping
from fpn_det.models.spec import DetectorSpec
from fpn_det.ops.boxes import is_larger, take
from fpn_det.ops.nms import NMS
from fpn_det.schema.model import DetectSettings, ModelSettings
from fpn_det.structures import Batch, Detections, Images, Proposals


class Selection(nn.Module):
    """Of candidates in any order, the best that score enough and survive NMS within their class."""

    def __init__(self, settings: DetectSettings) -> None:
        super().__init__()
        self.settings = settings
        self.nms = NMS(settings.nms_iou)

    def forward(self, candidates: Detections) -> Detections:
        boxes = candidates.boxes
        scores = candidates.scores
        labels = candidates.labels
        settings = self.settings
        valid = candidates.valid & (scores > settings.score_threshold) & is_larger(boxes, settings.min_side)
        kept, valid = self.nms(boxes, scores, labels, valid, settings.max_detections)
        return Detections(take(boxes, kept), take(scores, kept), take(labels, kept), valid)


class PyramidDetector(nn.Module):
    """A subclass supplies `spec`, `losses` and `find`. Code outside `models/` asks only what this class offers."""

    def __init__(self, backbone: Backbone, neck: nn.Module, levels: tuple[int, ...], select: Selection) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.select = select
        self.strides = tuple(2**level for level in levels)  # of the pyramid's maps

    @classmethod
    def spec(cls, settings: ModelSettings) -> DetectorSpec:
        """The stages and caps that the detector has under these settings."""
        raise NotImplementedError

    @property
    def first_stage(self) -> NMS | TopCandidates | None:
        """The module that applies the spec's cap on proposals or on candidates. The report watches it."""
        return next((module for module in self.modules() if isinstance(module, TopCandidates)), None)

    @property
    def scores_per_pixel(self) -> float:
        """How many class scores a dense head gives for each pixel of the input. Many make a batch smaller."""
        return 0

    @property
    def rois_per_image(self) -> int:
        """How many RoIs a second stage pools at inference. Many make a batch smaller."""
        return 0

    def pyramid(self, images: Images) -> list[Tensor]:
        """P2 to P6, P3 to P7, or the one map of a single-scale model."""
        return self.neck(self.backbone(images)[self.backbone.strides.index(self.strides[0]) :])

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The losses, in training and in evaluation mode alike."""
        pyramid = with_dropping(self.backbone.drop_paths, batch.seeds, lambda: self.pyramid(batch.images))
        return self.losses(pyramid, batch)

    @torch.no_grad()
    def propose_and_detect(self, images: Images) -> tuple[Proposals, Detections]:
        return self.find(self.pyramid(images), images)

    def detect(self, images: Images) -> Detections:
        return self.propose_and_detect(images)[1]

    def losses(self, pyramid: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def find(self, pyramid: list[Tensor], images: Images) -> tuple[Proposals, Detections]:
        """The boxes that were considered, of any class, and the detections that came of them."""
        raise NotImplementedError
