"""The layers that have outputs for each class."""

from torch import Tensor

from fpn_det.schema.model import ModelSettings

SCORES = "roi_head.head.classes"  # with background last
BOXES = "roi_head.head.deltas"
MASKS = "mask_head.masks"
ANCHOR_SCORES = "head.classes"  # RetinaNet's
CLASS_LAYERS = SCORES, BOXES, MASKS, ANCHOR_SCORES


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def serves_all_classes(name: str, model: ModelSettings) -> bool:
    return {BOXES: model.roi.class_agnostic, MASKS: model.mask.class_agnostic}.get(layer_of(name), False)


def by_class(name: str, weight: Tensor, anchors: int) -> Tensor:
    """A view of such a layer's weight or bias as [anchors or 1, classes, outputs of each, ...]."""
    shapes = {BOXES: (1, -1, 4), ANCHOR_SCORES: (anchors, -1, 1)}
    return weight.unflatten(0, shapes.get(layer_of(name), (1, -1, 1)))
