"""Test-time views of one image: an image pyramid and its mirror, with their detections joined by NMS."""

from collections.abc import Iterator, Sequence
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.inference.network import Answer, View
from fpn_det.metrics.boxes import overlaps
from fpn_det.schema.model import InputSettings, ModelSettings


class Views:
    def __init__(self, sizes: InputSettings, model: ModelSettings) -> None:
        sides = dict.fromkeys([sizes.inference_side, *sizes.extra_test_sides])
        self.kinds = list(product([False, True] if sizes.test_flip else [False], sides))
        self.nms_iou, self.cap = model.detect.nms_iou, model.detect.max_detections
        if model.proposals_only:
            self.nms_iou, self.cap = model.rpn.nms_iou, model.rpn.test_proposals

    def __len__(self) -> int:
        return len(self.kinds)

    def of(self, pixels: NDArray[np.uint8]) -> Iterator[View]:
        for mirrored, side in self.kinds:
            yield View(np.asarray(cv2.flip(pixels, 1), np.uint8) if mirrored else pixels, side)

    def join(self, answers: Sequence[Answer], width: int) -> Answer:
        """The proposals are the plain view's."""
        if len(answers) == 1:
            return answers[0]
        boxes, scores, labels, proposals, _ = zip(*answers, strict=True)
        upright = [
            _mirror(own, width) if mirrored else own for own, (mirrored, _) in zip(boxes, self.kinds, strict=True)
        ]
        joined = Answer(np.concatenate(upright), np.concatenate(scores), np.concatenate(labels), proposals[0])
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


def _mirror(boxes: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    x1, y1, x2, y2 = boxes.T
    return np.column_stack([width - x2, y1, width - x1, y2])
