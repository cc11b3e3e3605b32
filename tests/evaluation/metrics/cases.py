"""Splits and predictions, written by hand or drawn at random."""

import numpy as np

from fpn_det.inference.instances import SplitInstances
from fpn_det.records import Classes, Objects, Split


def thing(box, label=0, crowd=False, difficult=False):
    return box, label, crowd, difficult


def make_split(*images, names=("a",), ids=None):
    """Each image is a list of `thing`s. Boxes are x1 y1 x2 y2."""
    things = [item for image in images for item in image]
    boxes = np.array([item[0] for item in things], float).reshape(-1, 4)
    labels, crowd, difficult = (np.array([item[i] for item in things], t) for i, t in ((1, int), (2, bool), (3, bool)))
    return Split(
        "val",
        Classes(tuple(names), tuple(range(1, len(names) + 1))),
        np.arange(len(images)) if ids is None else np.array(ids),
        np.full(len(images), b""),
        np.full((len(images), 2), 1000),
        np.zeros(len(images), bool),
        np.cumsum([0, *map(len, images)]),
        Objects(boxes, labels, (boxes[:, 2:] - boxes[:, :2]).prod(1), crowd, difficult),
        {str(label + 1): label for label in range(len(names))},
    )


def make_predictions(*rows):
    """Each row is (image, box, score) or (image, box, score, label)."""
    images, boxes, scores, labels = ([(*row, 0)[i] for row in rows] for i in range(4))
    boxes = np.array(boxes, float).reshape(-1, 4)
    return SplitInstances(boxes, np.array(scores, float), np.array(labels, int), images=np.array(images, int))


def perfect(split):
    """The labels as detections."""
    return SplitInstances(split.objects.boxes, np.ones(len(split.objects)), split.objects.labels, images=split.owners)


def random_case(seed, difficult=0.15, crowd=0, misnamed=0):
    """Objects on a coarse grid and detections near them, so that duplicates, ties and near misses are common."""
    rng = np.random.default_rng(seed)
    images, rows = [], []
    for image in range(rng.integers(1, 5)):
        images.append([])
        for _ in range(rng.integers(0, 7)):
            start, label = rng.integers(0, 6, 2) * 10, int(rng.integers(2))
            box = np.r_[start, start + rng.integers(2, 14, 2) * 10]
            images[-1].append(thing(box, label, bool(crowd) and rng.random() < crowd, rng.random() < difficult))
            for _ in range(rng.integers(0, 4)):
                named = 1 - label if misnamed and rng.random() < misnamed else label
                rows.append((image, box + rng.integers(-1, 2, 4) * 7, rng.integers(1, 9) / 8, named))
    return make_split(*images, names="ab"), make_predictions(*rows)
