"""The layers of a command's settings: the schema's defaults or a checkpoint's, files, and then overrides."""

# ruff: noqa: PTH110, PTH111, PTH113
# os.path never raises, whatever is typed; pathlib does for ~data or a very long name.

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from fpn_det.config.composition import compose_files, displaced
from fpn_det.config.keys import fields_of, follow
from fpn_det.config.library import GROUPS, find
from fpn_det.config.reading import Assignment, assign, flatten, read_override, shield, unshield
from fpn_det.errors import UserError
from fpn_det.files import user_path
from fpn_det.schema import Settings
from fpn_det.schema.data import SPLITS, DataSettings, joined_name

SCHEMA = TypeAdapter(Settings)
DATA_KEYS = ["data.root", *(f"data.{split}.{name}" for split in SPLITS for name in ("annotations", "images"))]
PATH_KEYS = ["output", "init", "resume", "model.backbone.weights", "eval.compare", "eval.store_as", *DATA_KEYS]

log = logging.getLogger(__name__)


def key_of(override: str) -> str:
    """The key of an override, without Hydra's `+` for a new key, which is never needed here."""
    return override.partition("=")[0].strip().lstrip("+")


def refuse_repeated_data(overrides: Sequence[str]) -> None:
    """Refuse a data key that is given twice. For other keys the last value wins, but here the user means both."""
    for key in DATA_KEYS:
        values = list(dict.fromkeys(text.partition("=")[2] for text in overrides if key_of(text) == key))
        if len(values) > 1 and values[-1] != "null":
            raise UserError(
                f"{key} is given {len(values)} times, and only the last would be used. "
                f"Give it once, or join data sets with data.root=[{','.join(values)}]"
            )


@dataclass
class Overrides:
    choices: dict[str, Path] = field(default_factory=dict)
    assignments: list[Assignment] = field(default_factory=list)

    @classmethod
    def read(cls, texts: Sequence[str]) -> "Overrides":
        refuse_repeated_data(texts)
        overrides = cls()
        for text in texts:
            key = key_of(text)
            _, equals, value = text.partition("=")
            if not (key and equals):
                raise UserError(
                    f"`{text}` is not key=value. Put no spaces around `=`, and put quotes around values that contain "
                    "spaces"
                )
            if key in GROUPS and not value.startswith(("{", "[")):
                overrides.choices[key] = find(value, key)
            else:
                overrides.assignments += read_override(key, value)
        return overrides

    def value(self, key: str) -> Any:
        """The value last given for this key, if any."""
        return unshield({".".join(path): value for path, value in self.assignments}.get(key))


def compose(config: str | Path | None, overrides: Overrides, base: Settings | None = None) -> Settings:
    """Apply a preset or YAML file, and then the overrides, to `base` or to the schema's defaults."""
    tree = shield(asdict(base or Settings()))
    try:
        files = compose_files(find(str(config)) if config else None, overrides.choices)
        for path, value in flatten(files):
            assign(tree, path, value)
        stale = _stale_paths(dict(flatten(unshield(tree))), overrides)
        for path, value in [*stale, *displaced(overrides.assignments), *overrides.assignments]:
            assign(tree, path, value)
        resolved = OmegaConf.to_container(OmegaConf.create(tree), resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, HydraException) as error:
        where = getattr(error, "full_key", None) or config or "overrides"
        raise UserError(f"{where}: {str(error).splitlines()[0]}") from None
    settings = _validate(unshield(resolved))
    for (section, *rest), _ in overrides.assignments:
        if section == "model" and (choice := settings.model.why_unused(key := ".".join(rest))):
            log.warning(f"model.{key} has no effect with {choice}.")
    _settle_paths(settings)
    return settings


def data_name(data: DataSettings) -> str:
    """A short name for the data, to go in a folder's name."""
    if data.generated:
        return "generated"
    if data.root:
        return joined_name([root.stem if os.path.isfile(root) else root.name for root in map(Path, data.roots)])
    for annotations in filter(None, (getattr(data, split).annotations for split in SPLITS)):
        return Path(annotations).parent.name or "data"
    raise UserError("no data was given. Add data.root=FOLDER, or try the preset `demo`, which needs none")


def real_paths(typed: Any) -> list[str]:
    """The resolved form of a path, or of each path in a list."""
    paths = typed if isinstance(typed, list) else [typed]
    return [os.path.realpath(user_path(str(path))) for path in paths if path]


def _stale_paths(before: dict[tuple[str, ...], Any], overrides: Overrides) -> Iterator[Assignment]:
    """Unset the explicit paths of the old data if the overrides name other data, since they would override the root."""

    def locate(*parts: str) -> str:
        return os.path.realpath(Path(*(user_path(str(part)) for part in parts)))

    def changed(*path: str) -> bool:
        old = before.get(path)
        new = overrides.value(".".join(path))
        return bool(new) and real_paths(old) != real_paths(new)

    roots = real_paths(overrides.value("data.root"))
    for split, name in product(SPLITS, ("annotations", "images")):
        key = f"data.{split}.{name}"
        annotations = ("data", split, "annotations")
        if (old := before.get(("data", split, name))) and not overrides.value(key):
            stale = name == "images" and before.get(annotations) and changed(*annotations)
            if changed("data", "root"):
                within = locate(old) if os.path.exists(old) else locate(roots[0], old)
                is_inside = len(roots) == 1 and os.path.exists(within) and Path(within).is_relative_to(roots[0])
                stale = stale or not is_inside
            if stale:
                log.info("The command names other data, so %s=%s is not used.", key, old)
                yield Assignment(("data", split, name), None)


def _validate(tree: Any) -> Settings:
    try:
        return SCHEMA.validate_python(tree)
    except ValidationError as error:
        raise UserError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None


def _explain(error: Mapping[str, Any]) -> str:
    # Pydantic also puts the names of a union's members in the location.
    key = ".".join(str(part) for part in error["loc"] if "[" not in str(part) and part not in ("int", "float", "str"))
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    if error["type"] == "dataclass_type":
        names = ", ".join(fields_of(follow(key)[1]))
        return f"{key} is a section, not a value. Set one of its keys: {names}"
    given = error["input"]
    wanted = error["msg"].removeprefix("Input ").split(", unable")[0]
    cure = ""
    if error["type"] == "list_type":
        cure = f". Write it in brackets: [{given}]"
    elif isinstance(given, str) and "," in given:
        cure = ". Write decimals with a point. To try several values, add --multirun"
    return f"{key} is {given!r}: {wanted[0].lower()}{wanted[1:]}{cure}"


def _settle_paths(settings: Settings) -> None:
    """Expand `~`. Make the paths of inputs absolute, so that a checkpoint finds its data from any folder."""
    for key in PATH_KEYS:
        *parents, name = key.split(".")
        section = reduce(getattr, parents, settings)
        if typed := getattr(section, name):
            paths = [_settle_path(key, path) for path in (typed if isinstance(typed, list) else [typed])]
            setattr(section, name, paths if len(paths) > 1 else paths[0])


def _settle_path(key: str, typed: str) -> str:
    if min(typed) < " ":
        cure = "In YAML, put a path with backslashes in single quotes"
        raise UserError(f"{key} is {typed!r}, which contains a control character. {cure}")
    path = os.path.expanduser(typed)
    return _absolute(path) if key != "output" and os.path.exists(path) else path


def _absolute(path: str) -> str:
    """Make a path absolute. Symbolic links are not resolved, except where `..` has to step out of one."""
    return str(Path(path).resolve() if ".." in Path(path).parts else Path(path).absolute())
