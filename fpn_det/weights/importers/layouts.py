"""What torchvision, detectron2 and mmdetection call each of our layers."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fpn_det.models.stage_weights import in_stage, stage_of

Weights = dict[str, Tensor]

FIRST_FC = "roi_head.head.fc1.weight"
STATISTICS = ("backbone.mean", "backbone.std")  # the others keep them outside the weights


@dataclass(frozen=True)
class Layout:
    library: str
    layer: Callable[[list[str], bool], str]  # their name for the parts of ours, or for the norm that follows it
    standardise: Callable[[Weights], Weights]  # gives a layer that has had several names the one that `layer` uses
    background_first: bool = False  # and with a box and a mask of its own, which nothing reads

    def key(self, ours: str) -> str:
        if stage := stage_of(ours):  # a cascade has a list in the place of a module such as `roi_heads.box_head`
            heads, module, rest = self.key(in_stage(ours, 0)).split(".", 2)
            return f"{heads}.{module}.{stage}.{rest}"
        *parts, tensor = ours.split(".")
        norm = parts[-1] == "norm"
        return f"{self.layer(_in_one_list(parts[:-1] if norm else parts), norm)}.{tensor}"


def _in_one_list(parts: list[str]) -> list[str]:
    """The others number all of the RPN's convolutions."""
    match parts:
        case "rpn", "head", "conv":
            return ["rpn", "convs", "0"]
        case "rpn", "head", "more_convs", index:
            return ["rpn", "convs", str(int(index) + 1)]
    return parts


def _torchvision(parts: list[str], norm: bool) -> str:
    match parts:
        case "neck", kind, level:
            return f"backbone.fpn.{'inner' if kind == 'laterals' else 'layer'}_blocks.{level}.{int(norm)}"
        case "rpn", "convs", index:
            return f"rpn.head.conv.{index}.0"
        case "rpn", "head", output:
            return "rpn.head.cls_logits" if output == "objectness" else "rpn.head.bbox_pred"
        case "roi_head", "head", "convs", index:
            return f"roi_heads.box_head.{index}.{int(norm)}"
        case "roi_head", "head", "fc1" | "fc2" as fc:
            return f"roi_heads.box_head.fc{int(fc[2:]) + 5}"
        case "roi_head", "head", output:
            return f"roi_heads.box_predictor.{'cls_score' if output == 'classes' else 'bbox_pred'}"
        case "mask_head", "convs", index:
            return f"roi_heads.mask_head.{index}.{int(norm)}"
        case "mask_head", output:
            return f"roi_heads.mask_predictor.{'conv5_mask' if output == 'enlarge' else 'mask_fcn_logits'}"
        case "neck", extra:
            return f"backbone.fpn.extra_blocks.{extra}"
        case "head", tower, index:
            return f"head.{'classification' if tower == 'class_convs' else 'regression'}_head.conv.{index}.{int(norm)}"
        case "head", output:
            return "head.classification_head.cls_logits" if output == "classes" else "head.regression_head.bbox_reg"
    return ".".join(parts)


def _detectron2(parts: list[str], norm: bool) -> str:
    suffix = ".norm" if norm else ""
    match parts:
        case "backbone", "body", *inner:
            stage = f"res{int(inner.pop(0)[-1]) + 1}" if inner[0].startswith("layer") else "stem"
            name = re.sub(r"bn(\d)", r"conv\1.norm", ".".join([stage, *inner]))
            name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
            return f"backbone.bottom_up.{name}"
        case "neck", kind, level:
            return f"backbone.fpn_{kind.removesuffix('s')}{int(level) + 2}{suffix}"
        case "rpn", "convs", index:
            return f"proposal_generator.rpn_head.conv.conv{index}"
        case "rpn", "head", output:
            return f"proposal_generator.rpn_head.{'objectness_logits' if output == 'objectness' else 'anchor_deltas'}"
        case "roi_head", "head", "convs", index:
            return f"roi_heads.box_head.conv{int(index) + 1}{suffix}"
        case "roi_head", "head", "fc1" | "fc2" as fc:
            return f"roi_heads.box_head.{fc}"
        case "mask_head", "convs", index:
            return f"roi_heads.mask_head.mask_fcn{int(index) + 1}{suffix}"
        case "mask_head", output:
            return f"roi_heads.mask_head.{'deconv' if output == 'enlarge' else 'predictor'}"
    return _torchvision(parts, norm)


