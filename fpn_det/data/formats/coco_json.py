"""Parse one COCO file into a draft."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.formats.shared.locating import locate_entries
from fpn_det.data.read.draft import (
    MAX_ID,
    MAX_NAME,
    Category,
    Draft,
    Entry,
    clean_name,
    enclose_rotated,
    make_objects,
)
from fpn_det.data.read.format import Source
from fpn_det.data.read.parsing import Unreadable, read_json, to_flag, to_number, to_side
from fpn_det.data.verify.problems import Findings
from fpn_det.masks.segmentation import enclosing_box
from fpn_det.records import Id

Key = int | float | str | None
Number = float | str | None

_NO_BOX = (None, (), (0, 0, 0, 0))


class _Image(msgspec.Struct, gc=False):
    id: Key = None
    file_name: str | None = None
    coco_url: str | None = None
    path: Any = None  # where the image was: `predict` and COCO Annotator write it
    height: Number = None
    width: Number = None
    neg_category_ids: tuple[Key, ...] | None = None  # LVIS: looked for, and absent
    not_exhaustive_category_ids: tuple[Key, ...] | None = None  # LVIS: present, and not all labelled


class _Attributes(msgspec.Struct, gc=False):
    rotation: Any = None


class _Annotation(msgspec.Struct, gc=False):
    id: Key = None
    image_id: Key = None
    category_id: Key = None
    bbox: tuple[Number, ...] | dict[str, Any] | Number = None
    area: Number = None
    iscrowd: int | Number | bool = None
    attributes: _Attributes | list[Any] | str | None = None


class _Segmented(_Annotation, gc=False):
    segmentation: msgspec.Raw = msgspec.Raw()


class _Category(msgspec.Struct):
    id: Key = None
    name: str | int | None = None
    supercategory: Any = None


class _File[Record: _Annotation](msgspec.Struct):
    images: list[_Image]
    annotations: list[Record]
    categories: list[_Category]


def read(file: str, source: Source | None, split: str | None, masks: bool, findings: Findings) -> Draft:
    """Read one COCO file. Its images are located only if there is a `source`."""
    content: _File[Any] = read_json(file, _File[_Segmented] if masks else _File[_Annotation])
    if any(map(_NO_BOX.__contains__, map(attrgetter("bbox"), content.annotations))):
        content = content if masks else read_json(file, _File[_Segmented])
        _box_the_masks(content.annotations, file, findings)
    entries = []
    for image in content.images:
        name = (image.file_name or image.coco_url or f"image {image.id}").strip()
        if len(name) > MAX_NAME or len(str(image.id)) > MAX_ID:
            limits = f"{MAX_NAME:,} characters for a file_name or {MAX_ID} for an id"
            raise Unreadable(file, f"image {name[:40]} exceeds the limit of {limits}")
        entries.append(Entry(own_id(image.id), name, file, None, (), to_side(image.height), to_side(image.width)))
    categories = [Category(_text(c.name), own_id(c.id), _text(c.supercategory)) for c in content.categories]
    draft = _read_objects(file, content.annotations, entries, categories, masks, findings)
    _mark_exhaustive(draft, content.images, findings)
    written_paths = [image.path for image in content.images]
    del content  # what is built from here on can reuse its memory
    if source:
        locate_entries(entries, file, source.images, split, findings, fallbacks=written_paths)
    return draft


def _mark_exhaustive(draft: Draft, images: list[_Image], findings: Findings) -> None:
    """Record which categories are fully labelled in each image, since LVIS checked only some."""
    if all(image.neg_category_ids is None and not image.not_exhaustive_category_ids for image in images):
        return
    ids = [str(category.id) for category in draft.categories]
    present = defaultdict(set)
    for owner, label in zip(draft.owners.tolist(), draft.objects.labels.tolist(), strict=True):
        present[owner].add(ids[label])

    def as_text(keys: tuple[Key, ...] | None) -> set[str]:
        return {sys.intern(str(own_id(key))) for key in keys or ()}

    for owner, (entry, image) in enumerate(zip(draft.entries, images, strict=True)):
        looked_for = set(ids) if image.neg_category_ids is None else present[owner] | as_text(image.neg_category_ids)
        entry.exhaustive = tuple(looked_for - as_text(image.not_exhaustive_category_ids))
    what = "its images list which categories were checked, as in LVIS"
    action = "In evaluation, a detection counts as a false positive only in images where its class is fully labelled."
    findings.add("note", "federated_labels", draft.source, what, action)


def _box_the_masks(rows: list[_Segmented], file: str, findings: Findings) -> None:
    boxed = 0
    for row in rows:
        with suppress(ValueError):  # it is then reported as a record without a box
            if row.bbox in _NO_BOX and (box := enclosing_box(row.segmentation)):
                row.bbox = box
                boxed += 1
    if boxed:
        what = f"{boxed:,} annotations have a segmentation but no bbox"
        findings.add("note", "box_from_mask", file, what, "The bounding box of the mask is used.")


def _read_objects(
    file: str,
    rows: list[_Annotation],
    entries: list[Entry],
    categories: list[Category],
    masks: bool,
    findings: Findings,
) -> Draft:
    """Convert the annotations column by column, so that no Python code runs for each valid one."""

    def column(name: str) -> list[Any]:
        return list(map(attrgetter(name), rows))

    faults: dict[int, str] = {}
    corners = chain.from_iterable(box if type(box) is tuple and len(box) == 4 else [None] * 4 for box in column("bbox"))
    boxes = _numbers(list(corners), 4, faults)
    areas = _numbers(column("area"), 1, faults)[:, 0]
    with np.errstate(all="ignore"):
        areas = np.where(areas > 0, areas, boxes[:, 2] * boxes[:, 3])
        boxes[:, 2:] += boxes[:, :2]
    crowd = _each(to_flag, column("iscrowd"), 1, faults) > 0
    owners = _look_up(column("image_id"), [(e.id, e.name) for e in entries], "image", file, findings)
    labels = _look_up(column("category_id"), [(c.id, c.name) for c in categories], "category", file, findings)
    marks = _marks(column("id"), file, findings)
    draft = Draft(file, entries, categories, make_objects(boxes, labels, areas, crowd), owners, marks, "annotation")
    if masks:
        draft.segmentations = np.fromiter(column("segmentation"), object, len(rows))

    def no_category(row: int) -> str:
        category = rows[row].category_id
        return "it has no category_id" if category is None else f"its category_id {category!r} is not listed"

    for row in np.flatnonzero(owners < 0).tolist():
        what = f"its image_id {rows[row].image_id!r} is not among the images"
        findings.add(
            "warning", "unknown_image", file, what, "These annotations are left out.", f"annotation {marks[row]}"
        )
    listed = owners >= 0
    faulty = np.isin(np.arange(len(rows)), list(faults))
    draft.report(findings, listed & faulty, "error", "bad_record", faults.__getitem__, Unreadable.cure)
    cure = "Give it the id of one of the file's `categories`."
    draft.report(findings, listed & (labels < 0), "error", "unknown_category", no_category, cure)
    if any(attributes := column("attributes")):
        turns = _each(to_number, [_text(getattr(item, "rotation", None)) for item in attributes], 1, {})
        enclose_rotated(draft, np.where(listed, turns, 0), findings)
    draft.drop_objects(~listed, "on images that are not listed")
    draft.drop_objects((faulty | (labels < 0))[listed], "in records that cannot be read")
    return draft


def _marks(ids: list[Key], file: str, findings: Findings) -> NDArray[Any]:
    """The annotations' ids. They are used only in messages, so repeated or missing ones do no harm."""
    if len(set(ids)) < len(ids):
        for id, count in Counter(ids).items():
            if count > 1 and id is not None:
                what = f"{count} annotations have this id"
                findings.add("note", "repeated_annotation_id", file, what, "All are kept.", f"annotation {id}")
    if set(map(type, ids)) == {int}:
        return np.array(ids)
    return np.array([f"#{row + 1}" if id is None else id for row, id in enumerate(ids)], object)


