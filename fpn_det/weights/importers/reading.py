"""Read a detector from a file of ours or of another library."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fpn_det.errors import UserError
from fpn_det.models.build import build_model
from fpn_det.models.stage_weights import in_stage
from fpn_det.ops.coder import stage_coder
from fpn_det.schema import Settings
from fpn_det.schema.conversion import ConvertSettings
from fpn_det.schema.model import ModelSettings
from fpn_det.weights.checkpoint import Checkpoint, checkpoint_from, find_misfits, parse
from fpn_det.weights.importers import published
from fpn_det.weights.importers.class_layers import BOXES, CLASS_LAYERS, SCORES, by_class, layer_of
from fpn_det.weights.importers.conventions import (
    NORM_EPS,
    Conventions,
    Style,
    detectron2_conventions,
    torchvision_conventions,
)
from fpn_det.weights.importers.foreign import Foreign, find_model
from fpn_det.weights.importers.layouts import DETECTRON2, FIRST_FC, MMDETECTION, STATISTICS, TORCHVISION, Weights
from fpn_det.weights.importers.mmdetection import mmdetection_conventions
from fpn_det.weights.importers.naming import UNUSED, classes_of, name_retinanet_rows, name_rows
from fpn_det.weights.importers.unpickling import load_inert
from fpn_det.weights.transfer import values_of, with_values

log = logging.getLogger(__name__)

CONVENTIONS = {
    TORCHVISION: torchvision_conventions,
    DETECTRON2: detectron2_conventions,
    MMDETECTION: mmdetection_conventions,
}
# Counters, what follows from the settings, and mmdetection 2's copy of a moving average.
NOT_WEIGHTS = ("num_batches_tracked", "cell_anchors", "pixel_mean", "pixel_std", "ema_")


def read_weights(source: str | Path, settings: Settings, told: Collection[str]) -> Checkpoint:
    """`told` are the keys of `settings` that describe a foreign file, where its library's habits do not."""
    path = Path(source)
    content = open_source(source)
    if is_checkpoint(content):
        return replace(checkpoint_from(content, path), training=None)
    model = find_model(content, path, settings.model.has_masks)
    # RetinaNet's anchors say nothing of an RPN's, nor the reverse.
    described = values_of(settings, told) if model.has_rpn == settings.model.has_rpn else {}
    return import_model(model, settings.convert, described)


def convert_weights(source: Path, asked: ConvertSettings, told: dict[str, Any]) -> Checkpoint:
    """Another library's file as a checkpoint, with any mask head unless `told` asks for a detector without one."""
    content = open_source(source)
    if is_checkpoint(content):
        raise UserError(f"{source} is already an fpn_det checkpoint. Use it as it is.")
    return import_model(find_model(content, source, masks=told.get("model.kind") != "faster_rcnn"), asked, told)


def open_source(source: str | Path) -> Any:
    return published.fetch(str(source)) if str(source).startswith(published.PREFIX) else load_inert(Path(source))


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("format"), int)


def import_model(model: Foreign, asked: ConvertSettings, told: dict[str, Any]) -> Checkpoint:
    """A checkpoint that detects what the model does in its own library."""
    shown = model.architecture()
    conventions = _conventions(model, asked)
    if model.has_rpn:
        rows = name_rows(model.outputs - 1, model.first_id, asked.classes, conventions.names, str(model.path))
        shown["model.roi.unused_classes"] = rows.count(UNUSED)
    else:  # its scores do not depend on each other, so the unused ones can go
        rows = name_retinanet_rows(model.outputs, asked.classes, str(model.path))
    classes = classes_of(rows, model.first_id)
    for key, value in told.items():
        if key in shown and str(shown[key]) != str(value).partition(".")[0]:
            raise UserError(f"{key}={value} does not fit {model.path}, which has {shown[key]}. Leave the key out.")
    values = conventions.keys | {"model.backbone.stride_in_1x1": conventions.style.stride_in_1x1} | shown | told
    settings = with_values(Settings(), values, model.path)
    if model.has_rpn and settings.model.box_stages != max(model.stages, 1):
        raise UserError(
            f"model.roi.cascade_ious={settings.model.roi.cascade_ious} does not fit {model.path}, which has "
            f"{model.stages} box head(s). Leave the key out. To change their number, train with init= and that key."
        )

    weights = _gather(model, settings.model, rows)
    _fold_conventions(weights, conventions)
    _fold_box_stds(weights, conventions.box_stds)
    if broken := [name for name, weight in weights.items() if not weight.isfinite().all()]:
        raise UserError(f"{model.path} has numbers that are not finite, in {broken[0]}. Use an earlier checkpoint.")
    log.info(
        f"Read {model.path}: {model.layout.library}'s {settings.model.title} on {shown['model.backbone.name']}, with "
        f"{len(classes)} classes, {'BGR' if conventions.style.bgr else 'RGB'} input and a BatchNorm epsilon of "
        f"{conventions.norm_eps:g}."
    )
    return Checkpoint(model.path, weights, settings.model, settings.input, classes)


