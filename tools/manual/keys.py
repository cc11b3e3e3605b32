"""docs/keys.md, from the schema and the default preset."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import reduce
from operator import getitem
from typing import Any

from fpn_det.config.library import DEFAULT_PRESET
from fpn_det.config.settings import SCHEMA, Overrides, compose
from fpn_det.schema import Settings

from .markdown import page, table

INTRODUCTION = """\
# Keys

These are all the settings. [Configuration](configuration.md) says how to set them. `make keys` writes this page from
`fpn_det/schema/`.

The default is the value that you get without naming a preset. Where a *base* value follows it, other
[presets](commands.md#presets) start from that value. A run's `config.yaml` shows the values that it used."""
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
TYPES = {"string": "text", "boolean": "true or false", "object": "map", "array": "list"}


def render() -> str:
    schema = SCHEMA.json_schema()
    defaults = asdict(compose(DEFAULT_PRESET, Overrides()))
    base = asdict(Settings())
    paragraphs = [INTRODUCTION]
    for section, fields in _sections(schema, schema["$defs"], ()):
        rows = []
        for name, field in fields.items():
            path = *section, name
            default = _default(reduce(getitem, path, defaults), reduce(getitem, path, base))
            rows.append([f"`{'.'.join(path)}`", _values(field), default, " ".join(field["description"].split())])
        paragraphs += [f"## {'.'.join(section) or 'General'}", table(["Key", "Takes", "Default", "Meaning"], rows)]
    return page(paragraphs)


def _sections(
    schema: dict[str, Any], definitions: dict[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """The path and the plain fields of this section, and then of those inside it."""
    if fields := {name: field for name, field in schema["properties"].items() if "$ref" not in field}:
        yield path, fields
    for name, field in schema["properties"].items():
        if "$ref" in field:
            yield from _sections(definitions[field["$ref"].rpartition("/")[2]], definitions, (*path, name))


def _default(default: Any, base: Any) -> str:
    text = f"`{json.dumps(default)}`"
    return text if default == base else f"{text} (base: `{json.dumps(base)}`)"


def _values(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return " or ".join(_values(member) for member in field["anyOf"])
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "const" in field:
        return f"`{field['const']}`"
    bounds = ", ".join(f"{sign} {field[bound]:g}" for bound, sign in BOUNDS.items() if bound in field)
    return f"{TYPES.get(field['type'], field['type'])} {bounds}".strip()