def _text(value: object) -> str:
    return clean_name(str(value)) if isinstance(value, str | int | float) else ""


def own_id(key: Key) -> Id:
    if isinstance(key, float):
        return int(key) if key.is_integer() else str(key)
    return "" if key is None else key


def _look_up(
    keys: Sequence[Key], items: Sequence[tuple[Id | None, str]], noun: str, file: str, findings: Findings
) -> NDArray[np.int64]:
    """The position of each key among the items' ids, or -1. The spellings 1 and "1" are one id."""
    index: dict[Key, int] = {}
    for position, (key, name) in enumerate(items):
        if key == "":
            findings.add("error", "bad_record", file, "it has no id", Unreadable.cure, f"{noun} {name}")
        elif (first := index.setdefault(str(key), position)) != position:
            what = f"{items[first][1]} and {name} share this id"
            findings.add("error", f"repeated_{noun}_id", file, what, "Give each its own id.", f"{noun} {key}")
        elif isinstance(key, int) or re.fullmatch(r"-?\d{1,30}", str(key)):
            index.setdefault(int(key or 0), position)
    rows: NDArray[np.int64] | slice = slice(None)
    if set(map(type, keys)) == {int}:  # sorting beats a million scattered visits to a large dict
        distinct, rows = np.unique(np.array(keys), return_inverse=True)
        keys = distinct.tolist()
    return np.fromiter(map(index.get, keys, repeat(-1)), np.int64, len(keys))[rows]


def _numbers(values: Sequence[Number], width: int, faults: dict[int, str]) -> NDArray[np.float64]:
    try:
        return np.fromiter(values, np.float64, len(values)).reshape(-1, width)
    except ValueError:
        return _each(to_number, values, width, faults).reshape(-1, width)


def _each(
    convert: Callable[[Number], float], values: Sequence[Number], width: int, faults: dict[int, str]
) -> NDArray[np.float64]:
    """Convert each distinct value once, and note the rows, of `width` values, in which one fails."""
    converted = {}
    failed = {}
    for value in set(values):
        try:
            converted[value] = convert(value)
        except ValueError as error:
            converted[value] = np.nan
            failed[value] = str(error)
    if failed:
        faults |= {index // width: failed[value] for index, value in enumerate(values) if value in failed}
    return np.fromiter(map(converted.__getitem__, values), np.float64, len(values))
