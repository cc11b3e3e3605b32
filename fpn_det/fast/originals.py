"""Whether the plain model's code is still that which the fast path was written for.

originals.txt has each function's digest. After changing one, bring its fast form into line and run `make originals`.
"""

import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

BACKBONES = "backbone convnext drop_path resnet"
HEADS = "box_head cascade dense detector faster_rcnn fpn layers losses mask_head mask_rcnn retinanet roi_head rpn"
MODELS = f"{BACKBONES} {HEADS}"
OPS = "anchors boxes coder masks matching nearest nms resize roi_align sampling"
MODULES = [f"fpn_det.{folder}.{name}" for folder, names in (("models", MODELS), ("ops", OPS)) for name in names.split()]
FILE = Path(__file__).with_suffix(".txt")


def edited(name: str, function: Any) -> str | None:
    """The name of what has been edited or replaced: the function that goes by `name`, or any that it calls by name."""
    code = _code_of(function)
    if code is None or code.co_name != name.rpartition(".")[2] or not _is_original(code):
        return name
    scope = inspect.unwrap(function).__globals__
    for called in _names_in(code):
        if _is_ours(scope.get(called)) and (found := edited(called, scope[called])):
            return found
    return None


def any_edited() -> str | None:
    """The same for the whole of the plain model."""
    return next(filter(None, (edited(name, function) for name, function in _functions())), None)


def listing() -> str:
    return "".join(f"{_digest(code)} {name}\n" for name, function in _functions() if (code := _code_of(function)))


def _functions() -> Iterator[tuple[str, Any]]:
    """Constructors aside: what they build is looked at directly."""
    for module in map(import_module, MODULES):
        for name, value in vars(module).items():
            if getattr(value, "__module__", None) != module.__name__:
                continue
            if isinstance(value, FunctionType):
                yield name, value
            elif isinstance(value, type) and not issubclass(value, tuple):
                for member, method in vars(value).items():
                    if isinstance(method, FunctionType) and (member == "__call__" or not member.startswith("__")):
                        yield f"{name}.{member}", method


def _is_ours(value: Any) -> bool:
    """A function of the model's, or one that stands in its place."""
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    return isinstance(value, FunctionType) and package != "torch" and package not in sys.stdlib_module_names


def _code_of(function: Any) -> CodeType | None:
    """Only torch's own decorators, such as no_grad, are looked through."""
    while hasattr(function, "__wrapped__") and function.__globals__.get("__name__", "").startswith("torch."):
        function = function.__wrapped__
    return function.__code__ if isinstance(function, FunctionType) else None


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*map(_names_in, inner))


@cache
def _is_original(code: CodeType) -> bool:
    return _digest(code) in _digests()


@cache
def _digests() -> set[str]:
    return set(FILE.read_text().split())


def _digest(code: CodeType) -> str:
    """`inspect.getsource` would first search all loaded modules. Code that was typed at a prompt has no lines."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    return hashlib.sha256("".join(inspect.getblock(lines)).encode()).hexdigest()[:16]


if __name__ == "__main__":
    FILE.write_text(listing())
