"""YOLO: one text file for each image, with rows of `class x y w h` or of polygons, in normalised coordinates."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.formats.shared.pairing import Pair, Pairs, assign_splits, make_entries, merge_lists, unique
from fpn_det.data.formats.yolo_names import (
    NAMES_FILE,
    Names,
    as_written,
    described_folder,
    find_names,
    lies_outside,
    nearest_names,
    resolve,
    written_paths,
)
from fpn_det.data.formats.yolo_rows import RowReader, label_lines
from fpn_det.data.read.draft import Category, Draft, Reader, enclose_rotated, make_objects
from fpn_det.data.read.file_index import base_name
from fpn_det.data.read.format import Format, Source
from fpn_det.data.read.parsing import Unreadable, peek
from fpn_det.data.read.split_names import canonical, plain_split
from fpn_det.data.read.tree import Tree, by_folder
from fpn_det.data.verify.image_check import inspect_images
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError
from fpn_det.progress import track

_ROW = re.compile(rb"^\s*\d[\d.,+\-e]*([ \t]+[\d.,+\-e]+){4}", re.IGNORECASE | re.MULTILINE)


def find_files(source: Source) -> list[str]:
    """The text files that are named after an image or hold rows, if anything says that they are YOLO's."""

    def has_rows(file: str) -> bool:
        return bool(_ROW.search(peek(file, 256)))

    tree = source.tree
    if not tree.files(".txt"):
        return []
    images = source.images
    files = [file for file in tree.files(".txt") if not NAMES_FILE.fullmatch(base_name(file))]
    paired = list(filter(images.has, files))
    if any(map(has_rows, paired)) or (paired and find_names(tree)):
        return [file for file in files if images.has(file) or has_rows(file)]
    return []


def find_splits(source: Source, files: list[str]) -> dict[str, Reader]:
    findings = source.request.findings
    names = find_names(source.tree, source.description)
    pairs = Pairs(source.tree, files, source.images)
    top = Path(pairs.tree.top)
    own = (item for item in names if Path(item.file).is_relative_to(top) or as_written("", item) == top)
    described = [item for item in own if any(map(plain_split, item.settings))]
    readings = [_declared_splits(pairs, item, findings) for item in described]
    for item, reading in zip(described, readings, strict=True):
        if reading != readings[0]:
            raise UserError(f"{described[0].file} and {item.file} give different splits. Choose with data.root=FILE.")
    declared = readings[0] if readings and readings[0] else merge_lists(pairs.by_split_list(findings).values())
    splits = assign_splits(pairs, declared, findings)
    return {split: _reader(source, members, names) for split, members in splits.items()}


def open_split(source: Source, files: list[str], path: Path, split: str) -> Reader:
    members = Pairs(source.tree, files, source.images).given_as(path, split)
    return _reader(source, members, find_names(source.tree) or find_names(source.dataset_tree))


def _reader(source: Source, pairs: Sequence[Pair], names: Sequence[Names]) -> Reader:
    """Make a split's reader. Its rows help to decide the row layout of the whole data set, even if it is never read."""
    rows = source.request.once(RowReader, source.request.settings.yolo_rows)
    rows.include((pair.label for pair in pairs if pair.label), (item.settings.get("kpt_shape") for item in names))
    return partial(_read, pairs, source.tree, names, rows, source.request.masks)


def _declared_splits(pairs: Pairs, names: Names, findings: Findings) -> dict[str, list[Pair]]:
    top = Path(pairs.tree.top)
    splits: dict[str, list[Pair]] = defaultdict(list)
    used = set()
    for key, written in written_paths(names):
        split = canonical(key)
        path = resolve(written, names, top)
        report = partial(findings.within(split).add, kind="unresolved_path", file=names.file, record=key)
        if lies_outside(meant := as_written(written, names), top):
            what = f"{meant} is outside {top}"
            cure = "set data.root to a folder that holds all the data."
            if path is None or (split, path) in used:
                report("error", what=what, action=f"To read it, {cure}")
            elif not path.samefile(meant):
                report("warning", what=f"{what}, so {path} is read", action=f"If that is not a copy of it, {cure}")
        elif path is None:
            action = "The split is found by its folder's name instead."
            report("note" if split == "test" else "warning", what=f"{written} does not exist", action=action)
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
            findings.add(
                "warning",
                "label_without_image",
                pair.label,
                what,
                "These labels are left out. Restore the images to use them.",
            )
        elif pair.image and not pair.label:
            findings.add(
                "note",
                "unlabelled_image",
                pair.image,
                "it has no label file",
                "These are treated as background images, with no objects.",
            )
    pairs = [pair for pair in pairs if pair.image or not pair.label]
    categories: dict[Category, int] = {}

    @cache
    def names_for(folder: str) -> Names | None:
        if names := nearest_names(candidates, folder):
            for index, name in names.by_index.items():
                categories.setdefault(Category(name, index), len(categories))
        else:
            action = (
                'The classes are named by their numbers. Add the file, or name them with data.rename=\'{"0": "cat"}\'.'
            )
            findings.add("warning", "no_class_names", folder, "no data.yaml or classes.txt was found", action)
        return names

    rows = []
    polygons = []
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
    draft = Draft(
        tree.top,
        make_entries(pairs),
        list(categories),
        objects,
        *columns,
        "line",
        relative=True,
        lists_categories=bool(candidates),
    )
    draft.segmentations = np.array(polygons, object) if masks else None
    if any(degrees):
        _enclose_turned(draft, np.array(degrees), findings)
    if row_reader.guessed_poses:
        what = "the rows are boxes followed by keypoints, though no YAML file has `kpt_shape`"
        findings.add("note", "pose_rows", tree.top, what, "Only the boxes are read.")
    return draft


def _enclose_turned(draft: Draft, degrees: NDArray[np.float64], findings: Findings) -> None:
    """Replace rotated boxes by their bounding boxes. The rotation is in pixels, so it needs each image's shape."""
    owners = [owner for owner in np.unique(draft.owners[degrees != 0]).tolist() if draft.entries[owner].path]
    sizes = np.ones((len(draft.entries), 4))
    images = inspect_images([str(draft.entries[owner].path) for owner in owners], "Measuring images")
    for owner, facts in zip(owners, images, strict=True):
        if not facts.fault:
            sizes[owner] = [facts.width, facts.height] * 2
    draft.objects.boxes[:] *= sizes[draft.owners]
    enclose_rotated(draft, degrees, findings)
    draft.objects.boxes[:] /= sizes[draft.owners]


FORMAT = Format("YOLO", find_files, find_splits, open_split, described_folder=described_folder, has_class_ids=True)
