"""Start a model from trained weights: their architecture becomes its own, and its classifier is rebuilt."""

import json
import logging
from collections.abc import Collection, Iterable
from dataclasses import asdict, fields
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

from fpn_det.errors import UserError
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.schema.model import AnchorSettings, NeckSettings
from fpn_det.weights.checkpoint import Checkpoint, find_misfits, parse
from fpn_det.weights.layouts import CLASS_LAYERS, Weights

log = logging.getLogger(__name__)

ANCHOR_KEYS = [f"model.anchors.{field.name}" for field in fields(AnchorSettings)]
# The layers, and what they were trained to expect. All else is the recipe, which is the new run's own.
ARCHITECTURE = [
    *(f"model.backbone.{name}" for name in ("name", "stride_in_1x1")),
    *(f"model.neck.{field.name}" for field in fields(NeckSettings)),
    *ANCHOR_KEYS,
    *(f"model.rpn.{name}" for name in ("convs", "shared")),
    *(f"model.roi.{name}" for name in ("pool_size", "sampling_ratio", "aligned", "canonical_side")),
    *(f"model.roi.{name}" for name in ("head", "convs", "norm", "fcs", "hidden", "class_agnostic")),
    *(f"input.{name}" for name in ("rounding", "antialias")),
]


def values_of(settings: Settings, keys: Iterable[str]) -> dict[str, Any]:
    return {key: attrgetter(key)(settings) for key in keys}


def with_values(settings: Settings, values: dict[str, Any], source: Path) -> Settings:
    tree = asdict(settings)
    for key, value in values.items():
        *sections, name = key.split(".")
        reduce(getitem, sections, tree)[name] = value
    return parse(Settings, tree, source)


def adopt_architecture(settings: Settings, source: Checkpoint, chosen: Collection[str]) -> Settings:
    """The settings with the source's architecture, but for the keys that the user chose."""
    return with_values(settings, {key: v for key, v in _architecture(source).items() if key not in chosen}, source.path)


def adopt_weights(fresh: Weights, settings: Settings, classes: Classes, source: Checkpoint) -> Weights:
    """A new model's weights, with the source's in their place."""

    def is_shared(name: str) -> bool:
        one_stage = settings.model.proposals_only or source.model_settings.proposals_only
        second_stage = name.startswith(("roi_head.", "backbone.last_stage."))
        # Frozen BatchNorm has no counter.
        return not (
            name.startswith(CLASS_LAYERS) or name.endswith("num_batches_tracked") or (one_stage and second_stage)
        )

    wanted = {name: weight for name, weight in fresh.items() if is_shared(name)}
    unused = [name for name in source.model if is_shared(name) and name not in fresh]
    differences = "; ".join(_differences(settings, source))
    if misfits := find_misfits(wanted, source.model) + unused:
        raise UserError(
            f"The weights of init={source.path} do not fit the model that was asked for: {differences or misfits[0]}. "
            "Leave out those keys, or the preset that sets them, and the weights bring their own architecture."
        )
    if differences:
        log.warning(f"The weights of init={source.path} will have to adapt to what was asked for: {differences}.")
    return fresh | {name: source.model[name] for name in wanted} | _class_layers(fresh, settings, classes, source)


def _architecture(source: Checkpoint) -> dict[str, Any]:
    return values_of(Settings(model=source.model_settings, input=source.input_settings), ARCHITECTURE)


def _differences(settings: Settings, source: Checkpoint) -> list[str]:
    ours, theirs = values_of(settings, ARCHITECTURE), _architecture(source)
    for values in ours, theirs:  # the part after the dot only picks ImageNet weights
        values["model.backbone.name"] = values["model.backbone.name"].partition(".")[0]
    changed = [key for key in ARCHITECTURE if ours[key] != theirs[key]]
    return [f"{key} was {json.dumps(theirs[key])} and is now {json.dumps(ours[key])}" for key in changed]


def _class_layers(fresh: Weights, settings: Settings, classes: Classes, source: Checkpoint) -> Weights:
    """Background and the classes of the same name keep their rows."""
    old_rows = {name: row for row, name in enumerate(source.classes.names)}
    new = [row for row, name in enumerate(classes.names) if name in old_rows]
    old = [old_rows[classes.names[row]] for row in new]
    layers = {
        name: weight.clone() for name, weight in fresh.items() if name.startswith(CLASS_LAYERS) and name in source.model
    }
    for name, weight in layers.items():
        if ".classes." in name:
            weight[[*new, -1]] = source.model[name][[*old, -1]]
        elif source.model_settings.roi.class_agnostic:
            weight.unflatten(0, (-1, 4))[:] = source.model[name]
        elif not settings.model.roi.class_agnostic:
            weight.unflatten(0, (-1, 4))[new] = source.model[name].unflatten(0, (-1, 4))[old]
    if layers and len(new) < len(classes):
        kept = ", ".join(classes.names[row] for row in new[:10]) + ", ..." * (len(new) > 10)
        log.info(
            f"{source.path} knows other classes, so {len(classes) - len(new)} of {len(classes)} start anew."
            + f" Kept by name: {kept}." * bool(new)
        )
    return layers
