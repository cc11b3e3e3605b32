"""What each library does with its weights, which their names and shapes do not show."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from annotated_types import Len
from torch import Tensor

from fpn_det.ops.boxes import box_sides
from fpn_det.schema.conversion import ConvertSettings
from fpn_det.schema.section import Positive
from fpn_det.weights.importers.foreign import Foreign
from fpn_det.weights.importers.naming import LAST_COCO_ID

log = logging.getLogger(__name__)

NORM_EPS = 1e-5  # ours, and nearly everyone's
CASCADE_IOUS = [0.5, 0.6, 0.7, 0.75, 0.8]  # the paper's, for as many stages as a file has
TORCHVISION_KEYS = {
    "model.anchors.convention": "torchvision",
    "model.rpn.min_side": 1e-3,
    "model.rpn.smooth_l1_beta": 1 / 9,
    "model.roi.aligned": False,
    "model.detect.min_side": 1e-2,
    "model.roi.smooth_l1_beta": 1 / 9,
    "model.mask.paste": "torchvision",
    "input.rounding": "torchvision",
}
TORCHVISION_RETINANET_KEYS = TORCHVISION_KEYS | {"model.detect.min_side": 0}
# What its RetinaNet has unless it is given other arguments.
TORCHVISION_RETINANET_DEFAULTS = {
    "model.anchors.sizes": [[int(size * 2 ** (step / 3)) for step in range(3)] for size in (32, 64, 128, 256, 512)],
    "model.detect.max_detections": 300,
}


@dataclass(frozen=True)
class Style:
    """The input and the blocks that a backbone was trained with."""

    mean: Annotated[Sequence[float], Len(3, 3)]  # from 0 to 255, in the order of its own channels
    std: Annotated[Sequence[Positive], Len(3, 3)]
    bgr: bool
    stride_in_1x1: bool


STYLES = {
    "pytorch": Style((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), bgr=False, stride_in_1x1=False),
    "caffe": Style((103.53, 116.28, 123.675), (1.0, 1.0, 1.0), bgr=True, stride_in_1x1=True),
}


@dataclass(frozen=True)
class Conventions:
    style: Style
    keys: dict[str, Any]  # our settings
    norm_eps: float = NORM_EPS
    names: Any = None  # of the classes, where the file has them
    box_stds: Sequence[Sequence[float]] = ()  # that each stage's deltas are multiplied by, where they are not ours


def cascade_keys(model: Foreign) -> dict[str, Any]:
    """The IoUs matter only to further training."""
    if model.stages > len(CASCADE_IOUS):
        raise model.unsupported(f"its cascade has more than {len(CASCADE_IOUS)} stages")
    return {"model.roi.cascade_ious": CASCADE_IOUS[: model.stages]} if model.stages > 1 else {}


def torchvision_conventions(model: Foreign, asked: ConvertSettings) -> Conventions:
    keys = TORCHVISION_KEYS if model.has_rpn else TORCHVISION_RETINANET_KEYS | TORCHVISION_RETINANET_DEFAULTS
    conventions = Conventions(STYLES[asked.style or "pytorch"], keys)
    # A model that is built with the v1 COCO weights has frozen BatchNorm, whose epsilon torchvision then sets to 0.
    like_v1 = model.architecture()["model.backbone.name"] == "resnet50" and not any(
        map(model.has, ["backbone.body.bn1.num_batches_tracked", "neck.laterals.0.norm.weight"])
    )
    if like_v1 and model.outputs == LAST_COCO_ID + 1 and "optimizer" not in model.wrapper:
        return replace(conventions, norm_eps=0.0)
    if like_v1 and asked.norm_eps is None:
        log.info(f"If {model.path} was trained from torchvision's COCO weights, add convert.norm_eps=0 to match it.")
    return conventions


def detectron2_conventions(model: Foreign, asked: ConvertSettings) -> Conventions:
    keys = {"model.roi.sampling_ratio": 0, "input.rounding": "nearest", "input.antialias": True}
    keys |= _saved_anchors(model) | cascade_keys(model)
    if model.stages > 1:
        log.info(f"{model.path} does not say its BBOX_REG_WEIGHTS, so the usual 10, 20, 30 and so on are assumed.")
    return Conventions(STYLES[asked.style] if asked.style else _detectron2_style(model), keys)


def _saved_anchors(model: Foreign) -> dict[str, Any]:
    """Older releases saved each level's anchors, as boxes."""
    levels = [boxes for key, boxes in sorted(model.weights.items()) if ".cell_anchors." in key]
    if not levels:
        return {}

    def distinct(values: Tensor) -> list[float]:
        return list(dict.fromkeys(float(f"{value:.4g}") for value in values.tolist()))

    sides = [box_sides(boxes) for boxes in levels]
    sizes = [distinct(level.prod(1).sqrt()) for level in sides]
    ratios = distinct(sides[0][:, 1] / sides[0][:, 0])
    return {"model.anchors.sizes": sizes, "model.anchors.ratios": ratios}


def _detectron2_style(model: Foreign) -> Style:
    style = STYLES["caffe"]
    if model.architecture()["model.backbone.name"].startswith("resnext"):
        style = replace(style, std=STYLES["pytorch"].std[::-1], stride_in_1x1=False)
    if "pixel_mean" in model.weights and "pixel_std" in model.weights:  # some releases saved them
        mean, std = (model.weights[key].flatten().tolist() for key in ("pixel_mean", "pixel_std"))
        # ImageNet is redder than it is blue.
        return replace(STYLES["pytorch"] if mean[:1] > mean[-1:] else style, mean=mean, std=std)
    log.info(
        f"{model.path} does not say its style, so detectron2's usual one for its backbone is assumed: BGR input, with "
        f"the stride on the {'1x1' if style.stride_in_1x1 else '3x3'}. The key convert.style changes it."
    )
    return style
