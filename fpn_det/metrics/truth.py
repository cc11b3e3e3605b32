"""Which of the labelled objects a detector is asked to find."""

import numpy as np
from numpy.typing import NDArray

from fpn_det.records import Objects, Split


def is_required(objects: Objects) -> NDArray[np.bool_]:
    """Every protocol leaves out crowds and difficult objects."""
    return ~(objects.crowd | objects.difficult)


def required(objects: Objects) -> Objects:
    return objects[is_required(objects)]


def count_objects(split: Split) -> NDArray[np.int64]:
    """The number of required objects in each class."""
    return np.bincount(required(split.objects).labels, minlength=len(split.classes))
