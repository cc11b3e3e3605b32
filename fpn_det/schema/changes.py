"""The overrides that turn one section of settings into another."""

import json

from fpn_det.schema.section import Section


def overrides_between(key: str, old: Section, new: Section) -> list[str]:
    overrides = []
    for name, value in vars(new).items():
        if isinstance(value, Section):
            overrides += overrides_between(f"{key}.{name}", getattr(old, name), value)
        elif value != getattr(old, name):
            overrides.append(f"{key}.{name}={json.dumps(value, separators=(',', ':'))}")
    return overrides
