"""The files that describe a YOLO data set: its lists of classes, and the paths in its YAML file."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fpn_det.data.read.draft import clean_name
from fpn_det.data.read.file_index import base_name, shared_start
from fpn_det.data.read.parsing import MAX_NAMES_BYTES, Unreadable, peek, read_lines, read_yaml
from fpn_det.data.read.split_names import named_split, plain_split, surroundings
from fpn_det.data.read.tree import Tree
from fpn_det.errors import UserError

NAMES_FILE = re.compile(r"_?(classes|labels|names|class_?names)\.txt|.*\.(names|labels)|.*\.ya?ml", re.IGNORECASE)


class Names(NamedTuple):
    file: str
    by_index: dict[int, str]
    settings: dict[str, Any]  # the rest of a YAML file


def find_names(tree: Tree, chosen: Path | None = None) -> list[Names]:
    """The files that name the classes: in the tree or, where that is one split of a data set, around it."""

    def read_all(files: Sequence[str]) -> list[Names]:
        return [names for file in files if NAMES_FILE.fullmatch(base_name(file)) and (names := _read_names(file))]

    found = read_all([str(chosen)] if chosen else tree.files(".yaml", ".yml", ".txt", ".names", ".labels"))
    folder = Path(tree.top)
    outermost = surroundings(folder)
    while not found and folder != outermost:
        folder = folder.parent
        found = read_all(sorted(str(file) for file in folder.glob("[!.]*") if file.is_file()))
    return found


def described_folder(file: Path) -> Path | None:
    """The data folder of a YAML file. Its `path` is often stale, so it is used only if no split is next to the file."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        return None
    names = _read_names(str(file))
    if names and not any(resolve(written, names, file.parent) for _, written in written_paths(names)):
        return folder if os.path.isdir(folder := as_written("", names)) else file.parent  # noqa: PTH112
    return file.parent


def _read_names(file: str) -> Names | None:
    if Path(file).suffix.lower() not in (".yaml", ".yml"):
        lines = read_lines(file, MAX_NAMES_BYTES)
        return Names(file, dict(enumerate(map(clean_name, filter(None, lines)))), {})
    if not re.search(rb"names[\"']?\s*:", peek(file, MAX_NAMES_BYTES)):
        return None
    settings = read_yaml(file)
    if not isinstance(settings, dict) or "names" not in settings:
        return None
    names = settings["names"]
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(re.fullmatch(r"\d{1,9}", i) and isinstance(names[i], str) for i in names):
        raise Unreadable(file, "`names` must be a list of names, or a map from numbers to names")
    return Names(file, dict(sorted((int(index), clean_name(name)) for index, name in names.items())), settings)


def nearest_names(candidates: Sequence[Names], folder: str) -> Names | None:
    """The list of classes nearest to a folder. labelImg keeps one in each folder of labels, and orders can differ."""

    def closeness(names: Names) -> tuple[int, int]:
        parts = Path(names.file).parent.parts
        return shared_start(parts, Path(folder).parts), -len(parts)

    best = max(candidates, key=closeness, default=None)
    for other in candidates:
        if best and closeness(other) == closeness(best) and other.by_index != best.by_index:
            raise UserError(
                f"{best.file} and {other.file} name the classes differently. Remove one, or choose a YAML file with "
                "data.root=FILE."
            )
    return best


def written_paths(names: Names) -> list[tuple[str, str]]:
    """Each path that a YAML file gives for a split, after its key."""
    return [
        (key, written)
        for key, value in names.settings.items()
        for written in (value if isinstance(value, list) else [value])
        if plain_split(key) and isinstance(written, str) and written not in ("", "null", "~")
    ]


def as_written(written: str, names: Names) -> Path:
    base = names.settings.get("path")
    parts = (part.replace("\\", "/") for part in (base if isinstance(base, str) else "", written))
    return Path(os.path.normpath(Path(names.file).parent.joinpath(*parts)))


def lies_outside(path: Path, top: Path) -> bool:
    return os.path.exists(path) and not path.is_relative_to(top)  # noqa: PTH110


def resolve(written: str, names: Names, top: Path) -> Path | None:
    """Within `top`: the path as written, or its longest end that is beside the YAML file and names the same split."""
    base = names.settings.get("path")
    text = f"{base if isinstance(base, str) else ''}/{written}"
    parts = [part for part in re.split(r"[/\\]", text) if part not in ("", ".", "..")][-32:]
    ends = ("/".join(parts[start:]) for start in range(len(parts)))
    paths = [Path(names.file).parent / end for end in ends if named_split(end) == named_split(written)]
    paths.insert(0, as_written(written, names))
    return next((path for path in paths if path.is_relative_to(top) and os.path.exists(path)), None)  # noqa: PTH110
