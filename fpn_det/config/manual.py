"""docs/keys.md, written from the schema: `python -m fpn_det.config.manual`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fpn_det.config.settings import SCHEMA
from fpn_det.schema import Settings

INTRODUCTION = """\
# Keys

Every setting, with the default that holds where no preset or file gives another. [Configuration](configuration.md)
says how to set them. `make keys` writes this page from `fpn_det/schema/`.
"""
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
TYPES = {"string": "text", "boolean": "true or false", "object": "map", "array": "list"}


def render() -> str:
    schema = SCHEMA.json_schema()
    return "\n".join([INTRODUCTION, *_tables(schema, asdict(Settings()), schema["$defs"], "")])


def _tables(section: dict[str, Any], defaults: dict[str, Any], definitions: dict[str, Any], path: str) -> Iterator[str]:
    rows: list[str] = []
    inner: list[str] = []
    for name, field in section["properties"].items():
        key = f"{path}.{name}".lstrip(".")
        if "$ref" in field:
            inner += _tables(definitions[field["$ref"].rpartition("/")[2]], defaults[name], definitions, key)
        else:
            meaning = " ".join(field["description"].split())
            cells = [f"`{key}`", _values(field), f"`{json.dumps(defaults[name])}`", meaning]
            rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    if rows:
        yield "\n".join(
            [f"## {path or 'General'}\n", "| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows, ""]
        )
    yield from inner


def _values(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return " or ".join(_values(member) for member in field["anyOf"])
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    bounds = ", ".join(f"{sign} {field[bound]:g}" for bound, sign in BOUNDS.items() if bound in field)
    return f"{TYPES.get(field['type'], field['type'])} {bounds}".strip()


if __name__ == "__main__":
    print(render(), end="")
