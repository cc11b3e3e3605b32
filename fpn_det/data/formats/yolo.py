"""YOLO: one text file for each image, with a row of `class x y w h`, or a polygon, in shares of the image's sides."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.formats.pairing import Pair, Pairs, assign_splits, make_entries, merge_lists, unique
from fpn_det.data.formats.yolo_rows import RowReader, label_lines
from fpn_det.data.read.draft import Category, Draft, Reader, clean_name, enclose_rotated, make_objects
from fpn_det.data.read.folders import Tree, by_folder, canonical, named_split, plain_split, surroundings
from fpn_det.data.read.image_paths import Finder, base_name, shared_start
from fpn_det.data.read.parsing import MAX_NAMES_BYTES, Unreadable, peek, read_lines, read_yaml
from fpn_det.data.verify.image_check import inspect_images
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError
from fpn_det.progress import track

NAMES_FILE = re.compile(r"_?(classes|labels|names|class_?names)\.txt|.*\.(names|labels)|.*\.ya?ml", re.IGNORECASE)
_ROW = re.compile(rb"^\s*\d[\d.,+\-e]*([ \t]+[\d.,+\-e]+){4}", re.IGNORECASE | re.MULTILINE)


class Names(NamedTuple):
    file: str
    by_index: dict[int, str]
    settings: dict[str, Any]  # the rest of a YAML file


def find_files(tree: Tree, images: Finder) -> list[str]:
    """The text files that are named after an image or hold rows, if anything says that they are YOLO's."""

    def has_rows(file: str) -> bool:
        return bool(_ROW.search(peek(file, 256)))

    files = [file for file in tree.files(".txt") if not NAMES_FILE.fullmatch(base_name(file))]
    paired = list(filter(images.has, files))
    if any(map(has_rows, paired)) or (paired and find_names(tree)):
        return [file for file in files if images.has(file) or has_rows(file)]
    return []


def find_names(tree: Tree, chosen: Path | None = None) -> list[Names]:
    """The files that name the classes: in the tree or, where that is one split of a data set, around it."""

    def read_all(files: Sequence[str]) -> list[Names]:
        return [names for file in files if NAMES_FILE.fullmatch(base_name(file)) and (names := _read_names(file))]

    found = read_all([str(chosen)] if chosen else tree.files(".yaml", ".yml", ".txt", ".names", ".labels"))
    folder, outermost = Path(tree.top), surroundings(Path(tree.top))
    while not found and folder != outermost:
        folder = folder.parent
        found = read_all(sorted(str(file) for file in folder.glob("[!.]*") if file.is_file()))
    return found


def find_folder(file: Path) -> Path:
    """The data of a YAML file. Its `path` is often stale, so that counts only if no split is found beside the file."""
    names = _read_names(str(file))
    if names and not any(_resolve(written, names, file.parent) for _, written in _written_paths(names)):
        return folder if os.path.isdir(folder := _as_written("", names)) else file.parent  # noqa: PTH112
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


def _nearest(candidates: Sequence[Names], folder: str) -> Names | None:
    """labelImg keeps a list of classes in each folder of labels, and their orders can differ."""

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


def discover(
    pairs: Pairs, names: Sequence[Names], rows: RowReader, masks: bool, findings: Findings
) -> dict[str, Reader]:
    top = Path(pairs.tree.top)
    own = (item for item in names if Path(item.file).is_relative_to(top) or _as_written("", item) == top)
    described = [item for item in own if any(map(plain_split, item.settings))]
    readings = [_declared_splits(pairs, item, findings) for item in described]
    for item, reading in zip(described, readings, strict=True):
        if reading != readings[0]:
            raise UserError(f"{described[0].file} and {item.file} give different splits. Choose with data.root=FILE.")
    declared = readings[0] if readings and readings[0] else merge_lists(pairs.by_split_list(findings).values())
    splits = assign_splits(pairs, declared, findings)
    return {split: reader(members, pairs.tree, names, rows, masks) for split, members in splits.items()}


def reader(pairs: Sequence[Pair], tree: Tree, names: Sequence[Names], rows: RowReader, masks: bool) -> Reader:
    """The split's rows count towards the one reading of `rows`, whether or not it is then read."""
    rows.include((pair.label for pair in pairs if pair.label), (item.settings.get("kpt_shape") for item in names))
    return partial(_read, pairs, tree, names, rows, masks)


def _declared_splits(pairs: Pairs, names: Names, findings: Findings) -> dict[str, list[Pair]]:
    top = Path(pairs.tree.top)
    splits: dict[str, list[Pair]] = defaultdict(list)
    used = set()
    for key, written in _written_paths(names):
        split, path = canonical(key), _resolve(written, names, top)
        report = partial(findings.within(split).add, kind="unresolved_path", file=names.file, record=key)
        if _lies_outside(meant := _as_written(written, names), top):
            what, cure = f"{meant} lies outside {top}", "give a folder that holds all the data as data.root."
            if path is None or (split, path) in used:
                report("error", what=what, action=f"To read it, {cure}")
            elif not path.samefile(meant):
                report("warning", what=f"{what}, so {path} is read", action=f"If that is not a copy of it, {cure}")
        elif path is None:
            action = "The split is looked for by the names of the folders."
            report("note" if split == "test" else "warning", what=f"{written} is not there", action=action)
        if path and path.is_file():
            splits[split] += pairs.listed(str(path), split)
        elif path:
            inside = pairs.in_folders(folder for folder in pairs.images.folders if Path(folder).is_relative_to(path))
            folders = by_folder(pair.label for pair in inside if pair.label)
            orphans = (pair for pair in pairs.by_label.values() if not pair.image)
            splits[split] += inside + [pair for pair in orphans if str(Path(pair.source).parent) in folders]
        used.add((split, path))
    # Ultralytics wants a `val`, so data without one gives its training images again.
    if "val" in splits and splits["val"] == splits.get("train"):
        del splits["val"]
    return {
        split: unique(members)
        for split, members in splits.items()
        if members and (split != "test" or any(pair.label for pair in members))
    }


