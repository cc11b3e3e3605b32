"""The input size that a preset leaves to the data. A run stores it as plain numbers."""

import logging
import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fpn_det.data.sizes import MOST_PIXELS, WORTHWHILE, resize_objects, scale_input, shrinking_factor
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.schema.changes import overrides_between
from fpn_det.schema.input import InputSettings

log = logging.getLogger(__name__)


def with_input_size(settings: Settings, train: Split) -> Settings:
    """Apply `input.auto_scale`. The same data gives the same sizes, so a run continues with its own."""
    if not settings.input.auto_scale:
        return settings
    asked = replace(settings.input, auto_scale=None)
    scaled, reason = scaled_to_objects(train, asked, settings.input.auto_scale, settings.model.neck.first_level)
    if overrides := overrides_between("input", asked, scaled):
        log.info(f"{reason}, so training uses {shlex.join(overrides)}. To choose for yourself, set those keys.")
    return replace(settings, input=scaled)


def scaled_to_objects(
    split: Split, settings: InputSettings, bounds: Sequence[float], first_level: int
) -> tuple[InputSettings, str]:
    """Within `bounds`, a larger input if many objects are tiny, or a smaller one if it adds no detail; and why."""
    resized = resize_objects(split, settings, first_level)
    if not resized.meant.any():
        return settings, ""
    small_side = float(np.quantile(resized.sides[resized.meant], WORTHWHILE, method="lower"))
    if small_side < resized.tiny_side:
        room = math.sqrt(0.99 * MOST_PIXELS / resized.shapes.prod(1).max())
        factor = max(min(resized.tiny_side / small_side, room, bounds[1]), 1)
        reason = f"{resized.tiny.mean():.0%} of the objects would be under {resized.tiny_side} px a side"
    else:
        factor = max(shrinking_factor(resized), bounds[0])
        reason = f"The images would be enlarged {resized.enlargement:.1f} times, which adds no detail"
    return (factor != 1 and scale_input(resized, settings, factor)) or settings, reason
