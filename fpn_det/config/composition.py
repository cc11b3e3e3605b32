"""Use Hydra to compose a config file with the files in its `defaults` list."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from fpn_det.config.library import DEFAULT_PRESET, GROUPS, find, presets
from fpn_det.config.reading import Assignment, Tree, assign, read_file
from fpn_det.errors import UserError
from fpn_det.schema.data import SPLITS
from fpn_det.schema.input import SIDE_KEYS

MAX_FILES = 100
LENGTHS = [("train", "epochs"), ("train", "max_steps"), ("train", "max_minutes")]
SIDES = [("input", name) for name in SIDE_KEYS]
OWN_DATA = [("data", "root"), *(("data", split, "annotations") for split in SPLITS)]


def displaced(layer: list[Assignment]) -> list[Assignment]:
    """The keys that a file or command line must unset in earlier layers, because they would otherwise override it."""
    given = {path for path, value in layer if value is not None}
    unset = [Assignment(path, None) for path in [*LENGTHS, ("train", "min_steps")] if given.intersection(LENGTHS)]
    if given.intersection(SIDES):
        unset.append(Assignment(("input", "auto_scale"), None))
    if given.intersection(OWN_DATA):
        unset.append(Assignment(("data", "generated"), False))
    return unset


def compose_files(file: Path | None, choices: dict[str, Path]) -> Tree:
    """Merge a file with its `defaults`, and then with the groups' options that the command line chose."""
    if not file and not choices:  # as in `eval` and `predict`, which need not wait for Hydra to start
        return {}
    store = _Store()
    defaults: list[Any] = [{f"/{store.ROOT}/{group}": None} for group in GROUPS]
    if file:
        name = store.add(file)
        # A file that chooses every group, as a copy of a preset does, stands alone.
        on_preset = any(preset.resolve() in store.files for preset in presets().values())
        if not on_preset and store.groups != set(GROUPS):
            defaults.append(store.add(find(DEFAULT_PRESET)))
        defaults.append(name)
    # A chosen option drops the file's choice, and comes last so that the file's own keys do not undo it.
    defaults += [store.add(option) for option in choices.values()]
    defaults += [{f"override /{store.ROOT}/{group}": None} for group in choices]
    ConfigStore.instance().store(store.ROOT + "_root", {"defaults": [*defaults, "_self_"]})
    with _own_hydra():
        return cast(Tree, OmegaConf.to_container(hydra.compose(store.ROOT + "_root")))


class _Store:
    """Files that we read ourselves and put in Hydra's store under numbers, so that equal names cannot clash."""

    ROOT = "fpn_det"

    def __init__(self) -> None:
        self.files: list[Path] = []
        self.groups: set[str] = set()

    def add(self, file: Path, group: str = "", trail: tuple[Path, ...] = ()) -> str:
        """Store a file and those that it lists. Returns its name for a `defaults` list."""
        if file.resolve() in trail:
            raise UserError(f"{file} includes itself through `defaults` in {trail[-1]}. Remove one of the two entries")
        self.files.append(file.resolve())
        if len(self.files) > MAX_FILES:
            raise UserError(f"{trail[0]} includes more than {MAX_FILES} files. List each of them once")
        name = f"file{len(self.files)}"
        trail = (*trail, file.resolve())

        listed, given = read_file(file)
        bases, chosen = _split_defaults(listed, file)
        self.groups.update(chosen)
        defaults: list[Any] = [self.add(base, trail=trail) if base else "_self_" for base in bases]
        for key, option in chosen.items():
            defaults.append({f"override /{self.ROOT}/{key}": option and self.add(option, key, trail=trail)})

        layer: Tree = {}
        for path, value in [*displaced(given), *given]:
            assign(layer, path, value)
        folder = f"{self.ROOT}/{group}".rstrip("/")
        ConfigStore.instance().store(name, {"defaults": defaults, **layer}, group=folder, package="_global_")
        return name if group else f"/{folder}/{name}"


def _split_defaults(listed: Any, file: Path) -> tuple[list[Path | None], dict[str, Path | None]]:
    """The files to merge in order, with None for this one, and the option for each group."""
    if not isinstance(listed or [], list):
        raise UserError(f"{file}: `defaults` must be a list, such as [laptop]")
    bases: list[Path | None] = []
    chosen: dict[str, Path | None] = {}
    for entry in listed or []:
        if isinstance(entry, str):
            bases.append(None if entry == "_self_" else find(entry, named_in=file))
            continue
        for key, option in entry.items() if isinstance(entry, dict) else [(str(entry), None)]:
            group = key.removeprefix("override ").strip().lstrip("/")
            if group not in GROUPS or not isinstance(option, str | None):
                raise UserError(f"{file}: `{key}` in `defaults` must be a preset or one of {', '.join(GROUPS)}: NAME")
            chosen[group] = find(option, group, named_in=file) if option else None
    return list(dict.fromkeys([*bases, None])), chosen


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Use a separate Hydra instance, because the calling program may be using the global one."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        hydra.initialize(config_path=None, job_name="fpn_det", version_base="1.3")
        yield
    finally:
        GlobalHydra.instance().hydra = callers
