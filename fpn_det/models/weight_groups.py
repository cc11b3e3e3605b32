"""The pieces that one detector may share with another, so that `init=` can take those that both have."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from fpn_det.schema.anchors import AnchorSettings
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.pyramid import NeckSettings


@dataclass(frozen=True)
class Component:
    name: str
    prefixes: tuple[str, ...]  # of the names of its weights
    keys: tuple[str, ...]  # its layers, and what they were trained to expect; all else is the new run's own recipe


def _keys(section: str, names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names.split())


def _custom(part: str) -> tuple[str, ...]:
    return f"model.custom.{part}", f"model.custom.arguments.{part}"


ANCHOR_KEYS = tuple(f"model.anchors.{field.name}" for field in fields(AnchorSettings))
PYRAMID_KEYS = (*(f"model.neck.{field.name}" for field in fields(NeckSettings)), *ANCHOR_KEYS, *_custom("neck"))
BACKBONE = Component(
    "backbone",
    ("backbone.",),
    _keys("model.backbone", "name stride_in_1x1") + _keys("input", "rounding antialias bands") + _custom("backbone"),
)
RPN = Component(
    "pyramid and RPN",
    ("neck.", "rpn."),
    PYRAMID_KEYS + _keys("model.rpn", "convs shared") + _custom("rpn_head"),
)
BOX_HEAD = Component(
    "box head",
    ("roi_head.", "backbone.last_stage."),
    _keys("model.roi", "pool_size sampling_ratio aligned canonical_side head convs norm fcs hidden class_agnostic")
    + _keys("model.roi", "cascade_ious cascade_average")
    + _custom("box_head")
    + _custom("roi_head"),
)
MASK_HEAD = Component(
    "mask head",
    ("mask_head.",),
    _keys("model.mask", "pool_size convs channels norm class_agnostic paste") + _custom("mask_head"),
)
RETINA = Component(
    "pyramid and RetinaNet head",
    ("neck.", "head."),
    PYRAMID_KEYS + _keys("model.retina", "convs norm") + _custom("retina_head"),
)


def components_of(settings: ModelSettings) -> list[Component]:
    custom = settings.custom
    if custom.detector:
        return [BACKBONE, Component(f"pyramid and {custom.detector} head", ("",), PYRAMID_KEYS + _custom("detector"))]
    if not settings.has_rpn:
        return [BACKBONE, RETINA]
    components = [BACKBONE, RPN]
    if settings.has_box_head:
        components.append(replace(BOX_HEAD, name=f"RoI head {custom.roi_head}") if custom.roi_head else BOX_HEAD)
    if settings.has_masks:
        components.append(MASK_HEAD)
    return components


def owner_of(weight: str, components: Sequence[Component]) -> Component | None:
    """The component whose prefix fits most of the weight's name."""
    fitting = {prefix: own for own in components for prefix in own.prefixes if weight.startswith(prefix)}
    return fitting[max(fitting, key=len)] if fitting else None
