"""YAML and `key=value` text become values, guided by the schema.

YAML alone guesses types from spelling: it makes `no` false, `010` eight and `1e-3` a string. Here the key decides,
so a path or a class name stays as typed. Text that OmegaConf would expand travels through it as bytes.
"""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode
from yaml.reader import Reader

from fpn_det.config.keys import Hint, all_keys, alternatives, fields_of, follow, item_type
from fpn_det.errors import UserError
from fpn_det.schema import Settings

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 100_000  # with aliases expanded
NULLS = ("", "~", "null", "Null", "NULL")
DEFAULTS_LIST = list[str | dict[str, str | None]]
ROOT = ("data", "root")

Tree = dict[str, Any]


class Assignment(NamedTuple):
    path: tuple[str, ...]
    value: Any


def read_file(path: Path) -> tuple[Any, list[Assignment]]:
    """A file's `defaults` list, if it has one, and its settings. Keys start at the root, or at its `@package`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UserError(f"a config file may hold {MAX_FILE_BYTES >> 20} MB at most. Is this the right file?")
        root = _parse(content)
        if root is None:
            return None, []
        if not isinstance(root, MappingNode):
            raise UserError("expected lines like `seed: 1`, with a space after the colon")
        if any(key == "names" for key, _ in _entries(root)):
            raise UserError(f"this file describes a YOLO data set, not settings. Write data.root={path}")
        listed = [node for key, node in _entries(root) if key == "defaults"]
        root.value = [(key, node) for key, node in root.value if key.value != "defaults"]
        defaults = _value(listed[0], DEFAULTS_LIST, ("defaults",)) if listed else None
        header = re.search(r"^\ufeff?# *@package +(?:_global_\.?)?(\S*)", Reader(content).prefix(1000), re.MULTILINE)
        package, hint = follow(header[1]) if header and header[1] else ((), Settings)
        return defaults, flatten(_value(root, hint, package), package)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_override(key: str, text: str) -> list[Assignment]:
    path, hint = follow(key)
    node: Node
    is_collection = text.lstrip().startswith(("[", "{")) and (item_type(hint, list, tuple, dict) or fields_of(hint))
    if is_collection and (path != ROOT or _lists_roots(text)):
        try:
            node = _parse(text) or ScalarNode("", "")
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
    elif len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # as Hydra's users quote paths
        node = ScalarNode("", text[1:-1], style="'")
    else:
        node = ScalarNode("", text, style="'" if text == "~" else None)  # the home folder, not YAML's null
    return flatten(_value(node, hint, path), path)


def _lists_roots(text: str) -> bool:
    """Whether the text is a list of roots, and not a folder whose name starts with a bracket."""
    if text.lstrip().startswith("{") or os.path.exists(text):  # noqa: PTH110
        return False
    if "]" not in text:
        raise UserError(
            f"data.root={text} has no closing bracket. Write the list without spaces, or put all of it in quotes"
        )
    return text.rstrip().endswith("]")


def flatten(value: Any, path: tuple[str, ...] = ()) -> list[Assignment]:
    """One assignment for each leaf, so that maps merge as in Hydra. An empty map empties its setting."""
    if isinstance(value, dict) and (value or not path or fields_of(follow(".".join(path))[1])):
        return [leaf for key, item in value.items() for leaf in flatten(item, (*path, key))]
    return [Assignment(path, value)]


def shield(value: Any) -> Any:
    """Hide from OmegaConf all text that it would take for an interpolation or a missing value."""
    if isinstance(value, dict):
        return {key: shield(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shield(item) for item in value]
    if isinstance(value, str) and ("${" in value or value.endswith("???")):
        return value.encode(errors="surrogatepass")
    return value


def unshield(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: unshield(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unshield(item) for item in value]
    return value.decode(errors="surrogatepass") if isinstance(value, bytes) else value


def assign(tree: Any, path: tuple[str, ...], value: Any) -> None:
    *parents, name = path
    try:
        for parent in parents:
            if isinstance(tree, dict) and tree.get(parent) is None:
                tree[parent] = {}
            tree = tree[int(parent) if isinstance(tree, list) else parent]
        tree[int(name) if isinstance(tree, list) else name] = value
    except (IndexError, TypeError, ValueError):
        raise UserError(f"there is no item `{'.'.join(path)}`. Give the whole list; its items count from 0") from None


def _parse(source: bytes | str) -> Node | None:
    @cache
    def size(node: Node) -> int:
        children = [] if isinstance(node, ScalarNode) else node.value
        return 1 + sum(sum(map(size, child)) if isinstance(child, tuple) else size(child) for child in children)

    try:
        root = yaml.compose(source, yaml.SafeLoader)
        if root is not None and size(root) > MAX_VALUES:
            raise UserError(f"more than {MAX_VALUES:,} values, counting each use of an alias")
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(source, bytes) else ""
        cure = "Indent with spaces, and put text that holds any of : , { } [ ] \\ in single quotes"
        raise UserError(f"not valid YAML{line}: {error.problem}. {cure}") from None
    except yaml.YAMLError:
        raise UserError("the file is not text in UTF-8 or UTF-16. Save it as UTF-8") from None
    except RecursionError:
        raise UserError("the YAML is nested too deeply, or an alias contains itself") from None
    return root


def _entries(node: MappingNode) -> list[tuple[str, Node]]:
    """A map's keys and values, after those that it takes over with `<<`."""
    own: dict[str, Node] = {}
    inherited: dict[str, Node] = {}
    for key, value in node.value:
        where = f"line {key.start_mark.line + 1}"
        if not isinstance(key, ScalarNode):
            raise UserError(f"{where}: a key must be text. Put it in quotes")
        if key.tag.endswith(":merge"):
            for source in value.value if isinstance(value, SequenceNode) else [value]:
                if not isinstance(source, MappingNode):
                    raise UserError(f"{where}: `<<` must be followed by the alias of a mapping")
                inherited = dict(_entries(source)) | inherited
            continue
        name = key.value
        if node.flow_style and not key.style and not value.value and ":" in name:  # Hydra's {a:1}, without a space
            name, _, text = name.partition(":")
            value = _parse(text) or value
        if name in own:
            raise UserError(f"{where}: `{name}` is given twice. Keep one, or merge them")
        own[name] = value
    return list((inherited | own).items())


