"""Test-time views of one image: an image pyramid and its mirror, with their detections joined by NMS."""

from collections.abc import Iterator, Sequence
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.geometry.boxes import overlaps
from fpn_det.inference.runtimes.network import Answer, NetworkInput, concatenate
from fpn_det.schema.model import InputSettings, ModelSettings


class Augmentations:
    def __init__(self, sizes: InputSettings, model: ModelSettings) -> None:
        sides = dict.fromkeys([sizes.inference_side, *sizes.extra_test_sides])
        self.kinds = list(product([False, True] if sizes.test_flip else [False], sides))
        self.nms_iou, self.cap = model.detect.nms_iou, model.detect.max_detections
        if model.proposals_only:
            self.nms_iou, self.cap = model.rpn.nms_iou, model.rpn.test_proposals

    def __len__(self) -> int:
        return len(self.kinds)

    def of(self, pixels: NDArray[np.uint8]) -> Iterator[NetworkInput]:
        for mirrored, side in self.kinds:
            yield NetworkInput(np.asarray(cv2.flip(pixels, 1), np.uint8) if mirrored else pixels, side)

    def join(self, answers: Sequence[Answer], width: int) -> Answer:
        """The proposals are the plain view's."""
        if len(answers) == 1:
            return answers[0]
        flips = (mirrored for mirrored, _ in self.kinds)
        joined = concatenate([_mirror(own, width) if flip else own for own, flip in zip(answers, flips, strict=True)])
        return joined.only(self._suppress(joined))

    def _suppress(self, answer: Answer) -> NDArray[np.int64]:
        """NMS within each class, without torch: the rows to keep, best first."""
        boxes, rest, kept = answer.boxes.astype(float), np.argsort(-answer.scores, kind="stable"), list[int]()
        while len(rest) and len(kept) < self.cap:
            best, rest = rest[0], rest[1:]
            kept.append(best)
            covered = overlaps(boxes[best, None], boxes[rest])[0] > self.nms_iou
            rest = rest[~covered | (answer.labels[rest] != answer.labels[best])]
        return np.array(kept, np.int64)


def _mirror(answer: Answer, width: int) -> Answer:
    x1, y1, x2, y2 = answer.boxes.T
    masks = None if answer.masks is None else [cells[:, ::-1] for cells in answer.masks]
    return answer._replace(boxes=np.column_stack([width - x2, y1, width - x1, y2]), masks=masks)
