"""Pascal VOC: one XML file for each image."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fpn_det.data.formats.shared.pairing import Pair, Pairs, assign_splits, make_entries, merge_lists, unique
from fpn_det.data.formats.shared.png import read_labelmap
from fpn_det.data.formats.voc_masks import read_masks
from fpn_det.data.read.draft import FULL_TURN, Category, Draft, Reader, clean_name, enclose_rotated, make_objects
from fpn_det.data.read.format import Format, Source
from fpn_det.data.read.parsing import (
    Element,
    Unreadable,
    peek,
    read_xml,
    to_flag,
    to_number,
    to_side,
)
from fpn_det.data.verify.problems import Findings
from fpn_det.progress import track

CORNERS = ("xmin", "ymin", "xmax", "ymax")
OUTLINES = ("robndbox", "polygon", "bndbox")  # the elements in which tools put an object's points


class _Box(NamedTuple):
    corners: list[float]
    from_one: bool = True  # VOC counts pixels from 1 and includes both ends
    angle: float = 0  # of a `robndbox`


def find_files(source: Source) -> list[str]:
    """Find VOC's files. If there is one, every XML file named after an image counts, so damaged ones get reported."""
    files = source.tree.files(".xml")
    if not any(map(_looks_like_voc, files)):
        return []
    images = source.images
    return [file for file in files if images.has(file) or _looks_like_voc(file)]


def _looks_like_voc(file: str) -> bool:
    return bool(re.search(rb"<annotation[\s>/]", peek(file, 4096)))


def _name_within(file: str) -> str:
    try:
        return read_xml(file).findtext("filename", "").strip()
    except Unreadable:
        return ""


def open_split(source: Source, files: list[str], path: Path, split: str) -> Reader:
    pairs = Pairs(source.tree, files, source.images, _name_within)
    return partial(_read, source, pairs.given_as(path, split))


def find_splits(source: Source, files: list[str]) -> dict[str, Reader]:
    findings = source.request.findings
    pairs = Pairs(source.tree, files, source.images, _name_within)
    lists = pairs.by_split_list(findings)
    # A year's archives may have been unpacked into folders of their own.
    of_2007, of_2012 = (
        merge_lists(splits for folder, splits in lists.items() if re.findall(r"VOC(20\d\d)", folder)[-1:] == [year])
        for year in ("2007", "2012")
    )
    benchmark = of_2012 and "test" in of_2007
    declared = merge_lists(lists.values())
    if benchmark:
        train = [pair for split in ("trainval", "train", "val") for pair in declared.get(split, [])]
        declared = {"train": unique(train), "test": of_2007["test"]}
    splits = assign_splits(pairs, declared, findings)
    readers: dict[str, Reader] = {split: partial(_read, source, members) for split, members in splits.items()}
    if benchmark:
        readers["val"] = readers["test"]
        action = "Training uses both years' trainval, and `val` is the 2007 test split, as in the published results."
        findings.add("note", "voc_07_12", pairs.tree.top, "it holds VOC2007 and VOC2012", action)
    return readers


def _read(source: Source, pairs: Sequence[Pair], findings: Findings) -> Draft:
    tree = source.tree
    for pair in pairs:
        if pair.image and not pair.label:
            # Labelling tools write no file for an image that nobody has looked at yet.
            action = "These images are left out. To use one as a background image, give it an XML file without objects."
            findings.add("warning", "unlabelled_image", pair.image, "it has no XML file", action)
    pairs = [pair for pair in pairs if pair.label or not pair.image]
    entries = make_entries(pairs)
    rows = []
    for owner, (pair, entry) in enumerate(track(zip(pairs, entries, strict=True), "Reading labels", len(pairs))):
        if not pair.label:
            entry.only_listed = True
            continue
        try:
            root = _read_annotation(pair.label)
        except Unreadable as error:
            findings.add("error", "unreadable_file", error.path, error.reason, error.cure)
            continue
        entry.height = to_side(root.findtext("size/height"))
        entry.width = to_side(root.findtext("size/width"))
        # Not `iter`, which would also find an object's parts.
        for number, element in enumerate(root.findall("object"), 1):
            try:
                rows.append((owner, number, *_read_object(element)))
            except ValueError as error:
                findings.add("error", "bad_record", entry.file, str(error), Unreadable.cure, f"object {number}")

    owners, marks, names, boxes, difficult, turns = zip(*rows, strict=True) if rows else [()] * 6
    label_of = {name: label for label, name in enumerate(dict.fromkeys([*read_labelmap(tree), *sorted(set(names))]))}
    objects = make_objects([box.corners for box in boxes], [label_of[name] for name in names], difficult=difficult)
    from_one = np.array([box.from_one for box in boxes], np.bool_)
    objects.boxes[from_one, :2] = (objects.boxes[from_one, :2] - 1).clip(0)  # tools that count from 0 write a 0
    categories = [Category(name, None) for name in label_of]
    columns = np.array(owners, np.int64), np.array(marks)
    draft = Draft(tree.top, entries, categories, objects, *columns, "object", lists_categories=False)
    # roLabelImg writes radians. Some converters write degrees, which show by their size.
    angles = np.array([box.angle for box in boxes], np.float64)
    degrees = angles if (abs(angles) > FULL_TURN).any() else np.degrees(angles)
    enclose_rotated(draft, np.where(from_one, np.array(turns, np.float64), degrees), findings)
    if source.request.masks:
        draft.segmentations = read_masks(draft, findings)
    return draft


def _read_annotation(file: str) -> Element:
    root = read_xml(file)
    if root.tag != "annotation":
        raise Unreadable(file, f"its root element is <{root.tag}>, but a VOC file has <annotation>")
    return root


def _read_object(element: Element) -> tuple[str, _Box, bool, float]:
    name = clean_name(element.findtext("name", ""))
    if not name:
        raise ValueError("it has no <name>")
    attributes = {item.findtext("name"): item.findtext("value") for item in element.findall("attributes/attribute")}
    return name, _read_box(element), to_flag(element.findtext("difficult")), to_number(attributes.get("rotation"))


def _read_box(element: Element) -> _Box:
    """Read the axis-aligned box if there is one, else a rotated box, else the box around a list of points."""
    corners = _numbers(element.find("bndbox"), CORNERS)
    if not any(map(math.isnan, corners)):
        return _Box(corners)
    x, y, width, height, angle = _numbers(element.find("robndbox"), ("cx", "cy", "w", "h", "angle"))
    if not math.isnan(x + y + width + height):
        if not math.isfinite(angle):
            raise ValueError("its <robndbox> has no <angle>")
        return _Box([x - width / 2, y - height / 2, x + width / 2, y + height / 2], False, angle)
    for outline in element.iterchildren(*OUTLINES):
        # Points go by many names: x1, x_left_top, or an x in each pt.
        xs, ys = ([to_number(item.text) for item in outline.iter("*") if item.tag[:1] == axis] for axis in "xy")
        if len(xs) == len(ys) >= 3:
            return _Box([*np.min([xs, ys], 1), *np.max([xs, ys], 1)], False)
    return _Box(corners)


def _numbers(parent: Element | None, tags: Sequence[str]) -> list[float]:
    texts = {} if parent is None else {child.tag: child.text for child in reversed(parent)}
    return [to_number(texts.get(tag)) for tag in tags]


FORMAT = Format("Pascal VOC", find_files, find_splits, open_split)