def _value(node: Node, hint: Hint, path: tuple[str, ...]) -> Any:
    """Convert a node to the hinted type. A value of the wrong shape is passed on, for validation to report."""
    if isinstance(node, SequenceNode):
        item = item_type(hint, list, tuple) or Any
        return [_value(child, item, (*path, str(index))) for index, child in enumerate(node.value)]
    if not isinstance(node, MappingNode):
        return _scalar(node.value, bool(getattr(node, "style", None)), hint, path)
    if not fields_of(hint):
        item = item_type(hint, dict) or Any
        return {key: _value(child, item, (*path, key)) for key, child in _entries(node)}
    section: Tree = {}
    for key, child in _entries(node):
        inner_path, inner_hint = follow(key, hint, path)
        value = _value(child, inner_hint, inner_path)
        if value is not None or not fields_of(inner_hint):  # a heading with nothing under it changes nothing
            for leaf in flatten(value, inner_path):
                assign(section, leaf.path[len(path) :], leaf.value)
    return section


def _scalar(text: str, quoted: bool, hint: Hint, path: tuple[str, ...]) -> Any:
    members = alternatives(hint)
    if not quoted and text in NULLS and (NoneType in members or str not in members):
        return None
    for choice in (choice for member in members if get_origin(member) is Literal for choice in get_args(member)):
        if text == str(choice):
            return choice
    if str in members:
        return text if _interpolates(text, path) else shield(text)
    if not quoted or Any not in members:
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
        if Any in members and text.lower() in yaml.SafeLoader.bool_values:
            return yaml.SafeLoader.bool_values[text.lower()]
    return text


def _interpolates(text: str, path: tuple[str, ...]) -> bool:
    """Whether text uses `${a.key}` or `${oc.env:NAME}`. Names inside a list or mapping never do, but data roots may."""
    keys = all_keys()
    return (".".join(path) in keys or path[:-1] == ROOT) and all(
        name in keys or name.startswith("oc.") for name in re.findall(r"\$\{([^}]*)", text)
    )
