"""mmdetection's conventions, from the config in its file. That is Python text, which is parsed and never run."""

import ast
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fpn_det.schema.conversion import ConvertSettings
from fpn_det.weights.importers.conventions import STYLES, Conventions, Style, cascade_keys
from fpn_det.weights.importers.foreign import Foreign

log = logging.getLogger(__name__)

MAX_CONFIG_CHARACTERS = 1 << 20
STRIDES = [4, 8, 16, 32, 64]
TEST_PIPELINE = r"(test_dataloader\.dataset|data\.test)\.pipeline\..*\."
BOX_HEAD = r"model\.roi_head\.bbox_head(\.\d+)?\."  # a cascade has a list of them
CASCADE_STDS = [[0.1, 0.1, 0.2, 0.2], [0.05, 0.05, 0.1, 0.1], [0.033, 0.033, 0.067, 0.067]]
# What changes the meaning of the weights but not their shapes, and the values that our model has.
REQUIRED = {
    r"model\.type": ["FasterRCNN", "MaskRCNN", "CascadeRCNN"],
    r"model\.backbone\.type": ["ResNet", "ResNeXt"],
    r"model\.backbone\.dilations": [[1, 1, 1, 1]],
    r"model\.backbone\.strides": [[1, 2, 2, 2]],
    r"model\.neck\.type": ["FPN"],
    r"model\.neck\.act_cfg\.type": [],
    r"model\.neck\.upsample_cfg\.mode": ["nearest"],
    r"model\..*\.conv_cfg\.type": ["Conv", "Conv2d"],
    r"model\.rpn_head\.anchor_generator\.type": ["AnchorGenerator"],
    r"model\.rpn_head\.anchor_generator\.(base_sizes|strides)": [STRIDES],
    r"model\.rpn_head\.anchor_generator\.center_offset": [0],
    r"model\.rpn_head\.anchor_generator\.scale_major": [True],
    r"model\.rpn_head\.(bbox_coder\.)?target_stds": [[1, 1, 1, 1]],
    r"model\..*\.bbox_coder\.type": ["DeltaXYWHBBoxCoder"],
    r"model\..*\.target_means": [[0, 0, 0, 0]],
    r"model\.roi_head\.type": ["StandardRoIHead", "CascadeRoIHead"],
    r"model\.roi_head\.bbox_roi_extractor\.\d+\.type": [],
    r"model\.roi_head\.bbox_roi_extractor\.type": ["SingleRoIExtractor"],
    r"model\.roi_head\.bbox_roi_extractor\.roi_layer\.type": ["RoIAlign"],
    r"model\.roi_head\.bbox_head\.(bbox_coder\.)?target_stds": [[0.1, 0.1, 0.2, 0.2]],
    r"model\.roi_head\.bbox_head\.\d+\.bbox_coder\.clip_border": [True],
    BOX_HEAD + r"loss_cls\.use_sigmoid": [False],
    r"model\.roi_head\.bbox_head\..*_predictor_cfg\.type": ["Linear"],
}
REQUIRED_FOR_MASKS = {
    r"model\.roi_head\.mask_roi_extractor\.\d+\.type": [],
    r"model\.roi_head\.mask_roi_extractor\.type": ["SingleRoIExtractor"],
    r"model\.roi_head\.mask_roi_extractor\.roi_layer\.type": ["RoIAlign"],
    r"model\.roi_head\.mask_head(\.\d+)?\.type": ["FCNMaskHead"],
    r"model\.roi_head\.mask_head(\.\d+)?\.predictor_cfg\.type": ["Conv", "Conv2d"],
}
# These leave the weights usable, with somewhat other detections.
EXPECTED = {
    TEST_PIPELINE + "keep_ratio": [True],
    r"(model\.)?test_cfg\.rcnn\.nms\.type": ["nms"],
    r"(model\.)?test_cfg\.rcnn\.mask_thr_binary": [0.5],
}
SETTINGS = {
    "model.anchors.ratios": r"model\.rpn_head\.anchor_generator\.ratios",
    "model.rpn.test_candidates": r"(model\.)?test_cfg\.rpn\.nms_pre",
    "model.rpn.test_proposals": r"(model\.)?test_cfg\.rpn\.(max_per_img|max_num)",
    "model.rpn.nms_iou": r"(model\.)?test_cfg\.rpn\.(nms\.iou_threshold|nms_thr)",
    "model.roi.sampling_ratio": r"model\.roi_head\.bbox_roi_extractor\.roi_layer\.(sampling_ratio|sample_num)",
    "model.roi.aligned": r"model\.roi_head\.bbox_roi_extractor\.roi_layer\.aligned",
    "model.mask.pool_size": r"model\.roi_head\.mask_roi_extractor\.roi_layer\.out(put)?_size",
    "model.detect.score_threshold": r"(model\.)?test_cfg\.rcnn\.score_thr",
    "model.detect.nms_iou": r"(model\.)?test_cfg\.rcnn\.nms\.iou_thr(eshold)?",
    "model.detect.max_detections": r"(model\.)?test_cfg\.rcnn\.max_per_img",
}


