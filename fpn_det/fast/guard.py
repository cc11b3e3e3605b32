"""The plain model decides. A fast method runs only while it stands for the code that would otherwise run."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, cast

from torch import nn
from torch.nn.modules import module as torch_module

from fpn_det.fast.originals import edited

log = logging.getLogger(__name__)

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def restates[Method: Callable[..., Any]](
    *others: str, only_if: Callable[[Any], bool] | None = None
) -> Callable[[Method], Method]:
    """Mark a method that does the work of the plain one of its name, and of these `others`, without calling them."""

    def decorate(fast: Method) -> Method:
        @wraps(fast)
        def guarded(self: nn.Module, *arguments: Any, **options: Any) -> Any:
            plain = super(type(self), self)
            if is_unedited(self, plain, fast.__name__, *others) and (only_if is None or only_if(self)):
                return fast(self, *arguments, **options)
            return getattr(plain, fast.__name__)(*arguments, **options)

        return cast(Method, guarded)

    return decorate


def is_unedited(module: nn.Module, plain: Any, *methods: str) -> bool:
    """Whether these methods of `plain`, which is a class of the module or its `super()`, are the original ones."""
    for name in methods:
        method = getattr(plain, name)
        if change := name if name in vars(module) else edited(name, getattr(method, "__func__", method)):
            say_once(f"`{change}` has been edited, so {_kind(module)} runs as it is written, which is slower.")
            return False
    return True


def can_bypass(*layers: nn.Module) -> bool:
    """Whether nobody would miss a call of these layers."""
    for layer in layers:
        if is_watched(layer):
            say_once(f"A {_kind(layer)} has a hook, so it is called by itself, which is slower.")
            return False
    return True


def is_watched(layer: nn.Module) -> bool:
    own, everywhere = vars(layer), vars(torch_module)
    return "forward" in own or any(own[kind] or everywhere[f"_global{kind}"] for kind in HOOKS)


@cache
def say_once(message: str) -> None:
    log.warning(message)


def _kind(module: nn.Module) -> str:
    return next(kind.__name__ for kind in type(module).__mro__ if not kind.__module__.startswith("fpn_det.fast"))
