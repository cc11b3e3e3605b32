"""Start a model from trained weights: their architecture becomes its own, and its classifier is rebuilt."""

import json
import logging
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, fields
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

from fpn_det.errors import UserError
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.schema.model import AnchorSettings, ModelSettings, NeckSettings
from fpn_det.weights.checkpoint import Checkpoint, find_misfits, parse
from fpn_det.weights.importers.class_layers import CLASS_LAYERS, SCORES, by_class, layer_of, serves_all_classes
from fpn_det.weights.importers.layouts import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """What one kind of detector may share with another."""

    name: str
    weights: tuple[str, ...]  # how their names begin
    keys: tuple[str, ...]  # its layers, and what they were trained to expect; all else is the new run's own recipe


def _keys(sections: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for section, names in sections.items() for name in names.split())


ANCHOR_KEYS = tuple(f"model.anchors.{field.name}" for field in fields(AnchorSettings))
PYRAMID_KEYS = (*(f"model.neck.{field.name}" for field in fields(NeckSettings)), *ANCHOR_KEYS, "model.custom.neck")
BACKBONE = Part(
    "backbone",
    ("backbone.",),
    _keys({"model.backbone": "name stride_in_1x1", "input": "rounding antialias bands"}),
)
RPN = Part(
    "pyramid and RPN",
    ("neck.", "rpn."),
    PYRAMID_KEYS + _keys({"model.rpn": "convs shared", "model.custom": "rpn_head"}),
)
BOX_HEAD = Part(
    "box head",
    ("roi_head.", "backbone.last_stage."),
    _keys({"model.roi": "pool_size sampling_ratio aligned canonical_side"})
    + _keys({"model.roi": "head convs norm fcs hidden class_agnostic", "model.custom": "box_head"}),
)
MASK_HEAD = Part(
    "mask head",
    ("mask_head.",),
    _keys({"model.mask": "pool_size convs channels norm class_agnostic paste", "model.custom": "mask_head"}),
)
RETINA = Part(
    "pyramid and RetinaNet head",
    ("neck.", "head."),
    PYRAMID_KEYS + _keys({"model.retina": "convs norm", "model.custom": "retina_head"}),
)
PARTS = {
    "rpn": [BACKBONE, RPN],
    "faster_rcnn": [BACKBONE, RPN, BOX_HEAD],
    "mask_rcnn": [BACKBONE, RPN, BOX_HEAD, MASK_HEAD],
    "retinanet": [BACKBONE, RETINA],
}


def values_of(settings: Settings, keys: Iterable[str]) -> dict[str, Any]:
    return {key: attrgetter(key)(settings) for key in keys}


def with_values(settings: Settings, values: dict[str, Any], source: Path) -> Settings:
    tree = asdict(settings)
    for key, value in values.items():
        *sections, name = key.split(".")
        reduce(getitem, sections, tree)[name] = value
    return parse(Settings, tree, source)


def adopt_architecture(settings: Settings, source: Checkpoint, chosen: Collection[str]) -> Settings:
    """The settings with the source's architecture, but for the kind of detector and the keys that the user chose."""
    theirs = _architecture(source, settings.model)
    return with_values(settings, {key: value for key, value in theirs.items() if key not in chosen}, source.path)


def adopt_weights(fresh: Weights, settings: Settings, classes: Classes, source: Checkpoint) -> Weights:
    """A new model's weights, with the source's in their place in the parts that both have."""
    ours, theirs = PARTS[settings.model.kind], PARTS[source.model_settings.kind]
    new, left_out = [part for part in ours if part not in theirs], [part for part in theirs if part not in ours]
    unshared = tuple(prefix for part in new + left_out for prefix in part.weights)

    def is_shared(name: str) -> bool:
        # Frozen BatchNorm has no counter.
        return not (layer_of(name) in CLASS_LAYERS or name.startswith(unshared) or name.endswith("num_batches_tracked"))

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
    if unshared:
        fates = {"Kept": [part for part in ours if part in theirs], "New": new, "Left out": left_out}
        log.info(
            f"{source.path} has model.kind={source.model_settings.kind}, and this run {settings.model.kind}. "
            + " ".join(f"{fate}: {', '.join(part.name for part in parts)}." for fate, parts in fates.items() if parts)
        )
    return fresh | {name: source.model[name] for name in wanted} | _class_layers(fresh, settings, classes, source)


def _architecture(source: Checkpoint, model: ModelSettings) -> dict[str, Any]:
    """The source's, in the parts that `model` has too."""
    keys = [key for part in PARTS[model.kind] if part in PARTS[source.model_settings.kind] for key in part.keys]
    return values_of(Settings(model=source.model_settings, input=source.input_settings), keys)


def _differences(settings: Settings, source: Checkpoint) -> list[str]:
    theirs = _architecture(source, settings.model)
    ours = values_of(settings, theirs)
    for values in ours, theirs:  # the part after the dot only picks ImageNet weights
        values["model.backbone.name"] = values["model.backbone.name"].partition(".")[0]
    changed = [key for key in theirs if ours[key] != theirs[key]]
    return [f"{key} was {json.dumps(theirs[key])} and is now {json.dumps(ours[key])}" for key in changed]


def _class_layers(fresh: Weights, settings: Settings, classes: Classes, source: Checkpoint) -> Weights:
    """Background and the classes of the same name keep their rows."""
    old_rows = {name: row for row, name in enumerate(source.classes.names)}
    new = [row for row, name in enumerate(classes.names) if name in old_rows]
    old = [old_rows[classes.names[row]] for row in new]
    layers = {name: fresh[name].clone() for name in fresh.keys() & source.model if layer_of(name) in CLASS_LAYERS}
    anchors = len(settings.model.anchors.sizes[0]) * len(settings.model.anchors.ratios)
    for name, weight in layers.items():
        ours, theirs = by_class(name, weight, anchors), by_class(name, source.model[name], anchors)
        if layer_of(name) == SCORES:
            ours[:, [*new, -1]] = theirs[:, [*old, -1]]
        elif serves_all_classes(name, source.model_settings):
            ours[:] = theirs
        elif not serves_all_classes(name, settings.model):
            ours[:, new] = theirs[:, old]
    if layers and len(new) < len(classes):
        kept = ", ".join(classes.names[row] for row in new[:10]) + ", ..." * (len(new) > 10)
        log.info(
            f"{source.path} knows other classes, so {len(classes) - len(new)} of {len(classes)} start anew."
            + f" Kept by name: {kept}." * bool(new)
        )
    return layers
