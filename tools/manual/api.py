"""docs/api.md, from the signatures and docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import fpn_det
from fpn_det.commands.predict import Outcome
from fpn_det.commands.select import Selection
from fpn_det.commands.train import Run
from fpn_det.data_check.report import Report
from fpn_det.inference.detector import Detector
from fpn_det.inference.instances import Instances

from .markdown import code, page

INTRODUCTION = """\
# Python API

[Training from Python](python.md) and [Predicting](predict.md#from-python) have examples. `overrides` are
[settings](keys.md): a dictionary with dotted or nested keys, or a list of `key=value` strings. `make keys` writes
this page from the docstrings."""
# The classes that the functions return: where each comes from, and its public members.
RETURNED = {
    Detector: ("`load` returns it.", "__call__ stream"),
    Instances: (
        "A detector returns one for each image.",
        "boxes scores labels size source frame seconds image names masks patches draw to_dict to_supervision",
    ),
    Run: ("`train` returns it.", "output best last metrics last_metrics"),
    Report: ("`check` returns it.", "problems trainable as_json"),
    Outcome: ("`predict` returns it.", "output images detections skipped"),
    Selection: ("`select` returns it.", "output images labelled chosen skipped"),
}


def render() -> str:
    paragraphs = [INTRODUCTION]
    for name in sorted(fpn_det.__all__, key=lambda name: (name[0].isupper(), name)):
        public = getattr(fpn_det, name)
        is_exception = inspect.isclass(public) and issubclass(public, Exception)
        signature = "" if is_exception else _signature(f"fpn_det.{name}", public)
        paragraphs += [f"## {name}", signature, _docstring(public)]
    for owner, (origin, members) in RETURNED.items():
        paragraphs += [f"## {owner.__name__}", origin, _docstring(owner), *_members(owner, members.split())]
    return page(paragraphs)


def _members(owner: type, names: list[str]) -> Iterator[str]:
    """First the fields, and then the properties and methods."""
    fields = [name for name in names if name in inspect.get_annotations(owner)]
    if fields:
        yield code("python", (_field(owner, name) for name in fields))
    for name in names:
        if name not in fields:
            member = getattr(owner, name)
            yield f"### `{owner.__name__}.{name}`"
            if inspect.isfunction(member):
                yield _signature(name, member)
            yield _docstring(member)


def _field(owner: type, name: str) -> str:
    """Its line of source, with its type and its comment, and without its default."""
    [line] = re.findall(rf"^    ({name}: .*)", inspect.getsource(owner), re.MULTILINE)
    return re.sub(r" = .*?(?=  #|$)", "", line, count=1)


def _signature(name: str, function: Any) -> str:
    """Without the annotations, which are mostly internal aliases."""
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return code("python", [f"{name}{inspect.Signature(plain)}"])


def _docstring(owner: Any) -> str:
    """Google's sections as Markdown. A dataclass's automatic docstring only repeats its fields."""
    text = inspect.cleandoc(owner.__doc__ or "")
    if inspect.isclass(owner) and text.startswith(f"{owner.__name__}("):
        return ""
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^Args:$", "**Arguments**\n", text, flags=re.MULTILINE)
    return re.sub(r"^(\w+):\n {4}", r"**\1:** ", text, flags=re.MULTILINE)
