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
# The classes that the functions return: what to say where one has no docstring, and its public members.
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
        paragraphs += [f"## {owner.__name__}", _docstring(owner) or origin, *_members(owner, members.split())]
    return page(paragraphs)


def _members(owner: type, names: list[str]) -> Iterator[str]:
    """Those that the class's docstring does not describe: first the fields, and then the properties and methods."""
    names = [name for name in names if f"- `{name}`: " not in _docstring(owner)]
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
    return re.sub(r"^(\w+):\n((?: {4}.*\n?)+)", _section, text, flags=re.MULTILINE).strip()


def _section(found: re.Match[str]) -> str:
    title, body = found.groups()
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n"
    entries = re.sub(r"\n {5,}", " ", body)
    items = re.sub(r"^ {4}([^:\n]+): ", r"- `\1`: ", entries, flags=re.MULTILINE)
    return f"**{'Arguments' if title == 'Args' else title}**\n\n{items}"
