"""Our layers that have outputs for each class, by the names that other libraries' layers are translated to."""

from torch import Tensor

from fpn_det.models.outputs import ClassOutput

SCORES = "roi_head.head.classes"  # with background last
BOXES = "roi_head.head.deltas"
MASKS = "mask_head.masks"
ANCHOR_SCORES = "head.classes"  # RetinaNet's
CLASS_LAYERS = SCORES, BOXES, MASKS, ANCHOR_SCORES


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def by_class(name: str, weight: Tensor, anchors: int) -> Tensor:
    """A view of such a layer's weight or bias as [anchors or 1, classes, outputs of each, ...]."""
    layouts = {BOXES: ClassOutput(per_class=4), ANCHOR_SCORES: ClassOutput(anchors=anchors)}
    return layouts.get(layer_of(name), ClassOutput()).by_class(weight)
