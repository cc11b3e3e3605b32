"""From the user's paths to a format and a reader for each split."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from fpn_det.data.formats import coco, voc, yolo
from fpn_det.data.formats.pairing import Pairs
from fpn_det.data.formats.yolo_rows import RowReader
from fpn_det.data.read.draft import Reader
from fpn_det.data.read.folders import Tree, named_split, plain_split, surroundings
from fpn_det.data.read.image_paths import Finder
from fpn_det.data.read.parsing import peek
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError
from fpn_det.files import user_path
from fpn_det.schema.data import SPLITS, DataSettings


@dataclass(frozen=True)
class Layout:
    format: str
    name: str
    readers: dict[str, Reader]
    train_overlaps_val: bool  # by design, as trainval does, so that val is to be taken out of it

    @property
    def aliases(self) -> dict[str, str]:
        """In VOC 07+12, the test split is the validation split."""
        same = "val" in self.readers and self.readers["val"] is self.readers.get("test")
        return {"test": "val"} if same else {}

    def require(self, splits: set[str]) -> None:
        at_hand = {*self.readers, "val"} if "train" in self.readers else set(self.readers)
        if split := min(splits - at_hand, default=None):
            cure = "Give data.train.annotations=PATH." if split == "train" else "Choose one with data.split=NAME."
            raise UserError(f"{self.name} has no split called {split}; it has {', '.join(self.readers)}. {cure}")


class _Search:
    """The listings made while one data set is opened, so that no folder is walked twice."""

    def __init__(self, settings: DataSettings, need_images: bool, masks: bool, findings: Findings) -> None:
        self.settings, self.need_images, self.masks, self.findings = settings, need_images, masks, findings
        self.yolo_rows = RowReader(settings.yolo_rows)
        self.tree = tree = cache(Tree)
        self.images = cache(
            lambda folder, stands_for=None: Finder(tree(folder), tree(folder).files("image"), stands_for)
        )

    def label_files(self, tree: Tree, images: Callable[[], Finder]) -> tuple[str, list[str]] | None:
        """The one format of the annotations in a tree, and its files."""
        finders = {
            "coco": lambda: coco.find_files(tree),
            "voc": lambda: voc.find_files(tree, images()) if tree.files(".xml") else [],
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

    def discover(self, root: Path, folder: Path | None, given: set[Path]) -> tuple[str, dict[str, Reader]]:
        """Find everything from a folder, or from a YOLO YAML file in it. `folder` holds the images, if known."""
        top = root if root.is_dir() else yolo.find_folder(root)
        tree, images = self.tree(top), partial(self.images, folder or top)
        if not (found := self.label_files(tree, images)):
            if given:
                return "", {}
            raise UserError(_nothing_in("data.root", tree))
        format, files = found
        if format == "coco":
            files = [file for file in files if Path(file) not in given or tree.split_of(file)]
            return format, coco.discover(tree, files, images if self.need_images else None, self.masks, self.findings)
        if format == "voc":
            return format, voc.discover(voc.pair_up(tree, files, images()), self.findings)
        names = yolo.find_names(tree, None if root.is_dir() else root)
        return format, yolo.discover(Pairs(tree, files, images()), names, self.yolo_rows, self.masks, self.findings)

    def explicit(self, split: str, path: Path, folder: Path | None, root: Path | None) -> tuple[str, Reader]:
        """Read all of a COCO file or a folder of label files, or what a list names, as one split."""
        around = root if root and root.is_dir() else surroundings(path)
        if folder:
            images = partial(self.images, folder, path if path.is_dir() else path.parent)
        else:
            images = partial(self.images, around)
        if path.is_file() and (path.suffix.lower() == ".json" or peek(str(path), 64).startswith(b"{")):
            own_split = named_split(path.stem) or named_split(path.parent.name)
            return "coco", partial(coco.read, str(path), images if self.need_images else None, own_split, self.masks)
        tree = self.tree(path if path.is_dir() else around)
        if not (found := self.label_files(tree, images)):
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
        names = yolo.find_names(tree) or yolo.find_names(self.tree(around))
        return format, yolo.reader(members, tree, names, self.yolo_rows, self.masks)


def find_layout(
    settings: DataSettings, wanted: set[str], need_images: bool, findings: Findings, masks: bool = False
) -> Layout:
    """Explicit paths come first. The root is searched for what they leave open."""
    search = _Search(settings, need_images, masks, findings)
    root = _existing("data.root", settings.root, None)
    files, folders = _explicit_paths(settings, "annotations", root), _explicit_paths(settings, "images", root)
    bare = root is not None and root.is_file() and root.suffix.lower() not in (".yaml", ".yml")
    if root and bare and root.suffix.lower() != ".json":
        raise UserError(
            f"data.root: {root} is a file. Give a folder (unpack an archive first), or a JSON or YAML file."
        )
    if root and bare:  # one file is whichever split is asked for
        files.setdefault("train" if "train" in wanted else min(wanted), root)
    if not root and not files:
        raise UserError("No data was given. Add data.root=FOLDER, or data.train.annotations and data.train.images.")
    explicit = {split: search.explicit(split, path, folders.get(split), root) for split, path in files.items()}
    formats = [format for format, _ in explicit.values()]

    readers: dict[str, Reader] = {}
    if root and not bare and not wanted <= files.keys():
        # One search for each folder of images that was given, and last one for the splits that have none.
        for folder in dict.fromkeys([*(folders[split] for split in folders if split not in files), None]):
            try:
                format, found = search.discover(root, folder, set(files.values()))
            except UserError as error:
                if folder or "train" not in {*files, *folders}:
                    raise
                if not readers:
                    findings.add("warning", "root_not_searched", root, str(error), "Only the explicit paths are read.")
                break
            formats.append(format)
            readers = found | readers | {split: found[split] for split in found if folders.get(split) == folder}
    if root and plain_split(root.name) == "test" and wanted == {"test"} and readers.keys() == {"train"}:
        readers = {"test": readers["train"]}  # the root is the test split's own folder
    overlap = "train" not in files and ("val" in files or ("train" not in readers and "trainval" in readers))
    if "trainval" in readers:
        readers.setdefault("train", readers["trainval"])
    readers |= {split: reader for split, (_, reader) in explicit.items()}
    home = root or next(iter(files.values()))
    return Layout(formats[0], (home if home == root and home.is_dir() else surroundings(home)).name, readers, overlap)


def _explicit_paths(settings: DataSettings, key: str, root: Path | None) -> dict[str, Path]:
    texts = {split: getattr(getattr(settings, split), key) for split in SPLITS}
    return {split: path for split, text in texts.items() if (path := _existing(f"data.{split}.{key}", text, root))}


def _existing(key: str, text: str | None, root: Path | None) -> Path | None:
    """A path as typed, or else relative to the root. Links are kept, because their names may say the split."""
    if not text:
        return None
    for path in [user_path(text), *([root / text] if root else [])]:
        if os.path.isdir(path) or os.path.isfile(path):  # noqa: PTH112, PTH113
            return Path(os.path.abspath(path))  # noqa: PTH100
    raise UserError(f"{key}: {text} does not exist. Give the path of a folder or file that does.")


def _nothing_in(key: str, tree: Tree) -> str:
    counts = ", ".join(f"{len(tree.files(kind)):,} {kind}" for kind in ("image", ".json", ".xml", ".txt", ".zip"))
    return (
        f"{key}: no COCO, Pascal VOC or YOLO annotations were found in {tree.top} (files: {counts}). "
        "Give the folder of an unzipped export in such a format, or data.train.annotations and data.train.images."
    )
