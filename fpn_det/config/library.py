"""Find the files of presets and of config groups."""

# ruff: noqa: PTH112, PTH113
# os.path never raises, whatever is typed; pathlib does for a very long name.

import difflib
import os
import re
from pathlib import Path

from fpn_det.errors import UserError
from fpn_det.files import user_path

_PACKAGE = Path(__file__).parents[1]
# Inside the package once installed, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
GROUPS = ("model", "augment", "optim")
DEFAULT_PRESET = "default"


def presets() -> dict[str, Path]:
    return {name: file for name, file in _packaged_files().items() if name.partition("/")[0] not in GROUPS}


def options(group: str) -> dict[str, Path]:
    return {file.stem: file for file in sorted((CONFIGS / group).glob("*.yaml"))}


def describe(file: Path) -> str:
    """The description of a packaged file, which is its first comment."""
    comment = re.search(r"^# ([^@].*)", file.read_text(encoding="utf-8"), re.MULTILINE)
    return comment[1] if comment else ""


def find(name: str, group: str | None = None, *, named_in: Path | None = None) -> Path:
    """The file of a preset, or of a group's option.

    On the command line a bare name means the packaged file, and a path means that file. In a `defaults` list the
    file's neighbours come first, but never the file itself: your `laptop.yaml` can build on the preset `laptop`.
    """
    packaged = options(group) if group else presets()
    path = user_path(name)
    if named_in is None:
        candidates = [packaged.get(name), path, *_with_suffixes(path), packaged.get(name.removesuffix(".yaml"))]
    else:
        beside = named_in.parent / (group or "") / path
        known = packaged if group else _packaged_files()  # a preset may list an option as a file: model/retinanet
        candidates = [beside, *_with_suffixes(beside), known.get(name.lstrip("/").removesuffix(".yaml"))]
    for file in candidates:
        if file and os.path.isfile(file) and not (named_in and file.samefile(named_in)):
            return file
    kind = f"option of `{group}`" if group else "preset"
    guess = "".join(f" Did you mean `{near}`?" for near in difflib.get_close_matches(name, packaged, 1))
    if not group and os.path.isdir(path):
        guess = f" For a data set, write data.root={name}."
    where = f"{named_in}: " if named_in else ""
    raise UserError(f"{where}there is no {kind} or YAML file `{name}`.{guess} Choose from: {', '.join(packaged)}")


def _packaged_files() -> dict[str, Path]:
    return {file.relative_to(CONFIGS).with_suffix("").as_posix(): file for file in sorted(CONFIGS.rglob("*.yaml"))}


def _with_suffixes(path: Path) -> list[Path]:
    return [Path(f"{path}.yaml"), Path(f"{path}.yml")]
