"""Another library's detector: where it lies in its file, and the architecture that its shapes show."""

import logging
import math
import re
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from fpn_det.errors import UserError
from fpn_det.models.stage_weights import in_stage
from fpn_det.weights.importers.class_layers import ANCHOR_SCORES, BOXES, SCORES
from fpn_det.weights.importers.layouts import FIRST_FC, LAYOUTS, TORCHVISION, Layout, Weights
from fpn_det.weights.importers.unpickling import Inert, as_tensor

log = logging.getLogger(__name__)

OBJECTNESS = "rpn.head.objectness.weight"  # every Faster R-CNN has it, and each library its own name for it
# The weight by which a model is known, its library, and its kind unless it also has a mask head.
MARKS = [
    *((layout.key(OBJECTNESS), layout, "faster_rcnn") for layout in LAYOUTS),
    (TORCHVISION.key(f"{ANCHOR_SCORES}.weight"), TORCHVISION, "retinanet"),
]
UNREAD_MARKS = {"head.cls_subnet.0.weight": "detectron2", "bbox_head.retina_cls.weight": "mmdetection"}
MASK_HEAD, KEYPOINT_HEAD = (re.compile(rf"roi_heads?\.{head}_") for head in ("mask", "keypoint"))
# By the blocks in each stage, and the outputs and the inputs a group of the first block's second convolution.
BACKBONES: dict[tuple[int, ...], str] = {
    (2, 2, 2, 2, 64, 64): "resnet18",
    (3, 4, 6, 3, 64, 64): "resnet50",
    (3, 4, 23, 3, 64, 64): "resnet101",
    (3, 8, 36, 3, 64, 64): "resnet152",
    (3, 4, 6, 3, 128, 128): "wide_resnet50_2",
    (3, 4, 23, 3, 128, 128): "wide_resnet101_2",
    (3, 4, 6, 3, 128, 4): "resnext50_32x4d",
    (3, 4, 23, 3, 128, 4): "resnext101_32x4d",
    (3, 4, 23, 3, 256, 8): "resnext101_32x8d",
    (3, 4, 23, 3, 256, 4): "resnext101_64x4d",
}


