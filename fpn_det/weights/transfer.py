"""Start a model from trained weights: their architecture becomes its own, and its classifier is rebuilt."""

import json
import logging
from collections.abc import Collection, Iterable
from dataclasses import asdict, replace
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fpn_det.errors import UserError
from fpn_det.models.detector import PyramidDetector
from fpn_det.models.outputs import ClassOutput, output_weights
from fpn_det.models.stage_weights import with_stages
from fpn_det.models.weight_groups import Component, components_of, owner_of
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.schema.model import ModelSettings
from fpn_det.weights.checkpoint import Checkpoint, find_misfits, parse
from fpn_det.weights.importers.layouts import Weights

log = logging.getLogger(__name__)

CLASSES_NAMED = 10  # in a message


def values_of(settings: Settings, keys: Iterable[str]) -> dict[str, Any]:
    return {key: attrgetter(key)(settings) for key in keys}


def with_values(settings: Settings, values: dict[str, Any], source: Path) -> Settings:
    tree = asdict(settings)
    for key, value in values.items():
        *sections, name = key.split(".")
        reduce(getitem, sections, tree)[name] = value
    return parse(Settings, tree, source)


def shared_components(model: ModelSettings, source: Checkpoint) -> list[Component]:
    return [component for component in components_of(model) if component in components_of(source.model_settings)]


def adopt_architecture(settings: Settings, source: Checkpoint, chosen: Collection[str]) -> Settings:
    """The settings with the source's architecture, but for the kind of detector and the keys that the user chose."""
    theirs = _architecture(source, settings.model)
    ours = values_of(settings, theirs)
    taken = {key: value for key, value in theirs.items() if key not in chosen}
    for part in vars(settings.model.custom.arguments):
        name = f"model.custom.{part}"
        arguments = f"model.custom.arguments.{part}"
        if arguments in taken:  # they belong to their class, and those that the user gave come first
            is_same_class = name in taken or ours[name] == theirs[name]
            taken[arguments] = theirs[arguments] | ours[arguments] if is_same_class else ours[arguments]
    return with_values(settings, taken, source.path)


def has_whole_backbone(source: Checkpoint, model: PyramidDetector, settings: ModelSettings) -> bool:
    """It does not if the model runs a stage of the backbone in a head that the source lacks."""
    ours = components_of(settings)
    shared = shared_components(settings, source)
    backbone = set(model.backbone.parameters())
    return all(owner_of(name, ours) in shared for name, weight in model.named_parameters() if weight in backbone)


def adopt_weights(model: nn.Module, settings: Settings, classes: Classes, source: Checkpoint) -> Weights:
    """A new model's weights, with the source's in their place in the components that both have."""
    ours = components_of(settings.model)
    theirs = components_of(source.model_settings)
    shared = shared_components(settings.model, source)
    stages = source.model_settings.box_stages
    source = replace(source, model=with_stages(source.model, stages, settings.model.box_stages))

    def in_shared(weights: Weights, components: list[Component]) -> Weights:
        names = (name for name in weights if not name.endswith("num_batches_tracked"))  # frozen BatchNorm has none
        return {name: weights[name] for name in names if owner_of(name, components) in shared}

    fresh = model.state_dict()
    wanted = in_shared(fresh, ours)
    given = in_shared(source.model, theirs)
    class_layers = {
        name: output
        for name, output in output_weights(model).items()
        if isinstance(output, ClassOutput) and name in wanted and _has_layout(given.get(name), fresh[name], output)
    }
    copied = {name: weight for name, weight in wanted.items() if name not in class_layers}
    differences = "; ".join(_differences(settings, source))
    if misfits := find_misfits(copied, given) + [name for name in given if name not in fresh]:
        raise UserError(
            f"The weights of init={source.path} do not fit the model that was asked for: {differences or misfits[0]}. "
            "Remove those keys, or the preset that sets them, to use the architecture of these weights."
        )
    if differences:
        log.warning(
            f"The weights of init={source.path} were trained with other settings, and will have to adapt: "
            f"{differences}."
        )
    if ours != theirs:
        fates = {
            "Kept": [component.name for component in shared],
            "New": [component.name for component in ours if component not in shared],
            "Left out": [component.name for component in theirs if component not in shared],
        }
        log.info(
            f"{source.path} has {source.model_settings.choice}, and this run has {settings.model.choice}. "
            + " ".join(f"{fate}: {', '.join(names)}." for fate, names in fates.items() if names)
        )
    return fresh | {name: given[name] for name in copied} | _class_rows(class_layers, fresh, classes, source)


def _has_layout(theirs: Tensor | None, ours: Tensor, output: ClassOutput) -> bool:
    """Whether the two weights differ in their number of classes at most."""
    if theirs is None:
        return False
    return theirs.shape[1:] == ours.shape[1:] and len(theirs) % (output.anchors * output.per_class) == 0


def _architecture(source: Checkpoint, model: ModelSettings) -> dict[str, Any]:
    """The source's, in the components that `model` has too."""
    keys = [key for component in shared_components(model, source) for key in component.keys]
    return values_of(Settings(model=source.model_settings, input=source.input_settings), keys)


def _differences(settings: Settings, source: Checkpoint) -> list[str]:
    theirs = _architecture(source, settings.model)
    ours = values_of(settings, theirs)
    for values in ours, theirs:  # the part after the dot only picks ImageNet weights
        values["model.backbone.name"] = values["model.backbone.name"].partition(".")[0]
    changed = [key for key in theirs if ours[key] != theirs[key]]
    return [f"{key} was {json.dumps(theirs[key])} and is now {json.dumps(ours[key])}" for key in changed]


def _class_rows(layers: dict[str, ClassOutput], fresh: Weights, classes: Classes, source: Checkpoint) -> Weights:
    """Background and the classes of the same name keep their rows."""
    old_rows = {name: row for row, name in enumerate(source.classes.names)}
    new = [row for row, name in enumerate(classes.names) if name in old_rows]
    old = [old_rows[classes.names[row]] for row in new]
    weights = {name: fresh[name].clone() for name in layers}
    for name, output in layers.items():
        ours = output.by_class(weights[name])
        theirs = output.by_class(source.model[name])
        was_agnostic = theirs.shape[1] == 1 and (len(source.classes) > 1 or output.class_agnostic)
        if output.background:
            ours[:, [*new, -1]] = theirs[:, [*old, -1]]
        elif was_agnostic:
            ours[:] = theirs
        elif not output.class_agnostic:
            ours[:, new] = theirs[:, old]
    if layers and len(new) < len(classes):
        message = (
            f"{source.path} was trained on other classes, so {len(classes) - len(new)} of {len(classes)} classes "
            "start from random weights."
        )
        if new:
            kept = [classes.names[row] for row in new]
            shown = kept if len(kept) <= CLASSES_NAMED else [*kept[:CLASSES_NAMED], "..."]
            message += f" Kept by name: {', '.join(shown)}."
        log.info(message)
    return weights