class Config:
    """A config's plain values, by dotted paths."""

    def __init__(self, text: Any) -> None:
        self.values: dict[str, Any] = {}
        if isinstance(text, str) and len(text) <= MAX_CONFIG_CHARACTERS:
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                # Early releases joined a config to its bases, each under the path of its file.
                for statement in ast.parse(re.sub(r"(?m)^[^=\n]*\.py$", "", text)).body:
                    if isinstance(statement, ast.Assign) and isinstance(name := statement.targets[0], ast.Name):
                        self.values.update(_entries(statement.value, name.id))

    def find(self, *patterns: str) -> Any:
        """The value at the first of these paths that the config has."""
        return next((value for pattern in patterns for _, value in self._matches(pattern)), None)

    def departures(self, allowed: dict[str, Any]) -> list[str]:
        found = [(path, value, good) for pattern, good in allowed.items() for path, value in self._matches(pattern)]
        return [f"{path}={value!r}" for path, value, good in found if value not in good]

    def _matches(self, pattern: str) -> list[tuple[str, Any]]:
        return [(path, value) for path, value in self.values.items() if re.fullmatch(pattern, path)]


def _entries(node: ast.expr, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, ast.Call):  # dict(...)
        for keyword in node.keywords:
            yield from _entries(keyword.value, f"{path}.{keyword.arg}")
    elif isinstance(node, ast.List) and any(isinstance(item, ast.Call) for item in node.elts):
        for index, item in enumerate(node.elts):
            yield from _entries(item, f"{path}.{index}")
    else:
        with suppress(ValueError, TypeError):  # it is not a plain value
            value = ast.literal_eval(node)
            if value is not None and path.endswith(".type"):
                yield path, str(value).rpartition(".")[2]
            elif value is not None:
                yield path, list(value) if isinstance(value, tuple) else value


def mmdetection_conventions(model: Foreign, asked: ConvertSettings) -> Conventions:
    meta = _section(model.wrapper, "meta")
    config = Config(meta.get("cfg") or meta.get("config"))
    if departures := config.departures(REQUIRED | (REQUIRED_FOR_MASKS if model.kind == "mask_rcnn" else {})):
        raise model.unsupported(f"its config has {departures[0]}")
    for departure in config.departures(EXPECTED | _pooling_of_boxes(config)):
        log.warning(f"{model.path} has {departure}, which is not followed, so its detections will differ somewhat.")
    if not config.find(r"model\.type"):
        log.warning(f"{model.path} holds no config, so mmdetection's usual anchors and input sizes are assumed.")
    dataset = _section(meta, "dataset_meta")
    names = dataset.get("classes") or dataset.get("CLASSES") or meta.get("CLASSES")
    names = [names] if isinstance(names, str) else names  # ("cat") without its comma
    conventions = Conventions(STYLES[asked.style] if asked.style else _style(model, config), _keys(config), names=names)
    return _with_cascade(conventions, model, config) if model.stages > 1 else conventions


