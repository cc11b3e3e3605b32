"""The files under a folder, by kind, and the split that each path lies in."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from fpn_det.data.images import HEIC_SUFFIXES, IMAGE_SUFFIXES
from fpn_det.data.read.split_names import SPLIT_WORDS, canonical, named_split, only_mention_splits, place, plain_split
from fpn_det.errors import UserError

MAX_ENTRIES = 10_000_000
MAX_DEPTH = 32


def by_folder(files: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for file in files:
        groups[file.rpartition(os.sep)[0]].append(file)
    return groups


def common_folder(files: Iterable[str]) -> str:
    return os.path.commonpath([folder or os.sep for folder in by_folder(files)])


def _holds_outputs(folder: str, names: set[str]) -> bool:
    """Whether this is a run's folder, ours or Ultralytics', whose outputs could be mistaken for labels and images."""
    return names >= {"last.pt", "metrics.jsonl"} or (Path(folder).name == "runs" and "detect" in names)


def _is_alias(entry: os.DirEntry[str]) -> bool:
    """Whether this is a link to an equivalent sibling folder: `valid` to `val`, or `images` to `JPEGImages`."""
    if not entry.is_symlink():
        return False
    link = Path(entry.path)
    target = link.resolve()
    return target.parent == link.parent.resolve() and place(canonical(link.name)) == place(canonical(target.name))


class Tree:
    """One listing of a folder. Paths are absolute strings, which cost a tenth of what `Path` does."""

    def __init__(self, top: Path) -> None:
        self.top = str(top)
        self._files: dict[str, list[str]] = defaultdict(list)
        self.folders: list[str] = []
        self._split_folders: dict[Path, set[str]] = defaultdict(set)  # the splits that have a folder in each folder
        self._no_splits: set[Path] = set()
        self._seen = 0
        self._walk(self.top, (top.resolve(), *top.resolve().parents), 0)
        self._add_heic()
        # A name like `test_export` on the folder around everything does not make it all a test split.
        files = self.files("image", ".json", ".xml", ".txt", ".yaml", ".yml")
        self._wrapper = Path(common_folder(files)) if files else top
        while self._wrapper != top and any(map(plain_split, self._wrapper.relative_to(top).parts)):
            self._wrapper = self._wrapper.parent

    def _walk(self, folder: str, above: tuple[Path, ...], depth: int) -> None:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"{folder}: {error.strerror}. Make it readable, or move it out of the data set.") from None
        self._seen += len(entries)
        if self._seen > MAX_ENTRIES or depth > MAX_DEPTH:
            raise UserError(
                f"{self.top} exceeds the limit of {MAX_ENTRIES:,} files or {MAX_DEPTH} levels of folders. "
                "Give the folder of the data set itself."
            )
        if depth and _holds_outputs(folder, {entry.name for entry in entries}):
            return
        self.folders.append(folder)
        inner = []
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "lost+found", "@eaDir"):
                continue
            if entry.is_symlink() and not os.path.exists(entry.path):  # noqa: PTH110
                self._add(entry)  # so that reading it names the broken link
            elif entry.is_file():
                self._add(entry)
            elif entry.is_dir() and (real := Path(entry.path).resolve()) not in above and not _is_alias(entry):
                if split := plain_split(entry.name):
                    self._split_folders[Path(folder)].add(split)
                inner.append(entry.name)
                self._walk(entry.path, (*above, real), depth + 1)
        self._no_splits.update(Path(folder, name) for name in only_mention_splits(inner))

    def _add(self, entry: os.DirEntry[str]) -> None:
        suffix = "." + entry.name.rpartition(".")[2].lower()
        kind = "heic" if suffix in HEIC_SUFFIXES else "image" if suffix in IMAGE_SUFFIXES else suffix
        self._files[kind].append(entry.path)

    def _add_heic(self) -> None:
        """Add HEIC files, except those that were converted for labelling, so that no image counts twice."""
        if originals := self._files.pop("heic", None):
            beside = {file.rpartition(".")[0] for file in self._files["image"]}
            self._files["image"] += [file for file in originals if file.rpartition(".")[0] not in beside]

    def files(self, *kinds: str) -> list[str]:
        """Files with these suffixes, or of the kind "image"."""
        return [file for kind in kinds for file in self._files.get(kind, [])]

    def split_of(self, path: str) -> str | None:
        """The split named by the deepest part of a path that names one. But `val/train_station` stays in val."""
        folder = self._wrapper
        # Tables do not count in finding the wrapper folder, so that a stray one changes nothing.
        if path.lower().endswith((".csv", ".tsv")):
            folder = Path(os.path.commonpath([folder, Path(path).parent]))
        if not Path(path).is_relative_to(folder):
            return None
        split = None
        elsewhere: set[str] = set()  # the splits that have a folder of their own further up
        for part in Path(path).relative_to(folder).parts:
            named = None if folder / part in self._no_splits else named_split(part)
            if named and (named not in elsewhere or part.lower().endswith((".json", ".csv", ".tsv"))):
                split = named
            if plain_split(part):
                beside = self._split_folders.get(folder, set())
                elsewhere |= set(SPLIT_WORDS.values()) if beside >= {"train", "val"} else beside
            folder /= part
        return split
