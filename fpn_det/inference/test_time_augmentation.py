"""Test-time augmentation: an image pyramid and its mirror, with their detections joined by NMS."""

from collections.abc import Iterator, Sequence
from itertools import product

import cv2
import numpy as np

from fpn_det.data.images import Pixels
from fpn_det.geometry.nms import nms
from fpn_det.inference.instances import Instances
from fpn_det.schema.input import InputSettings
from fpn_det.schema.model import ModelSettings


class Augmentations:
    def __init__(self, sizes: InputSettings, model: ModelSettings, cap: int) -> None:
        sides = dict.fromkeys([sizes.inference_side, *sizes.extra_test_sides])
        self.kinds = list(product([False, True] if sizes.test_flip else [False], sides))
        self.nms_iou, own_cap = model.merging_nms
        self.cap = own_cap if model.proposals_only else cap

    def __len__(self) -> int:
        return len(self.kinds)

    def apply(self, pixels: Pixels) -> Iterator[tuple[Pixels, int]]:
        """The image or its mirror, each with the short side to resize it to."""
        for mirrored, side in self.kinds:
            yield np.asarray(cv2.flip(pixels, 1), np.uint8) if mirrored else pixels, side

    def merge(self, outputs: Sequence[Instances]) -> Instances:
        """From the detections in each of those. The proposals are the first one's."""
        if len(outputs) == 1:
            return outputs[0]
        upright = [own.mirrored() if mirrored else own for own, (mirrored, _) in zip(outputs, self.kinds, strict=True)]
        joined = Instances.concatenate(upright)
        return joined[nms(joined.boxes, joined.scores, joined.labels, self.nms_iou)[: self.cap]]