def _with_cascade(conventions: Conventions, model: Foreign, config: Config) -> Conventions:
    if model.kind == "mask_rcnn":
        log.warning(
            f"{model.path} averages the masks of {model.stages} heads. Only the last is read, so its masks will differ "
            "somewhat, though not its boxes."
        )
    stages = range(model.stages)
    keys = cascade_keys(model) | {"model.roi.cascade_average": "logits"}
    ious = [config.find(rf"(model\.)?train_cfg\.rcnn\.{stage}\.assigner\.pos_iou_thr") for stage in stages]
    if _numbers(ious):
        keys["model.roi.cascade_ious"] = ious
    keys["model.roi.cascade_loss_weights"] = config.find(r"model\.roi_head\.stage_loss_weights")
    stds = [_box_stds(model, config, stage) for stage in stages]
    return replace(conventions, keys=conventions.keys | keys, box_stds=stds)


def _box_stds(model: Foreign, config: Config, stage: int) -> list[float]:
    """One box head in the config, without a list, stands for every stage."""
    stated = config.find(rf"model\.roi_head\.bbox_head(\.{stage})?\.(bbox_coder\.)?target_stds")
    if stated is None and not config.find(r"model\.type") and stage < len(CASCADE_STDS):
        return CASCADE_STDS[stage]
    if len(_numbers(stated)) != 4:
        raise model.unsupported(f"it does not give four target_stds for stage {stage + 1} of its cascade")
    return stated


def _pooling_of_boxes(config: Config) -> dict[str, Any]:
    """What a mask head's RoIAlign must have, because ours differs from the box head's only in size."""
    usual = {r"roi_layer\.sampling_ratio": 0, r"roi_layer\.aligned": True, "finest_scale": 56}
    stated = {name: config.find(rf"model\.roi_head\.bbox_roi_extractor\.{name}") for name in usual}
    return {
        rf"model\.roi_head\.mask_roi_extractor\.{name}": [usual[name] if value is None else value]
        for name, value in stated.items()
    }


def _section(parent: dict[Any, Any], name: str) -> dict[Any, Any]:
    return parent[name] if isinstance(parent.get(name), dict) else {}


def _style(model: Foreign, config: Config) -> Style:
    stated = config.find(r"model\.backbone\.style") or ("pytorch" if config.find(r"model\.type") else None)
    style = STYLES["caffe" if stated == "caffe" else "pytorch"]
    if not stated:
        log.warning(
            f"{model.path} does not say its style, so `pytorch` is assumed, as in most of mmdetection's models. "
            "If its config has style='caffe', add convert.style=caffe."
        )
    for place, swaps in (r"model\.data_preprocessor\.", False), (TEST_PIPELINE, True), (r"img_norm_cfg\.", True):
        mean, std, to_rgb = (config.find(place + name) for name in ("mean", "std", "(bgr_)?to_rgb"))
        if mean and std:
            return replace(style, mean=mean, std=std, bgr=not (swaps if to_rgb is None else to_rgb))
    return style


def _keys(config: Config) -> dict[str, Any]:
    keys: dict[str, Any] = {"model.roi.sampling_ratio": 0, "input.rounding": "nearest"}
    keys |= {key: value for key, pattern in SETTINGS.items() if (value := config.find(pattern)) is not None}
    if scales := _numbers(config.find(r"model\.rpn_head\.anchor_generator\.scales")):
        keys["model.anchors.sizes"] = [[scale * stride for scale in scales] for stride in STRIDES]
    if finest := _numbers([config.find(r"model\.roi_head\.bbox_roi_extractor\.finest_scale")]):
        keys["model.roi.canonical_side"] = 4 * finest[0]  # it names the side for P2, and we that for P4
    if sides := _numbers(config.find(TEST_PIPELINE + "(img_)?scale", r"test_pipeline\.\d+\.(img_)?scale")):
        keys |= {"input.short_sides": [min(sides)], "input.max_side": max(sides)}
    return keys


def _numbers(value: Any) -> list[float]:
    return value if isinstance(value, list) and all(isinstance(item, int | float) for item in value) else []
