"""Which of the labelled objects a detector is asked to find."""

from dataclasses import replace

import hotcoco
import numpy as np
from numpy.typing import NDArray

from fpn_det.geometry.boxes import to_xywh
from fpn_det.records import Objects, Rles, Split


def is_required(objects: Objects) -> NDArray[np.bool_]:
    """Flag the objects that must be found. Every protocol leaves out crowds and difficult objects."""
    return ~(objects.crowd | objects.difficult)


def required(objects: Objects) -> Objects:
    return objects[is_required(objects)]


def count_objects(split: Split) -> NDArray[np.int64]:
    """The number of required objects in each class."""
    return np.bincount(required(split.objects).labels, minlength=len(split.classes))


def ignore_unmasked(split: Split) -> Split:
    """To score masks, an object that has only a box becomes a crowd that fills the box: neither missed nor wrong."""
    objects = split.objects
    if objects.masks is None or objects.masks.given.all():
        return split
    sizes = split.sizes[split.owners]
    boxes = to_xywh(objects.boxes.clip(0, np.tile(sizes[:, ::-1], 2)))
    filled = (
        rle or hotcoco.mask.frBbox(box, *size)["counts"]
        for rle, box, size in zip(objects.masks, boxes.tolist(), sizes.tolist(), strict=True)
    )
    return replace(split, objects=replace(objects, crowd=objects.crowd | ~objects.masks.given, masks=Rles.of(filled)))