def _mmdetection(parts: list[str], norm: bool) -> str:
    inner = "bn" if norm else "conv"
    match parts:
        case "backbone", "body", *rest:
            return ".".join(["backbone", *rest])
        case "neck", kind, level:
            return f"neck.{'lateral' if kind == 'laterals' else 'fpn'}_convs.{level}.{inner}"
        case "rpn", "convs", index:
            return f"rpn_head.rpn_conv.{index}.conv"
        case "rpn", "head", output:
            return "rpn_head.rpn_cls" if output == "objectness" else "rpn_head.rpn_reg"
        case "roi_head", "head", "convs", index:
            return f"roi_head.bbox_head.shared_convs.{index}.{inner}"
        case "roi_head", "head", "fc1" | "fc2" as fc:
            return f"roi_head.bbox_head.shared_fcs.{int(fc[2:]) - 1}"
        case "roi_head", "head", output:
            return f"roi_head.bbox_head.fc_{'cls' if output == 'classes' else 'reg'}"
        case "mask_head", "convs", index:
            return f"roi_head.mask_head.convs.{index}.{inner}"
        case "mask_head", output:
            return f"roi_head.mask_head.{'upsample' if output == 'enlarge' else 'conv_logits'}"
    return ".".join(parts)


def _renamed(weights: Weights, names: dict[str, str]) -> Weights:
    def rename(key: str) -> str:
        layer, _, tensor = key.rpartition(".")
        return f"{names[layer]}.{tensor}" if layer in names else key

    return {rename(key): weight for key, weight in weights.items()}


def _standard_torchvision(weights: Weights) -> Weights:
    # Older files have bare convolutions, and v2 counts its linear layers along with its other ones.
    blocks = [f"backbone.fpn.{kind}_blocks.{level}" for kind in ("inner", "layer") for level in range(4)]
    linear = [found for key in weights if (found := re.fullmatch(r"(roi_heads\.box_head\.(\d+))\.weight", key))]
    linear.sort(key=lambda found: int(found[2]))
    names = {block: f"{block}.0" for block in blocks} | {"rpn.head.conv": "rpn.head.conv.0.0"}
    for index in range(8):
        names[f"roi_heads.mask_head.mask_fcn{index + 1}"] = f"roi_heads.mask_head.{index}.0"
        for tower in "head.classification_head.conv", "head.regression_head.conv":
            names[f"{tower}.{2 * index}"] = f"{tower}.{index}.0"
    return _renamed(weights, names | {found[1]: f"roi_heads.box_head.fc{n}" for n, found in enumerate(linear, 6)})


def _without_index(weights: Weights, modules: str, index: int) -> Weights:
    """One stage's weights, under the names that they would have outside a cascade."""
    return {re.sub(rf"^({modules})\.{index}\.", r"\1.", key): weight for key, weight in weights.items()}


def _standard_detectron2(weights: Weights) -> Weights:
    weights = _without_index(weights, r"roi_heads\.box_head|roi_heads\.box_predictor", 0)
    return _renamed(weights, {"proposal_generator.rpn_head.conv": "proposal_generator.rpn_head.conv.conv0"})


def _standard_mmdetection(weights: Weights) -> Weights:
    weights = _without_index(weights, r"roi_head\.bbox_head", 0)
    # Its cascade has a mask head in each stage. Ours has one, for the last stage's boxes.
    stages = {key: int(found[1]) for key in weights if (found := re.match(r"roi_head\.mask_head\.(\d)\.", key))}
    last = max(stages.values(), default=0)
    weights = {key: weight for key, weight in weights.items() if stages.get(key, last) == last}
    weights = _without_index(weights, r"roi_head\.mask_head", last)
    return _renamed(weights, {"rpn_head.rpn_conv": "rpn_head.rpn_conv.0.conv"})


TORCHVISION = Layout("torchvision", _torchvision, _standard_torchvision, background_first=True)
DETECTRON2 = Layout("detectron2", _detectron2, _standard_detectron2)
MMDETECTION = Layout("mmdetection", _mmdetection, _standard_mmdetection)
LAYOUTS = (TORCHVISION, DETECTRON2, MMDETECTION)
