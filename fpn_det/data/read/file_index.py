"""Find the files that annotations refer to, when their paths are partial, stale or from another computer."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fpn_det.data.images import IMAGE_SUFFIXES
from fpn_det.data.read.split_names import ROLES, place
from fpn_det.data.read.tree import Tree, by_folder
from fpn_det.errors import UserError

KNOWN_SUFFIXES = IMAGE_SUFFIXES | {".xml", ".txt", ".json"}


class Match(NamedTuple):
    files: Sequence[str]  # more than one where `x.jpg` and `x.png` both fit
    tried: Sequence[str]  # the folders looked in


def base_name(path: str) -> str:
    return path.rpartition(os.sep)[2]


def bare_name(name: str) -> str:
    """What `Caf%C3%A9.JPG`, `café.xml` and `café.jpg.txt` have in common."""
    name = unicodedata.normalize("NFC", unquote(name)).casefold()
    stem, *suffixes = name.split(".")
    while suffixes and f".{suffixes[-1]}" in KNOWN_SUFFIXES:
        suffixes.pop()
    return ".".join([stem, *suffixes])


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class FileIndex:
    """Chooses folders for a whole group of names, so that a missing `val/1.jpg` never becomes `train/1.jpg`."""

    def __init__(self, tree: Tree, files: Sequence[str], stands_for: Path | None = None) -> None:
        """`stands_for` is the folder of annotations whose images the user has said are in `tree`."""
        self.tree = tree
        self._stands_for = stands_for
        self.folders = by_folder(files)
        self._splits = {folder: tree.split_of(folder) for folder in self.folders}
        self._named_splits = set(map(tree.split_of, tree.folders))
        self._named: dict[str, dict[str, list[str]]] = defaultdict(dict)  # bare name -> folder -> files
        self._at: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for folder, members in self.folders.items():
            for file in members:
                self._named[bare_name(base_name(file))].setdefault(folder, []).append(file)
            self._at[place(folder)].append(folder)
            inside = place(folder.removeprefix(tree.top))
            for start in range(len(inside)):
                self._ending[inside[start:]].append(folder)

    def has(self, file: str) -> bool:
        return bare_name(base_name(file)) in self._named

    def split_of(self, file: str | None) -> str | None:
        return self._splits.get(file.rpartition(os.sep)[0]) if file else None

    def find(self, names: Sequence[str], origin: str, split: str | None) -> list[Match]:
        """Look up names, with or without folders and suffixes, that were written in the folder `origin`."""
        if self._stands_for:
            origin = os.path.normpath(Path(self.tree.top, os.path.relpath(origin, self._stands_for)))
            split = None
        groups = defaultdict(list)
        for index, name in enumerate(names):
            hint, _, name = name.replace("\\", "/").rpartition("/")
            groups[hint].append((index, name, bare_name(name)))
        matches = [Match((), ())] * len(names)
        for hint, members in groups.items():
            homes, tried = self._choose_folders({key for _, _, key in members}, hint, origin, split)
            for index, name, key in members:
                matches[index] = Match(_best(self._named[key][homes[key]], name) if key in homes else (), tried)
        return matches

    def _choose_folders(
        self, keys: set[str], hint: str, origin: str, split: str | None
    ) -> tuple[dict[str, str], list[str]]:
        """The folder of each name that has one, and the folders that were used or expected."""
        written = os.path.normpath(Path(origin, hint))
        expected, candidates = self._candidates(keys, hint, written, origin, split)

        def rank(folder: str) -> tuple[int, ...]:
            here = place(folder)
            there = place(origin)
            return (
                folder == written,
                self._splits[folder] == split,
                shared_start(here, there) + shared_start(here[::-1], there[::-1]),
                base_name(folder) == hint.rpartition("/")[2],
                bool(ROLES.fullmatch(base_name(folder).casefold())),
            )

        homes: dict[str, str] = {}
        for folder in sorted(candidates, key=rank, reverse=True):
            # A folder that repeats names already found holds other pictures: masks, previews, another split.
            rival = next((key for key in candidates[folder] if key in homes), None)
            if rival is None:
                homes |= dict.fromkeys(candidates[folder], folder)
            elif rank(homes[rival]) == rank(folder):
                raise UserError(
                    f"The annotations in {origin} could refer to {self._named[rival][homes[rival]][0]} or "
                    f"{self._named[rival][folder][0]}. Choose with data.{split or 'train'}.annotations=PATH "
                    f"and data.{split or 'train'}.images=FOLDER."
                )
        return homes, sorted(set(homes.values())) or expected or [written, f"{self.tree.top}{os.sep}**"]

    def _candidates(
        self, keys: set[str], hint: str, written: str, origin: str, split: str | None
    ) -> tuple[list[str], dict[str, list[str]]]:
        """The folders where the names should be, and the names held by each folder that may be used."""
        parts = place(hint)[-32:]
        hinted = next(filter(None, (self._ending.get(parts[start:]) for start in range(len(parts)))), [])
        expected = self._at.get(place(written)) or hinted or self._at.get(place(origin), [])
        held = {folder: [key for key in keys if folder in self._named.get(key, ())] for folder in expected}
        if hinted or any(held.values()):
            return expected, held
        held = defaultdict(list)
        for key in sorted(keys):
            for folder in self._named.get(key, ()):
                held[folder].append(key)
        # Lists often take a validation split from the training folder, but then no folder has that split's name.
        if split and (split in self._named_splits or self.tree.split_of(origin)):
            expected = [folder for folder in self.tree.folders if self.tree.split_of(folder) == split]
            held = {
                folder: found for folder, found in held.items() if self._splits[folder] in (split, "trainval", None)
            }
        return expected, held


def _best(files: list[str], name: str) -> list[str]:
    """Among files of one bare name, those whose spelling is nearest."""
    if len(files) == 1:
        return files
    stem = re.sub(r"\.(xml|txt|json)$", "", name, flags=re.IGNORECASE)
    return (
        [file for file in files if base_name(file) == stem]
        or [file for file in files if base_name(file).casefold() == stem.casefold()]
        or [file for file in files if Path(file).stem in (stem, Path(stem).stem)]
        or files
    )
