"""Backbones, necks, heads and detectors from outside the package."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.errors import UserError
from fpn_det.models.outputs import output_weights
from fpn_det.schema.model import CustomSettings

# A checkpoint holds only a name, and nothing is imported by it, so opening one never runs code that you did not load.
_offered: dict[str, type[nn.Module]] = {}


def part[Part: type[nn.Module]](module: Part) -> Part:
    """A class decorator that registers your own backbone, neck, head or detector.

    After that, a `model.custom` key can select the class by its name, as in `model.custom.box_head=MyHead`. A
    checkpoint stores the name and the arguments but not the code, so import the class's file before you load one.

    Args:
        module: A subclass of `torch.nn.Module`.

    Returns:
        The same class, unchanged.
    """
    _offered[module.__name__] = module
    return module


class Custom:
    """The class that one of the `model.custom` keys names, with the arguments that the settings give it."""

    def __init__(self, settings: CustomSettings, key: str) -> None:
        self.key = key
        self.name: str = getattr(settings, key)
        self.arguments: dict[str, Any] = getattr(settings.arguments, key)
        if self.name not in _offered:
            raise UserError(
                f"model.custom.{key}: {self.name!r} is not among the classes marked with @fpn_det.part "
                f"({', '.join(_offered) or 'there are none'}). "
                "Import the file that defines it first, or run the command through that file."
            )

    def refusal(self, reason: str) -> UserError:
        return UserError(f"model.custom.{self.key}: {self.name} must {reason}. See docs/extending.md.")

    def subclass_of(self, base: type) -> Any:
        if not issubclass(_offered[self.name], base):
            raise self.refusal(f"derive from {base.__module__}.{base.__name__}")
        return _offered[self.name]

    def create(self, base: type, *given: Any, takes: str = "", **named: Any) -> Any:
        """An instance. `takes` names what the package passes to it, for the message."""
        offered = self.subclass_of(base)
        try:
            inspect.signature(offered).bind(*given, **named, **self.arguments)
        except TypeError as error:
            wanted = " and ".join(filter(None, [takes, f"what model.custom.arguments.{self.key} holds"]))
            raise self.refusal(f"take {wanted} ({error})") from None
        module = offered(*given, **named, **self.arguments)
        try:
            output_weights(module)
        except AttributeError as error:
            raise self.refusal(f"list only its own layers in the dict `output_layers` ({error})") from None
        return module


def chosen(settings: CustomSettings, key: str, built_in: Any, *trial: Any) -> Callable[..., Any]:
    """What builds the class that `key` names, or else the built-in one.

    Given the `trial` inputs, both must answer in the same shapes: maps in another order would train, but badly.
    """
    if getattr(settings, key) is None:
        return built_in
    custom = Custom(settings, key)

    def build(*given: Any, **named: Any) -> nn.Module:
        module = custom.create(
            built_in.__base__, *given, takes=", ".join(inspect.signature(built_in).parameters), **named
        )
        ours = built_in(*given, **named)
        with torch.no_grad():
            found, wanted = (_shapes(own.eval()(*trial)) for own in (module, ours))
        if found != wanted:
            raise custom.refusal(f"turn the shapes {_shapes(trial)[1:-1]} into {wanted}, but it gives {found}")
        if not output_weights(module):  # then a layer that is named as ours is has the same role
            roles = getattr(ours, "output_layers", {})
            module.output_layers = {name: roles[name] for name, _ in module.named_children() if name in roles}
        return module.train()

    return build


def _shapes(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_shapes, value))})"
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__
