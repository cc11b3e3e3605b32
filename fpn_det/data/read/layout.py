"""From the user's paths to a format and a reader for each split."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fpn_det.data.formats import all_formats
from fpn_det.data.formats.unread import explain_file, explain_folder
from fpn_det.data.read.archive import unpack
from fpn_det.data.read.draft import Reader
from fpn_det.data.read.format import Precedence, Request, Source
from fpn_det.data.read.split_names import canonical, plain_split, surroundings
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError
from fpn_det.files import user_path
from fpn_det.records import Split
from fpn_det.schema.data import SPLITS, DataSettings


@dataclass(frozen=True)
class Layout:
    format: str
    name: str
    readers: dict[str, Reader]
    train_overlaps_val: bool  # by design, as trainval does, so that val is to be taken out of it

    @property
    def has_class_ids(self) -> bool:
        return all_formats()[self.format].has_class_ids

    @property
    def aliases(self) -> dict[str, str]:
        """Splits that are known by another name. In VOC 07+12, the test split is the validation split."""
        same = "val" in self.readers and self.readers["val"] is self.readers.get("test")
        return {"test": "val"} if same else {}

    def require(self, splits: set[str]) -> None:
        at_hand = {*self.readers, "val"} if "train" in self.readers else set(self.readers)
        if split := min(splits - at_hand, default=None):
            cure = "Give data.train.annotations=PATH." if split == "train" else "Choose one with data.split=NAME."
            raise UserError(f"{self.name} has no split called {split}; it has {', '.join(self.readers)}. {cure}")


def find_layout(
    settings: DataSettings,
    wanted: set[str],
    need_images: bool,
    findings: Findings,
    masks: bool = False,
    one_of_several: bool = False,
) -> Layout:
    """Find the data's layout. Explicit paths have priority, and the root is searched for the rest."""
    request = Request(settings, need_images, masks, findings, one_of_several)
    root = _only_root(settings)
    annotations = _explicit_paths(settings, "annotations", root)
    image_folders = _explicit_paths(settings, "images", root)
    top = _folder_to_search(root) if root else None
    if root and not top:  # one file is whichever split is asked for
        annotations.setdefault("train" if "train" in wanted else min(wanted), root)
    if not root and not annotations:
        raise UserError("No data was given. Add data.root=FOLDER, or data.train.annotations and data.train.images.")

    formats = []
    explicit = {}
    for split, path in annotations.items():
        format, explicit[split] = _open_explicit(request, split, path, image_folders.get(split), root)
        formats.append(format)
    found: dict[str, Reader] = {}
    if root and top and not wanted <= annotations.keys():
        source = Source(request, top, top, top, description=None if root == top else root)
        # Beside the export that was given for train, a tool's own files are no further splits.
        last = all_formats()[formats[0]].precedence if "train" in explicit else Precedence.BY_NAME
        format, found = _search_root(source, annotations, image_folders, last)
        formats.append(format)
    if root and plain_split(root.name) == "test" and wanted == {"test"} and found.keys() == {"train"}:
        found = {"test": found["train"]}  # the root is the test split's own folder

    trains_on_trainval = "train" not in found and "trainval" in found
    overlap = "train" not in explicit and ("val" in explicit or trains_on_trainval)
    if trains_on_trainval:
        found["train"] = found["trainval"]
    home = root if root and root.is_dir() else surroundings(root or next(iter(annotations.values())))
    return Layout(formats[0], home.name, found | explicit, overlap)


def locate_images(split: Split, settings: DataSettings) -> Split:
    """Give a split that was opened without its images their paths, for a report. No image is opened or checked."""
    if split.sets:  # joined sets are always opened with their images
        return split
    name = canonical(split.name)
    paths = {}
    with suppress(UserError):
        root = _only_root(settings)
        # An annotation file alone does not say where the images are, and the folders around it may be huge.
        if (root and root.is_dir()) or getattr(getattr(settings, name, None), "images", None):
            readers = find_layout(settings, {name}, True, Findings()).readers
            draft = (readers.get(name) or readers["train"])(Findings())
            paths = {str(entry.id): os.fsencode(entry.path) for entry in draft.entries if entry.path}
    located = [paths.get(str(id), path) for id, path in zip(split.ids.tolist(), split.paths, strict=True)]
    return replace(split, paths=np.array(located, np.bytes_))


def _only_root(settings: DataSettings) -> Path | None:
    [text] = settings.roots or [""]
    exists = [os.path.exists(user_path(path)) for path in (text, *text.split(","))]  # noqa: PTH110
    if not exists[0] and all(exists[1:]):
        raise UserError(f"data.root: to join several data sets, write them in brackets: data.root=[{text}]")
    return _existing("data.root", text, None)


def _folder_to_search(root: Path) -> Path | None:
    """The root itself, or the folder that it describes. None for a file of annotations."""
    if root.is_dir():
        return root
    for format in all_formats().values():
        if folder := format.described_folder(root):
            return folder
    if not _format_of_file(root):
        unknown = f"{root} is not in a supported format. Give a folder, a zip, an annotation file or a YAML file."
        raise UserError(f"data.root: {explain_file(str(root)) or unknown}")
    return None