def _written_paths(names: Names) -> list[tuple[str, str]]:
    """Each path that a YAML file gives for a split, after its key."""
    return [
        (key, written)
        for key, value in names.settings.items()
        for written in (value if isinstance(value, list) else [value])
        if plain_split(key) and isinstance(written, str) and written not in ("", "null", "~")
    ]


def _as_written(written: str, names: Names) -> Path:
    base = names.settings.get("path")
    parts = (part.replace("\\", "/") for part in (base if isinstance(base, str) else "", written))
    return Path(os.path.normpath(Path(names.file).parent.joinpath(*parts)))


def _lies_outside(path: Path, top: Path) -> bool:
    return os.path.exists(path) and not path.is_relative_to(top)  # noqa: PTH110


def _resolve(written: str, names: Names, top: Path) -> Path | None:
    """Within `top`: the path as written, or its longest end that is beside the YAML file and names the same split."""
    base = names.settings.get("path")
    text = f"{base if isinstance(base, str) else ''}/{written}"
    parts = [part for part in re.split(r"[/\\]", text) if part not in ("", ".", "..")][-32:]
    ends = ("/".join(parts[start:]) for start in range(len(parts)))
    paths = [Path(names.file).parent / end for end in ends if named_split(end) == named_split(written)]
    paths.insert(0, _as_written(written, names))
    return next((path for path in paths if path.is_relative_to(top) and os.path.exists(path)), None)  # noqa: PTH110


def _read(
    pairs: Sequence[Pair],
    tree: Tree,
    candidates: Sequence[Names],
    row_reader: RowReader,
    masks: bool,
    findings: Findings,
) -> Draft:
    for pair in pairs:
        if pair.label and not pair.image:
            what = f"there is no image of this name in {', '.join(pair.tried[:3])}"
            findings.add("warning", "label_without_image", pair.label, what, "Left out. Restore the image to use it.")
        elif pair.image and not pair.label:
            findings.add("note", "unlabelled_image", pair.image, "it has no label file", "Taken to have no objects.")
    pairs = [pair for pair in pairs if pair.image or not pair.label]
    categories: dict[Category, int] = {}

    @cache
    def names_for(folder: str) -> Names | None:
        if names := _nearest(candidates, folder):
            for index, name in names.by_index.items():
                categories.setdefault(Category(name, index), len(categories))
        else:
            action = (
                'Classes are called by their numbers. Add the file, or name them with data.rename=\'{"0": "cat"}\'.'
            )
            findings.add("warning", "no_class_names", folder, "no data.yaml or classes.txt was found", action)
        return names

    rows, polygons = [], []
    for owner, pair in enumerate(track(pairs, "Reading labels")):
        if not pair.label:
            continue
        names = names_for(pair.label.rpartition(os.sep)[0])
        try:
            lines = label_lines(pair.label)
        except Unreadable as error:
            findings.add("error", "unreadable_file", error.path, error.reason, error.cure)
            continue
        for number, line in lines:
            try:
                index, shape = row_reader.read(line)
            except ValueError as error:
                findings.add("error", "bad_record", pair.label, str(error), Unreadable.cure, f"line {number}")
                continue
            if names and index not in names.by_index:
                what = f"class {index} is not among the {len(names.by_index)} in {names.file}, which count from 0"
                action = "Correct the number, or add the class."
                findings.add("error", "unknown_category", pair.label, what, action, f"line {number}")
                continue
            category = Category(names.by_index[index] if names else str(index), index)
            rows.append((owner, number, category, shape.box, shape.degrees))
            if masks:
                polygons.append(msgspec.json.encode(shape.polygon))

    owners, marks, kinds, boxes, degrees = zip(*rows, strict=True) if rows else [()] * 5
    for category in sorted(set(kinds), key=lambda category: category.id):
        categories.setdefault(category, len(categories))
    objects = make_objects(boxes, [categories[kind] for kind in kinds])
    columns = np.array(owners, np.int64), np.array(marks)
    draft = Draft(tree.top, make_entries(pairs), list(categories), objects, *columns, "line", True, bool(candidates))
    draft.segmentations = np.array(polygons, object) if masks else None
    if any(degrees):
        _enclose_turned(draft, np.array(degrees), findings)
    if row_reader.guessed_poses:
        what = "the rows are boxes followed by keypoints, though no YAML file has `kpt_shape`"
        findings.add("note", "pose_rows", tree.top, what, "Only the boxes are read.")
    return draft


def _enclose_turned(draft: Draft, degrees: NDArray[np.float64], findings: Findings) -> None:
    """A box turns in pixels, so the one around it depends on its image's shape."""
    owners = [owner for owner in np.unique(draft.owners[degrees != 0]).tolist() if draft.entries[owner].path]
    sizes = np.ones((len(draft.entries), 4))
    images = inspect_images([str(draft.entries[owner].path) for owner in owners], "Measuring images")
    for owner, facts in zip(owners, images, strict=True):
        if not facts.fault:
            sizes[owner] = [facts.width, facts.height] * 2
    draft.objects.boxes[:] *= sizes[draft.owners]
    enclose_rotated(draft, degrees, findings)
    draft.objects.boxes[:] /= sizes[draft.owners]
