"""Necks and heads from outside the package."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fpn_det.errors import UserError

Part = TypeVar("Part", bound=type[nn.Module])

# A checkpoint holds only a name, and nothing is imported by it, so opening one never runs code that you did not load.
_offered: dict[str, type[nn.Module]] = {}


def part(module: Part) -> Part:
    """Offer a class to the `model.custom` keys, under its own name."""
    _offered[module.__name__] = module
    return module


def chosen(name: str | None, built_in: Any, *trial: Any) -> Callable[..., Any]:
    """What builds the offered class of that name, or else the built-in one.

    Given the `trial` inputs, both must answer in the same shapes: maps in another order would train, but badly.
    """
    if name is None:
        return built_in
    if name not in _offered:
        raise UserError(
            f"model.custom: {name!r} is not among the classes marked with @fpn_det.part "
            f"({', '.join(_offered) or 'there are none'}). "
            "Import the file that defines it first, or run the command through that file."
        )
    offered, base = _offered[name], built_in.__base__

    def refusal(reason: str) -> UserError:
        return UserError(
            f"model.custom: to stand in for {built_in.__name__}, {name} must {reason}. See docs/extending.md."
        )

    def build(*arguments: Any, **options: Any) -> nn.Module:
        if not issubclass(offered, base):
            raise refusal(f"derive from {base.__module__}.{base.__name__}")
        try:
            inspect.signature(offered).bind(*arguments, **options)
        except TypeError as error:
            raise refusal(f"take {', '.join(inspect.signature(built_in).parameters)} ({error})") from None
        module = offered(*arguments, **options)
        with torch.no_grad():
            given, wanted = (_shapes(own.eval()(*trial)) for own in (module, built_in(*arguments, **options)))
        if given != wanted:
            raise refusal(f"turn the shapes {_shapes(trial)[1:-1]} into {wanted}, but it gives {given}")
        return module.train()

    return build


def _shapes(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_shapes, value))})"
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__