def _conventions(model: Foreign, asked: ConvertSettings) -> Conventions:
    usual = CONVENTIONS[model.layout](model, asked)
    style = vars(usual.style) | {"mean": asked.mean or usual.style.mean, "std": asked.std or usual.style.std}
    norm_eps = usual.norm_eps if asked.norm_eps is None else asked.norm_eps
    return replace(usual, style=parse(Style, style, model.path), norm_eps=norm_eps)


def _gather(model: Foreign, settings: ModelSettings, rows: list[str]) -> Weights:
    """Every weight under our name and in our order. One too many is as wrong as one too few."""
    with torch.device("meta"):
        expected = build_model(settings, len(rows) - rows.count(UNUSED)).state_dict()
    expected = {name: weight for name, weight in expected.items() if name not in STATISTICS}
    weights = {name: model[name] for name in expected if "num_batches_tracked" not in name}
    read = set(map(model.layout.key, weights))
    if extra := [key for key in model.weights if key not in read and not any(word in key for word in NOT_WEIGHTS)]:
        raise model.unsupported(f"it has {len(extra)} weights of unknown layers, such as {extra[0]}")
    sizes = len(settings.anchors.sizes[0])
    ratios = len(settings.anchors.ratios)
    if model.anchors != sizes * ratios:
        raise UserError(
            f"{model.path} has {model.anchors} anchors at each position, not {sizes * ratios}. "
            "Give the model.anchors.sizes (a list for each of five levels) and model.anchors.ratios of its training."
        )

    for name, weight in weights.items():
        role = in_stage(name, 0)
        try:
            if role == FIRST_FC:  # they flatten a RoI channel by channel, and we pixel by pixel
                weights[name] = weight.unflatten(1, (settings.neck.channels, -1)).mT.flatten(1)
            elif layer_of(role) in CLASS_LAYERS and not (layer_of(role) == BOXES and settings.roi.class_agnostic):
                weights[name] = _class_rows(role, weight, rows, model)
            elif name.startswith(("rpn.head.objectness.", "rpn.head.deltas.")) and model.layout is DETECTRON2:
                weights[name] = weight.unflatten(0, (sizes, ratios, -1)).transpose(0, 1).flatten(0, 2)
        except (RuntimeError, IndexError) as error:
            raise model.unsupported(f"{model.layout.key(name)} has the shape {list(weight.shape)}") from error
    for name in find_misfits({name: expected[name] for name in weights}, weights):
        raise model.unsupported(f"{model.layout.key(name)} has the shape {list(model[name].shape)}")
    return weights | {name: torch.tensor(0) for name in expected if name not in weights}


def _class_rows(name: str, weight: torch.Tensor, rows: list[str], model: Foreign) -> torch.Tensor:
    """The classes' outputs. A softmax goes on with the unused rows, and then background."""
    used = [row for row, label in enumerate(rows, model.first_id) if label != UNUSED]
    if layer_of(name) == SCORES:
        unused = [row for row, label in enumerate(rows, model.first_id) if label == UNUSED]
        return weight[[*used, *unused, model.first_id - 1]]
    outputs = by_class(name, weight, model.anchors)  # for each row, or the same for all
    return outputs.expand(-1, model.first_id + len(rows), *outputs.shape[2:])[:, used].flatten(0, 2)


def _fold_box_stds(weights: Weights, box_stds: Sequence[Sequence[float]]) -> None:
    """Scale each stage's deltas so that our box coder makes the same boxes of them."""
    for stage, stds in enumerate(box_stds):
        coder = stage_coder(stage)
        gains = torch.tensor(stds) * torch.tensor([coder.shift_weight] * 2 + [coder.scale_weight] * 2)
        layer = in_stage(BOXES, stage)
        gains = gains.repeat(len(weights[f"{layer}.bias"]) // 4)
        weights[f"{layer}.weight"] = gains[:, None] * weights[f"{layer}.weight"]
        weights[f"{layer}.bias"] = gains * weights[f"{layer}.bias"]


def _fold_conventions(weights: Weights, conventions: Conventions) -> None:
    """Our model takes RGB and has one epsilon, so the weights make up for theirs."""
    style = conventions.style
    order = [2, 1, 0] if style.bgr else [0, 1, 2]
    weights["backbone.body.conv1.weight"] = weights["backbone.body.conv1.weight"][:, order]
    for name, values in zip(STATISTICS, (style.mean, style.std), strict=True):
        weights[name] = torch.tensor(values)[order]
    for name in [name for name in weights if name.startswith("backbone.") and name.endswith("running_var")]:
        # Into the scale: real variances go down to 1e-15, which float32 would lose in a difference from the epsilon.
        variance = weights[name].double()
        scale = name.replace("running_var", "weight")
        weights[scale] = (weights[scale] * ((variance + NORM_EPS) / (variance + conventions.norm_eps)).sqrt()).float()
