"""Matching the images and classes of a scored COCO data set to those of a split, by their names."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from fpn_det.data.formats.coco_json import own_id
from fpn_det.data.read.draft import ONE_CLASS, clean_name
from fpn_det.data.read.file_index import bare_name, shared_start
from fpn_det.data.read.split_names import canonical, plain_split
from fpn_det.errors import UserError
from fpn_det.records import Split
from fpn_det.schema.data import DataSettings

log = logging.getLogger(__name__)

LEFT_OUT = -1


class Image(msgspec.Struct, gc=False):
    id: int | float | str
    file_name: str
    path: Any = None  # `predict` writes where the image was
    height: Any = None
    width: Any = None


class Category(msgspec.Struct):
    id: int | float | str
    name: str | int


def match_images(images: Sequence[Image], split: Split, file: Path) -> dict[str, int]:
    """The index in the split of each of the file's images, by its id as text.

    Images of one name are told apart by their folders. Those that the split lacks are LEFT_OUT.
    """
    ids = _ids(images, "images", file)
    theirs = [_parts(_full_name(image)) for image in images]
    ours = [_parts(os.fsdecode(path)) for path in split.paths]
    namesakes = defaultdict(list)
    for row, parts in enumerate(theirs):
        namesakes[parts[0]].append(row)

    own_split = canonical(split.name)
    pairs = defaultdict(list)
    for index, parts in enumerate(ours):
        for row in namesakes.get(parts[0], ()):
            # A VOC or YOLO file's name may have another suffix than its image, so the folders count first.
            folders = shared_start(parts[2:], theirs[row][2:])
            named = _split_of(theirs[row])
            if named in (None, own_split, _split_of(parts)):
                pairs[folders, named == own_split, parts[1] == theirs[row][1]].append((row, index))

    matched: dict[int, int] = {}
    for likeness in sorted(pairs, reverse=True):
        taken = set(matched.values())
        free = [(row, index) for row, index in pairs[likeness] if row not in matched and index not in taken]
        rows = Counter(row for row, _ in free)
        indices = Counter(index for _, index in free)
        for row, index in free:
            if rows[row] > 1 or indices[index] > 1:
                raise UserError(
                    f"{file}: {images[row].file_name} is ambiguous, because another image has the same name. "
                    f"Give each file_name with its folders, as the {split.name} split has them."
                )
            _require_same_size(images[row], split, index, file)
            matched[row] = index

    if others := [image.file_name for row, image in enumerate(images) if row not in matched]:
        if not matched:
            raise UserError(
                f"{file}: none of its images, such as {others[0]}, is in the {split.name} split. "
                "Set data.root and data.split to the data that was predicted on."
            )
        log.warning(f"{file}: {len(others):,} images, such as {others[0]}, are not in {split.name}, and are left out.")
    return {own: matched.get(row, LEFT_OUT) for row, own in enumerate(ids)}


def match_categories(categories: Sequence[Category], split: Split, data: DataSettings, file: Path) -> dict[str, int]:
    """The label of each of the file's categories, by its id as text. They are renamed and chosen like the split's."""
    rename = {clean_name(old): clean_name(new) for old, new in data.rename.items()}
    chosen = None if data.classes is None else set(map(clean_name, data.classes))
    judged = {*split.category_labels.values(), *split.objects.labels.tolist()}
    known = {name: label for label, name in enumerate(split.classes.names) if label in judged}
    labels = {}
    unknown = []
    for own, category in zip(_ids(categories, "categories", file), categories, strict=True):
        name = clean_name(str(category.name))
        name = rename.get(name, name)
        if chosen is not None and name not in chosen and name not in known:
            labels[own] = LEFT_OUT
            continue
        labels[own] = known.get(ONE_CLASS if data.one_class else name, LEFT_OUT)
        if labels[own] == LEFT_OUT:
            unknown.append(name)
    cure = "If these are other names for its classes, match them with data.rename."
    if categories and set(labels.values()) == {LEFT_OUT}:
        raise UserError(f"{file}: {split.name} has none of its classes, such as {categories[0].name!r}. {cure}")
    if unknown:
        log.warning(f"{file}: {len(unknown):,} classes, such as {unknown[0]!r}, are not in {split.name}. {cure}")
    return labels


def _ids(items: Sequence[Image] | Sequence[Category], kind: str, file: Path) -> list[str]:
    ids = [str(own_id(item.id)) for item in items]
    for own, times in Counter(ids).most_common(1):
        if times > 1:
            raise UserError(f"{file}: {times} {kind} share the id {own}. Give each its own id.")
    return ids


def _full_name(image: Image) -> str:
    """An image's name with all the folders that the file gives, unless its `path` is stale."""
    if isinstance(image.path, str) and _parts(image.path)[0] == _parts(image.file_name)[0]:
        return image.path
    return image.file_name


def _parts(path: str) -> list[str]:
    """The name without its suffix, the name as it is, and then the folders from the nearest up."""
    *folders, name = re.split(r"[/\\]", unicodedata.normalize("NFC", unquote(path)))
    return [bare_name(name), name, *reversed(folders)]


def _split_of(parts: Sequence[str]) -> str | None:
    """The split that one of the two nearest folders is named for, as in `val/1.jpg` and `val/images/1.jpg`."""
    return next(filter(None, map(plain_split, parts[2:4])), None)


def _require_same_size(image: Image, split: Split, index: int, file: Path) -> None:
    height, width = split.sizes[index].tolist()
    stated = all(isinstance(side, int | float) and side > 0 for side in (image.height, image.width, height, width))
    if stated and (image.height, image.width) != (height, width):
        raise UserError(
            f"{file}: {image.file_name} is {image.width}x{image.height} in this file, but {width}x{height} in "
            f"{split.name}. "
            "Predict on the images that were annotated."
        )
