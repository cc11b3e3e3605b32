"""Necks and heads from outside the package."""

from typing import Any, TypeVar

from torch import nn

from fpn_det.errors import UserError

Part = TypeVar("Part", bound=type[nn.Module])

# A checkpoint holds only a name, and nothing is imported by it, so opening one never runs code that you did not load.
_offered: dict[str, type[nn.Module]] = {}


def part(module: Part) -> Part:
    """Offer a class to the `model.custom` keys, under its own name."""
    _offered[module.__name__] = module
    return module


def chosen(name: str | None, built_in: type[nn.Module]) -> Any:
    """The offered class of that name, which takes the arguments of the one that it stands in for."""
    if name is not None and name not in _offered:
        raise UserError(
            f"model.custom: {name!r} is not among the classes marked with @fpn_det.part "
            f"({', '.join(_offered) or 'there are none'}). "
            "Import the file that defines it first, or run the command through that file."
        )
    return built_in if name is None else _offered[name]
