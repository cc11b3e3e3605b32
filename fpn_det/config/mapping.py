"""Convert settings given as a Python mapping into the `key=value` strings of the command line."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from fpn_det.config.keys import all_keys
from fpn_det.config.reading import NULLS
from fpn_det.errors import UserError

OverridesLike = Mapping[str, Any] | Sequence[str] | None


def as_texts(overrides: OverridesLike) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={_text(_plain(value, key))}" for key, value in _dotted(overrides)]
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list of strings, or a mapping: write [{overrides!r}]")
    return [str(text) for text in overrides or ()]


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten sections into dotted keys. A setting whose value is a mapping, such as `data.rename`, stays whole."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and any(known.startswith(f"{key}.") for known in all_keys()):
            yield from _dotted(value, f"{key}.")
        else:
            yield key, value


def _plain(value: Any, key: str) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return "".join(os.fspath(value))  # a subclass of str, which YAML refuses, becomes plain text
    if isinstance(value, Mapping):
        return {_plain(name, key): _plain(item, key) for name, item in value.items()}
    if isinstance(value, Sequence):
        return [_plain(item, key) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise UserError(
        f"{key} is a {type(value).__name__}. Give a string, a path, a number, None, or a list or dict of those"
    )


def _text(value: Any) -> str:
    if isinstance(value, str):
        would_be_parsed = value in NULLS or value.lstrip().startswith(("[", "{", "'", '"'))
        return f"'{value}'" if would_be_parsed else value
    if isinstance(value, list | dict):
        flow = yaml.safe_dump(value, default_flow_style=True, allow_unicode=True, sort_keys=False, width=2**31)
        return flow.strip()
    return "null" if value is None else str(value)
