"""How two sections of settings differ."""

import json
from collections.abc import Iterator
from typing import Any

from fpn_det.schema.section import Section


def overrides_between(key: str, old: Section, new: Section) -> list[str]:
    """The overrides that turn the old section, called `key`, into the new one."""
    return [f"{key}.{name}={json.dumps(now, separators=(',', ':'))}" for name, _, now in _differences(old, new)]


def describe_changes(old: Section, new: Section) -> dict[str, str]:
    """A sentence for each key that differs."""
    return {key: f"{key} was {before} and is now {now}" for key, before, now in _differences(old, new)}


def _differences(old: Section, new: Section, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for name, now in vars(new).items():
        before = getattr(old, name)
        if isinstance(before, Section) and isinstance(now, Section):
            yield from _differences(before, now, f"{prefix}{name}.")
        elif before != now:
            yield f"{prefix}{name}", before, now
