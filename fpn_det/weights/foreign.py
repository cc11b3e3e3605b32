"""Another library's Faster R-CNN: where it lies in its file, and the architecture that its shapes show."""

import logging
import math
import re
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from fpn_det.errors import UserError
from fpn_det.weights.layouts import FIRST_FC, LAYOUTS, Layout, Weights
from fpn_det.weights.unpickling import Inert, as_tensor

log = logging.getLogger(__name__)

OBJECTNESS = "rpn.head.objectness.weight"  # every Faster R-CNN has it, and each library its own name for it
CLASSIFIER = "roi_head.head.classes.weight"
OTHER_HEADS = re.compile(r"roi_heads?\.(mask|keypoint)_")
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
    weights: Weights  # under their library's names
    wrapper: dict[Any, Any]  # all that the file holds

    def has(self, ours: str) -> bool:
        return self.layout.key(ours) in self.weights

    def __getitem__(self, ours: str) -> Tensor:
        if not self.has(ours):
            raise self.unsupported(f"it has no {self.layout.key(ours)}")
        return self.weights[self.layout.key(ours)]

    def unsupported(self, reason: str) -> UserError:
        return UserError(
            f"{self.path} is a {self.layout.library} model that cannot be read: {reason}. "
            "Give a plain Faster R-CNN or Mask R-CNN with an FPN on a ResNet or ResNeXt."
        )

    def architecture(self) -> dict[str, Any]:
        """The settings that follow from the names and shapes, by their keys."""
        backbone, channels = self._backbone(), len(self["neck.laterals.0.weight"])
        hidden, inputs = self[FIRST_FC].shape
        return {
            "model.backbone.name": backbone,
            "model.neck.channels": channels,
            "model.neck.norm": "frozen" if self.has("neck.laterals.0.norm.weight") else None,
            "model.rpn.convs": 1 + self._count("rpn.head.more_convs.{}.weight"),
            "model.roi.pool_size": math.isqrt(inputs // channels),
            "model.roi.convs": self._count("roi_head.head.convs.{}.weight"),
            "model.roi.norm": "frozen" if self.has("roi_head.head.convs.0.norm.weight") else None,
            "model.roi.fcs": 1 + self.has("roi_head.head.fc2.weight"),
            "model.roi.hidden": hidden,
        }

    def _backbone(self) -> str:
        blocks = [self._count(f"backbone.body.layer{stage}.{{}}.conv1.weight") for stage in (1, 2, 3, 4)]
        name = all(blocks) and BACKBONES.get((*blocks, *self["backbone.body.layer1.0.conv2.weight"].shape[:2]))
        if not name:
            raise self.unsupported("its backbone is of another kind")
        return "resnet34" if name == "resnet50" and not self.has("backbone.body.layer1.0.conv3.weight") else name

    def _count(self, template: str) -> int:
        return len(list(takewhile(self.has, map(template.format, count()))))


def find_model(content: Any, path: Path) -> Foreign:
    """The weights may be the whole file or one of its entries, and may have a prefix such as `module.`."""
    if isinstance(content, Inert) and isinstance(content.state, dict) and "_modules" in content.state:
        raise UserError(
            f"{path} holds a whole pickled model, which cannot be opened without running it. "
            "Save the weights alone: torch.save(model.state_dict(), FILE)."
        )
    wrapper = content if isinstance(content, dict) else {}
    entries = [wrapper.get("model"), wrapper.get("state_dict"), wrapper, *wrapper.values()]
    for entry in (entry for entry in entries if isinstance(entry, dict)):
        keys = [key for key in entry if isinstance(key, str)]
        for layout in LAYOUTS:
            mark = layout.key(OBJECTNESS)
            prefixes = [key.removesuffix(mark) for key in keys if key.endswith(mark)]
            if len(prefixes) > 1:
                raise UserError(f"{path} holds several models ({', '.join(prefixes)}). Save one of them alone.")
            if prefixes:
                own = {key.removeprefix(prefixes[0]): entry[key] for key in keys if key.startswith(prefixes[0])}
                return Foreign(path, layout, layout.standardise(_box_weights(own, path)), wrapper)
    raise UserError(
        f"{path} holds no Faster R-CNN from fpn_det, torchvision, detectron2 or mmdetection. Give such a file. "
        "A backbone's ImageNet weights go in model.backbone.weights."
    )


def _box_weights(entries: dict[str, Any], path: Path) -> Weights:
    if any(map(OTHER_HEADS.match, entries)):
        log.info(f"{path} also has a head for masks or keypoints, which is left out.")
    tensors = {key: as_tensor(value) for key, value in entries.items() if not OTHER_HEADS.match(key)}
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}
