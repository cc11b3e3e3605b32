"""A network that is right by construction: every patch of one colour on black is an object."""

import cv2
import numpy as np

from fpn_det.inference.detector import Detector
from fpn_det.inference.instances import Instances
from fpn_det.records import Classes
from fpn_det.schema.input import InputSettings
from fpn_det.schema.model import DetectSettings, ModelSettings


def paint(height, width, boxes, labels=None, scores=None):
    """Red tells the objects apart, green is the class and blue the score in hundredths."""
    image = np.zeros((height, width, 3), np.uint8)
    for row, (x1, y1, x2, y2) in enumerate(boxes):
        image[y1:y2, x1:x2] = row + 1, labels[row] if labels else 0, scores[row] if scores else 90
    return image


class Blobs:
    reads_ahead = False

    def __init__(self, cap, masks):
        self.cap, self.masks, self.seen = cap, masks, []

    def run(self, inputs):
        for pixels, side in inputs:
            self.seen.append((*pixels.shape[:2], side))
            rows, red = [], pixels[..., 0]
            for mark in np.flatnonzero(np.bincount(red.ravel())[1:])[: self.cap] + 1 if red.any() else []:
                y, x = np.nonzero(red == mark)
                _, label, score = pixels[y[0], x[0]]
                rows.append([x.min(), y.min(), x.max() + 1, y.max() + 1, score / 100, label, mark])
            table = np.array(sorted(rows, key=lambda row: -row[4]), np.float32).reshape(-1, 7)
            maps = [_map(red == mark, box) for *box, _, _, mark in table.astype(int)] if self.masks else None
            boxes, labels = table[:, :4], table[:, 5].astype(np.int64)
            yield Instances(boxes, table[:, 4], labels, maps, size=pixels.shape[:2], proposals=boxes)


def _map(mask, box):
    x1, y1, x2, y2 = box
    return cv2.resize(mask[y1:y2, x1:x2].astype(np.float32), (28, 28), interpolation=cv2.INTER_AREA)


def blob_detector(names=("a", "b"), cap=100, thresholds=None, masks=False, **sizes):
    classes = Classes(tuple(names), tuple(range(5, 5 + len(names))))
    model = ModelSettings("mask_rcnn" if masks else "faster_rcnn", detect=DetectSettings(max_detections=cap))
    return Detector(Blobs(cap, masks), InputSettings(**sizes), model, classes, thresholds)
