"""The overrides that turn one section of settings into another."""

import json

from fpn_det.schema.section import Section


def overrides_between(key: str, old: Section, new: Section) -> list[str]:
    changed = {name: value for name, value in vars(new).items() if value != getattr(old, name)}
    return [f"{key}.{name}={json.dumps(value, separators=(',', ':'))}" for name, value in changed.items()]
