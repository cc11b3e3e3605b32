"""How the training objects meet the anchors, the pyramid and the caps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fpn_det.data.sizes import Resized, resize_objects
from fpn_det.data.tiles import detection_cap, in_tiles
from fpn_det.models.build import build_anchors, spec_of, with_detection_cap
from fpn_det.models.spec import DetectorSpec
from fpn_det.ops.boxes import pairwise_iou
from fpn_det.ops.resize import COARSEST_STRIDE
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.schema.anchors import AnchorSettings

COVERED_IOU = 0.5
CHUNK = 1 << 15  # boxes at a time, to stay in the cache


@dataclass(frozen=True)
class Fit:
    objects: Resized
    spec: DetectorSpec
    anchor_iou: NDArray[np.float32] | None  # [N] with each object's best anchor, where the detector has anchors
    levels: NDArray[np.int64]  # [N] the k of the Pk that each object belongs to
    tiles: Split  # what the model takes as images
    caps: dict[str, tuple[int, int]]  # each key's value as it is set, and as training will raise it

    @cached_property
    def per_image(self) -> NDArray[np.int64]:
        return objects_per_image(self.tiles)

    def summary(self) -> dict[str, Any]:
        coverage = None
        if self.anchor_iou is not None:
            coverage = int((self.anchor_iou >= COVERED_IOU).mean() * 1000) / 1000  # rounded down, so 100% means all
        return {
            "median_side": float(np.median(self.objects.sides)),
            "tiny_objects": int(self.objects.tiny.sum()),
            "anchor_coverage": coverage,
            "levels": {f"P{level}": float((self.levels == level).mean()) for level in self.spec.levels},
            "most_objects": int(self.per_image.max()),
            "max_detections": self.caps["model.detect.max_detections"][1],
        }


def measure_fit(train: Split, val: Split, settings: Settings) -> Fit:
    model = settings.model
    spec = spec_of(model)
    tiles = in_tiles(train, settings.input)
    raised = with_detection_cap(model, max(tiles.detection_cap, detection_cap(val, settings.input)))
    caps = {"model.detect.max_detections": (model.detect.max_detections, raised.detect.max_detections)}
    for given, used in zip(spec.caps, spec_of(raised).caps, strict=True):
        caps[given.key] = given.value, used.value

    objects = resize_objects(train, settings.input, model.neck.first_level)
    iou = None
    if spec.anchors:
        iou, levels = best_anchors(objects.boxes, objects.shapes, spec.anchors, model.neck.levels)
    if spec.by_size:
        levels = spec.by_size.assign(torch.from_numpy(objects.boxes)).numpy()
    return Fit(objects, spec, iou, levels, tiles, caps)


def objects_per_image(split: Split) -> NDArray[np.int64]:
    return np.bincount(split.owners[split.is_target], minlength=len(split))


def best_anchors(
    boxes: NDArray[np.float32],
    shapes: NDArray[np.int64],
    settings: AnchorSettings,
    levels: Sequence[int],
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The IoU and the level of each [N, 4] box's best anchor in its image, which has the [N, 2] height and width.

    Among anchors of one shape, the one nearest to the box's centre overlaps it most, so only that one is tried.
    """
    anchors = build_anchors(settings, levels)
    padded = torch.from_numpy(shapes).flip(1).div(COARSEST_STRIDE).ceil() * COARSEST_STRIDE
    best = torch.zeros(len(boxes), len(levels))
    chunks = (rows.split(CHUNK) for rows in (torch.from_numpy(boxes), padded, best))
    for chunk, limits, highest in zip(*chunks, strict=True):
        centres = (chunk[:, :2] + chunk[:, 2:]) / 2
        for level, (at_origin, stride) in enumerate(zip(anchors.shapes, anchors.strides, strict=True)):
            nearest = torch.minimum((centres / stride).round(), (limits / stride).ceil() - 1) * stride
            highest[:, level] = pairwise_iou(chunk - nearest.repeat(1, 2), at_origin).amax(1)
    return best.amax(1).numpy(), np.array(levels)[best.argmax(1).numpy()]