@dataclass
class Foreign:
    path: Path
    layout: Layout
    kind: str  # as in `model.kind`
    weights: Weights  # under their library's names
    wrapper: dict[Any, Any]  # all that the file holds

    def has(self, ours: str) -> bool:
        return self.layout.key(ours) in self.weights

    def __getitem__(self, ours: str) -> Tensor:
        if not self.has(ours):
            raise self.unsupported(f"it has no {self.layout.key(ours)}")
        return self.weights[self.layout.key(ours)]

    def unsupported(self, reason: str) -> UserError:
        cure = "Give a plain Faster, Mask or Cascade R-CNN or RetinaNet with an FPN on a ResNet or ResNeXt."
        if "mask" in reason:
            cure = "To read its boxes alone, add model.kind=faster_rcnn."
        return UserError(f"{self.path} is a {self.layout.library} model that cannot be read: {reason}. {cure}")

    @property
    def has_rpn(self) -> bool:
        return self.kind != "retinanet"

    @property
    def anchors(self) -> int:
        """At each position."""
        return len(self[OBJECTNESS]) if self.has_rpn else max(len(self["head.deltas.weight"]) // 4, 1)

    @property
    def outputs(self) -> int:
        """Of the classifier, background included."""
        return len(self[f"{SCORES}.weight"]) if self.has_rpn else len(self[f"{ANCHOR_SCORES}.weight"]) // self.anchors

    @property
    def stages(self) -> int:
        """Its box heads, of which a cascade has several."""
        return len(list(takewhile(self.has, (in_stage(f"{SCORES}.weight", stage) for stage in count()))))

    @property
    def first_id(self) -> int:
        """The first output that is not background."""
        return int(self.has_rpn and self.layout.background_first)

    def architecture(self) -> dict[str, Any]:
        """The settings that follow from the names and shapes, by their keys."""
        backbone = self._backbone()
        channels = len(self["neck.laterals.0.weight"])
        shown = {
            "model.kind": self.kind,
            "model.backbone.name": backbone,
            "model.neck.channels": channels,
            "model.neck.norm": self._norm("neck.laterals.0"),
        }
        shown |= self._two_stages(channels) if self.has_rpn else self._retinanet(channels)
        return shown | self._mask_head() if self.kind == "mask_rcnn" else shown

    def _two_stages(self, channels: int) -> dict[str, Any]:
        hidden, inputs = self[FIRST_FC].shape
        shown = {
            "model.rpn.convs": 1 + self._count("rpn.head.more_convs.{}.weight"),
            "model.roi.pool_size": math.isqrt(inputs // channels),
            "model.roi.convs": self._count("roi_head.head.convs.{}.weight"),
            "model.roi.norm": self._norm("roi_head.head.convs.0"),
            "model.roi.fcs": 1 + self.has("roi_head.head.fc2.weight"),
            "model.roi.hidden": hidden,
        }
        if self.stages > 1:
            shown["model.roi.class_agnostic"] = len(self[f"{BOXES}.weight"]) == 4
        return shown

    def _mask_head(self) -> dict[str, Any]:
        return {
            "model.mask.channels": len(self["mask_head.convs.0.weight"]),
            "model.mask.convs": self._count("mask_head.convs.{}.weight"),
            "model.mask.norm": self._norm("mask_head.convs.0"),
        }

    def _retinanet(self, channels: int) -> dict[str, Any]:
        first_level, p6 = 2, "subsample"  # on Faster R-CNN's pyramid, as `resnet_fpn_backbone` builds it
        if not self.has("neck.laterals.3.weight"):
            first_level = 3
            p6 = "conv" if self["neck.p6.weight"].shape[1:2] == (channels,) else "c5"
        return {
            "model.neck.first_level": first_level,
            "model.neck.p6": p6,
            "model.retina.convs": self._count("head.class_convs.{}.weight"),
            "model.retina.norm": self._norm("head.class_convs.0", "group"),
        }

    def _norm(self, layer: str, kind: str = "frozen") -> str | None:
        return kind if self.has(f"{layer}.norm.weight") else None

    def _backbone(self) -> str:
        blocks = [self._count(f"backbone.body.layer{stage}.{{}}.conv1.weight") for stage in (1, 2, 3, 4)]
        name = all(blocks) and BACKBONES.get((*blocks, *self["backbone.body.layer1.0.conv2.weight"].shape[:2]))
        if not name:
            raise self.unsupported("its backbone is of another kind")
        return "resnet34" if name == "resnet50" and not self.has("backbone.body.layer1.0.conv3.weight") else name

    def _count(self, template: str) -> int:
        return len(list(takewhile(self.has, map(template.format, count()))))


def find_model(content: Any, path: Path, masks: bool) -> Foreign:
    """The weights may be the whole file or one of its entries, and may have a prefix such as `module.`.

    A mask head is read only if `masks` are wanted.
    """
    if isinstance(content, Inert) and isinstance(content.state, dict) and "_modules" in content.state:
        raise UserError(
            f"{path} holds a whole pickled model, which cannot be opened without running it. "
            "Save the weights alone: torch.save(model.state_dict(), FILE)."
        )
    wrapper = content if isinstance(content, dict) else {}
    entries = [wrapper.get("model"), wrapper.get("state_dict"), wrapper, *wrapper.values()]
    for entry in (entry for entry in entries if isinstance(entry, dict)):
        keys = [key for key in entry if isinstance(key, str)]
        for mark, layout, kind in MARKS:
            prefixes = [key.removesuffix(mark) for key in keys if key.endswith(mark)]
            if len(prefixes) > 1:
                raise UserError(f"{path} holds several models ({', '.join(prefixes)}). Save one of them alone.")
            if prefixes:
                own = {key.removeprefix(prefixes[0]): entry[key] for key in keys if key.startswith(prefixes[0])}
                weights = layout.standardise(_wanted_weights(own, path, masks))
                return Foreign(
                    path, layout, "mask_rcnn" if any(map(MASK_HEAD.match, weights)) else kind, weights, wrapper
                )
        for mark, library in UNREAD_MARKS.items():
            if any(key.endswith(mark) for key in keys):
                raise UserError(
                    f"{path} is a one-stage {library} model, such as RetinaNet, which cannot be read. "
                    f"Give a RetinaNet from torchvision, or a Faster R-CNN or Mask R-CNN from {library}."
                )
    raise UserError(
        f"{path} holds no Faster R-CNN, Mask R-CNN or RetinaNet from fpn_det, torchvision, detectron2 or mmdetection. "
        "Give such a file. A backbone's ImageNet weights go in model.backbone.weights."
    )


def _wanted_weights(entries: dict[str, Any], path: Path, masks: bool) -> Weights:
    if any(map(KEYPOINT_HEAD.match, entries)):
        log.info(f"The keypoint head of {path} is left out.")
    if not masks and any(map(MASK_HEAD.match, entries)):
        log.info(f"The mask head of {path} is left out. model.kind=mask_rcnn keeps it.")
    entries = {k: v for k, v in entries.items() if not KEYPOINT_HEAD.match(k) and (masks or not MASK_HEAD.match(k))}
    return {key: tensor for key, value in entries.items() if (tensor := as_tensor(value)) is not None}
