"""From the user's paths to a format and a reader for each split."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from fpn_det.data.draft import Reader
from fpn_det.data.finder import Finder
from fpn_det.data.folders import Tree, named_split, surroundings
from fpn_det.data.formats import coco, voc, yolo
from fpn_det.data.formats.pairing import Pairs
from fpn_det.data.parsing import peek
from fpn_det.data.problems import Findings
from fpn_det.errors import UserError
from fpn_det.schema.data import DataSettings, SplitSettings

STANDARD_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Layout:
    format: str
    name: str
    readers: dict[str, Reader]


class _Search:
    """The listings made while one data set is opened, so that no folder is walked twice."""

    def __init__(self, settings: DataSettings, need_images: bool, findings: Findings) -> None:
        self.settings, self.need_images, self.findings = settings, need_images, findings
        self.tree = cache(Tree)
        self.images = cache(self._images)

    def _images(self, folder: Path, stands_for: Path | None = None) -> Finder:
        return Finder(self.tree(folder), self.tree(folder).files("image"), stands_for)

    def label_files(self, tree: Tree, images: Callable[[], Finder], skip: set[str]) -> tuple[str, list[str]] | None:
        """The one format of the annotations in a tree, and its files."""
        finders = {
            "coco": lambda: [file for file in coco.find_files(tree) if file not in skip],
            "voc": lambda: voc.find_files(tree),
            "yolo": lambda: yolo.find_files(tree, images()) if tree.files(".txt") else [],
        }
        found = {
            name: files for name, find in finders.items() if self.settings.format in (name, None) and (files := find())
        }
        if len(found) > 1:
            readings = " and ".join(f"{name.upper()} ({files[0]})" for name, files in found.items())
            cures = " or ".join(f"data.format={name}" for name in found)
            raise UserError(f"{tree.top} holds annotations in more than one format: {readings}. Choose with {cures}.")
        return next(iter(found.items()), None)

    def discover(
        self, root: Path, images: Callable[[], Finder], skip: set[str]
    ) -> tuple[str, dict[str, Reader]] | None:
        """Find everything from a folder, or from a YOLO YAML file in it."""
        tree = self.tree(root if root.is_dir() else root.parent)
        if not (found := self.label_files(tree, images, skip)):
            return None
        format, files = found
        if format == "coco":
            return format, coco.discover(tree, files, images if self.need_images else None)
        if format == "voc":
            return format, voc.discover(voc.pair_up(tree, files, images()), self.findings)
        names = yolo.find_names(tree, None if root.is_dir() else root)
        return format, yolo.discover(Pairs(tree, files, images()), names, self.findings)

    def explicit(self, split: str, path: Path, folder: Path | None, root: Path | None) -> tuple[str, Reader]:
        """Read all of a COCO file or a folder of label files, or what a list names, as one split."""
        around = root if root and root.is_dir() else surroundings(path)
        if folder:
            images = partial(self.images, folder, path if path.is_dir() else path.parent)
        else:
            images = partial(self.images, around)
        if path.is_file() and (path.suffix.lower() == ".json" or peek(str(path), 64).startswith(b"{")):
            own_split = named_split(path.stem) or named_split(path.parent.name)
            return "coco", partial(coco.read, str(path), images if self.need_images else None, own_split)
        tree = self.tree(path if path.is_dir() else around)
        if not (found := self.label_files(tree, images, set())):
            raise UserError(_nothing_in(f"data.{split}.annotations", tree))
        format, files = found
        if format == "coco":
            if len(files) > 1 or path.is_file():
                raise UserError(f"data.{split}.annotations: give one COCO file, such as {' or '.join(files[:3])}.")
            return self.explicit(split, Path(files[0]), folder, root)
        pairs = voc.pair_up(tree, files, images()) if format == "voc" else Pairs(tree, files, images())
        members = pairs.with_neighbours(pairs.by_label.values()) if path.is_dir() else pairs.listed(str(path), split)
        if format == "voc":
            return format, partial(voc.read, members, tree)
        return format, partial(yolo.read, members, tree, yolo.find_names(tree) or yolo.find_names(self.tree(around)))


def find_layout(settings: DataSettings, wanted: set[str], need_images: bool, findings: Findings) -> Layout:
    """Explicit paths come first. The root is searched for what they leave open."""
    search = _Search(settings, need_images, findings)
    root = _existing("data.root", settings.root, None)
    formats: list[str] = []
    readers: dict[str, Reader] = {}
    given: dict[str, Path] = {}
    image_folders: dict[str, Path] = {}
    for split in STANDARD_SPLITS:
        paths: SplitSettings = getattr(settings, split)
        if folder := _existing(f"data.{split}.images", paths.images, root):
            image_folders[split] = folder
        if path := _existing(f"data.{split}.annotations", paths.annotations, root):
            given[split] = path
    if root and root.is_file() and root.suffix.lower() not in (".yaml", ".yml"):
        # One file is whichever split is asked for.
        given.setdefault("train" if "train" in wanted else next(iter(wanted), "train"), root)
    if not root and not given:
        raise UserError("No data was given. Add data.root=FOLDER, or data.train.annotations and data.train.images.")
    for split, path in given.items():
        format, readers[split] = search.explicit(split, path, image_folders.get(split), root)
        formats.append(format)

    if root and root not in given.values() and not wanted <= given.keys():
        top = root if root.is_dir() else root.parent
        skip = set(map(str, given.values()))
        # A split whose images are given is found by a search of its own, among those images.
        for folder in dict.fromkeys(image_folders.get(split) for split in sorted(wanted - given.keys())):
            found = search.discover(root, partial(search.images, folder or top), skip)
            if not found and not given:
                raise UserError(_nothing_in("data.root", search.tree(top)))
            if found:
                formats.append(found[0])
                readers = {name: read for name, read in found[1].items() if image_folders.get(name) == folder} | readers
    home = root or next(iter(given.values()))
    return Layout(formats[0], (home if home == root and home.is_dir() else surroundings(home)).name, readers)


def _existing(key: str, text: str | None, root: Path | None) -> Path | None:
    """A path as typed, or else relative to the root. Links are kept, because their names may say the split."""
    if not text:
        return None
    for path in [Path(text).expanduser(), *([root / text] if root else [])]:
        if os.path.isdir(path) or os.path.isfile(path):  # noqa: PTH112, PTH113
            return Path(os.path.abspath(path))  # noqa: PTH100
    raise UserError(f"{key}: {text} does not exist. Give the path of a folder or file that does.")


def _nothing_in(key: str, tree: Tree) -> str:
    counts = ", ".join(f"{len(tree.files(kind)):,} {kind}" for kind in ("image", ".json", ".xml", ".txt", ".zip"))
    return (
        f"{key}: no COCO, Pascal VOC or YOLO annotations were found in {tree.top} (files: {counts}). "
        "Give the folder of an unzipped export in such a format, or data.train.annotations and data.train.images."
    )