def _search_root(
    source: Source, annotations: dict[str, Path], image_folders: dict[str, Path], last: Precedence
) -> tuple[str, dict[str, Reader]]:
    """One search for each folder of images that was given, and last one for the splits that have none."""
    given = set(map(str, annotations.values()))
    folders = [folder for split, folder in image_folders.items() if split not in annotations]
    formats = []
    readers: dict[str, Reader] = {}
    for folder in dict.fromkeys([*folders, None]):
        try:
            format, found = _find_splits(replace(source, image_folder=folder or source.folder), given, last)
        except UserError as error:
            if folder or "train" not in {*annotations, *image_folders}:
                raise
            if not readers:
                root = source.description or source.folder
                action = "Only the explicit paths are read."
                source.request.findings.add("warning", "root_not_searched", root, str(error), action)
            break
        formats.append(format)
        own = {split: reader for split, reader in found.items() if image_folders.get(split) == folder}
        readers = found | readers | own
    return next(iter(formats), ""), readers


def _find_splits(source: Source, given: set[str], last: Precedence) -> tuple[str, dict[str, Reader]]:
    """Find a source's splits.

    A file that was `given` for one split is not used for another, unless its name says so.
    """
    if not (found := _recognise(source, last)):
        if given:
            return "", {}
        raise UserError(_nothing_in("data.root", source))
    name, files = found
    files = [file for file in files if file not in given or source.tree.split_of(file)]
    return name, all_formats()[name].find_splits(source, files)


def _open_explicit(
    request: Request, split: str, path: Path, image_folder: Path | None, root: Path | None
) -> tuple[str, Reader]:
    """Read all of an annotation file or a folder of label files, or what a list names, as one split."""
    around = root if root and root.is_dir() else surroundings(path)
    source = Source(request, path if path.is_dir() else around, around, around)
    if image_folder:
        source = replace(source, image_folder=image_folder, stands_for=path if path.is_dir() else path.parent)
    if path.is_file() and (name := _format_of_file(path)):
        return name, all_formats()[name].open_split(source, [str(path)], path, split)
    if not (found := _recognise(source)):
        raise UserError(_nothing_in(f"data.{split}.annotations", source))
    name, files = found
    format = all_formats()[name]
    if not format.holds_split:
        return name, format.open_split(source, files, path, split)
    if len(files) > 1 or path.is_file():
        raise UserError(f"data.{split}.annotations: give one {format.title} file, such as {' or '.join(files[:3])}.")
    return _open_explicit(request, split, Path(files[0]), image_folder, root)


def _format_of_file(file: Path) -> str | None:
    """Detect a file's format. Labelling tools' formats are tried first, since an export's may accept any file."""
    formats = sorted(all_formats().items(), key=lambda item: item[1].precedence, reverse=True)
    return next((name for name, format in formats if format.holds_split and format.holds_split(file)), None)


def _recognise(source: Source, last: Precedence = Precedence.BY_NAME) -> tuple[str, list[str]] | None:
    """The one format of the annotations in a folder, and its files. No rank after `last` is looked for."""
    formats = all_formats()
    ranks = [[name for name in formats if formats[name].precedence == rank] for rank in Precedence if rank <= last]
    if chosen := source.request.settings.format:
        ranks = [[chosen], *ranks] if source.request.one_of_several else [[chosen]]
    for names in ranks:
        found = {name: files for name in names if (files := formats[name].find_files(source))}
        if len(found) > 1:
            readings = " and ".join(f"{formats[name].title} ({files[0]})" for name, files in found.items())
            cures = " or ".join(f"data.format={name}" for name in found)
            raise UserError(
                f"{source.folder} holds annotations in more than one format: {readings}. Choose with {cures}."
            )
        if found:
            return found.popitem()
    return None


def _nothing_in(key: str, source: Source) -> str:
    tree = source.tree
    chosen = None if source.request.one_of_several else source.request.settings.format
    if not chosen and (explanation := explain_folder(tree)):
        return f"{key}: {explanation}"
    titles = ", ".join(format.title for name, format in all_formats().items() if chosen in (name, None))
    counts = ", ".join(f"{len(tree.files(kind)):,} {kind}" for kind in ("image", ".json", ".xml", ".txt", ".csv"))
    return (
        f"{key}: no annotations were found in {tree.top} (formats looked for: {titles}; files: {counts}). "
        "Give a folder or zip file in one of those formats, or set data.train.annotations and data.train.images."
    )


def _explicit_paths(settings: DataSettings, key: str, root: Path | None) -> dict[str, Path]:
    texts = {split: getattr(getattr(settings, split), key) for split in SPLITS}
    return {split: path for split, text in texts.items() if (path := _existing(f"data.{split}.{key}", text, root))}


def _existing(key: str, text: str | None, root: Path | None) -> Path | None:
    """A path as typed, or else relative to the root. Links are kept, because their names may say the split.

    A zip file stands for the folder of its content.
    """
    if not text:
        return None
    for path in [user_path(text), *([root / text] if root else [])]:
        if os.path.isdir(path) or os.path.isfile(path):  # noqa: PTH112, PTH113
            path = Path(os.path.abspath(path))  # noqa: PTH100
            return unpack(path) if path.suffix.lower() == ".zip" and path.is_file() else path
    raise UserError(f"{key}: {text} does not exist. Check the path.")
