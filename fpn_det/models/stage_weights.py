"""The weights of a cascade's stages by name. Stages count from 0, and a single box head is stage 0."""

import re

from torch import Tensor

from fpn_det.ops.coder import stage_coder

BOX_HEAD = re.compile(r"^roi_head\.(?:later\.(\d+)\.)?head\.")


def stage_of(name: str) -> int | None:
    """None for a weight that is in no box head."""
    if not (found := BOX_HEAD.match(name)):
        return None
    return int(found[1]) + 1 if found[1] else 0


def in_stage(name: str, stage: int) -> str:
    """The name of the same weight in this stage. A name from outside the box heads stays as it is."""
    return BOX_HEAD.sub(f"roi_head.later.{stage - 1}.head." if stage else "roi_head.head.", name)


def with_stages(weights: dict[str, Tensor], had: int, wanted: int) -> dict[str, Tensor]:
    """Surplus stages are left out. A new one is a copy of the last, and moves boxes just as that did."""
    if had == wanted:
        return weights
    last = had - 1
    fitted = {name: weight for name, weight in weights.items() if (stage_of(name) or 0) < wanted}
    for stage in range(had, wanted):
        gain = stage_coder(stage).shift_weight / stage_coder(last).shift_weight
        for name, weight in weights.items():
            if stage_of(name) == last:
                fitted[in_stage(name, stage)] = gain * weight if ".head.deltas." in name else weight
    return fitted
