"""The keys of the schema, and what type of value each takes."""

import difflib
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from fpn_det.errors import UserError
from fpn_det.schema import Settings

Hint = Any  # a type annotation


def alternatives(hint: Hint) -> list[Hint]:
    """The members of a union, without their constraints."""
    if get_origin(hint) is Annotated:
        return alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [plain for member in get_args(hint) for plain in alternatives(member)]
    return [hint]


@cache
def fields_of(hint: Hint) -> dict[str, Hint]:
    """The names and types in a section. Any other type has none."""
    sections = [member for member in alternatives(hint) if is_dataclass(member)]
    return {name: kind for s in sections for name, kind in get_type_hints(s).items() if not name.startswith("_")}


def item_type(hint: Hint, *containers: type) -> Hint | None:
    """The type of the items, when `hint` admits one of these containers."""
    for member in alternatives(hint):
        if member is Any:
            return Any
        if get_origin(member) in containers:
            return get_args(member)[-1 if get_origin(member) is dict else 0]
    return None


@cache
def all_keys(section: Hint = Settings, prefix: str = "") -> list[str]:
    fields = fields_of(section).items()
    return [key for name, hint in fields for key in (prefix + name, *all_keys(hint, f"{prefix}{name}."))]


def follow(key: str, hint: Hint = Settings, parents: tuple[str, ...] = ()) -> tuple[tuple[str, ...], Hint]:
    """Split a dotted key that starts at `parents` into its whole path, and find the type at its end."""
    name, _, rest = key.partition(".")
    if name in fields_of(hint):
        hint = fields_of(hint)[name]
    elif name.isdecimal() and (item := item_type(hint, list, tuple)):
        hint = item
    elif item := item_type(hint, dict):
        hint = item
        if str in alternatives(item) or item_type(item, list) is str:
            name, rest = key, ""  # a class name may hold dots
    else:
        typed = ".".join((*parents, key))
        raise UserError(f"there is no setting `{typed}`. Did you mean `{nearest_key(typed)}`?")
    return follow(rest, hint, (*parents, name)) if rest else ((*parents, name), hint)


def nearest_key(typed: str) -> str:
    """The valid key most like a mistyped one. The last part counts most, since keys are often in the wrong section."""

    def likeness(key: str) -> float:
        whole = difflib.SequenceMatcher(None, typed[:200].lower(), key).ratio()
        last = difflib.SequenceMatcher(None, typed[:200].lower().rpartition(".")[2], key.rpartition(".")[2]).ratio()
        return whole + last**2

    return max(all_keys(), key=likeness)
