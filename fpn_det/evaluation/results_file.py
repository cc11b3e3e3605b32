"""COCO results: a list of detections under the data set's own ids, or a data set whose annotations have scores."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.formats.coco_json import own_id
from fpn_det.data.read.parsing import GLIMPSE, Unreadable, peek, read_json, to_number
from fpn_det.errors import UserError
from fpn_det.evaluation.by_name import Category, Image, match_categories, match_images
from fpn_det.geometry.boxes import Boxes, overlaps, to_xywh
from fpn_det.inference.instances import SplitInstances
from fpn_det.masks.rle import NO_MASK, encode
from fpn_det.masks.segmentation import Rle, enclosing_box, to_rle
from fpn_det.records import Id, Rles, Split
from fpn_det.schema.data import DataSettings

log = logging.getLogger(__name__)

LARGEST_COORDINATE = 10**9
SUREST, ENOUGH = 1000, 10  # detections to compare with the labels, and those that must lie on an object

Key = int | float | str
Number = float | str | None  # wider than what is valid, so that our own message can name the bad detection


class CocoResult(msgspec.Struct, gc=False):
    """One detection as the file holds it."""

    image_id: Key
    category_id: Key
    bbox: tuple[Number, Number, Number, Number]  # x y w h
    score: Number


class CocoMaskResult(msgspec.Struct, gc=False):
    image_id: Key
    category_id: Key
    score: Number
    bbox: tuple[Number, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class ScoredDataset[Result: (CocoResult, CocoMaskResult)](msgspec.Struct):
    """A data set with scores, as `predict` writes it. Its ids are unrelated to those of the labels."""

    images: list[Image]
    categories: list[Category]
    annotations: list[Result]


def holds_masks(path: Path) -> bool:
    """Whether a file has masks, judged from its two ends, so that the data set's masks are read only if needed."""
    return re.search(rb'"segmentation"\s*:\s*[{[][\s[]*["\d-]', peek(str(path), GLIMPSE)) is not None


def encode_results(predictions: SplitInstances, split: Split) -> bytes:
    """Encode as COCO results. Nothing is rounded, so evaluating the file gives the same metrics."""
    image_ids = _image_ids(split)
    images = [image_ids[index] for index in predictions.images.tolist()]
    categories = [split.classes.ids[label] for label in predictions.labels.tolist()]
    boxes = zip(*to_xywh(predictions.boxes).T.tolist(), strict=True)  # as lists, they would busy the garbage collector
    if predictions.rles is None:
        return msgspec.json.encode(list(map(CocoResult, images, categories, boxes, predictions.scores.tolist())))
    sizes = split.sizes[predictions.images].tolist()
    rles = (Rle(size, rle.decode()) for size, rle in zip(sizes, predictions.rles, strict=True))
    masks = map(msgspec.Raw, map(msgspec.json.encode, rles))
    return msgspec.json.encode(list(map(CocoMaskResult, images, categories, predictions.scores.tolist(), boxes, masks)))


def read_results(path: Path, split: Split, data: DataSettings | None = None) -> SplitInstances:
    """`data` says how the split's classes were renamed and chosen, for a file that gives classes by name."""
    with_masks = holds_masks(path)
    shape: Any = (
        list[CocoMaskResult] | ScoredDataset[CocoMaskResult]
        if with_masks
        else list[CocoResult] | ScoredDataset[CocoResult]
    )
    try:
        content = read_json(path, shape)
    except Unreadable as error:
        example = '[{"image_id": 1, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}, ...]'
        raise UserError(
            f"{path}: {error.reason}. Give a COCO results file, {example}, "
            "or a COCO data set whose annotations have scores."
        ) from None

    rows: list[Any]
    if isinstance(content, ScoredDataset):
        rows = content.annotations
        known_images = match_images(content.images, split, path)
        known_labels = match_categories(content.categories, split, data or DataSettings(), path)
        owner = "the file"
        cure = "List it among the file's images or categories."
    else:
        rows = content
        known_images = {str(own): index for index, own in enumerate(_image_ids(split))}
        known_labels = split.category_labels
        owner = f"the {split.name} split"
        cure = (
            "Write the results with the data set's own ids, or set data.root and data.split to the data that they "
            "are for."
        )
    images = _look_up([row.image_id for row in rows], known_images, f"{path}: {owner} has no image_id", cure)
    labels = _look_up([row.category_id for row in rows], known_labels, f"{path}: {owner} has no category_id", cure)
    if not (in_split := images >= 0).all():
        rows = list(compress(rows, in_split))
        images = images[in_split]
        labels = labels[in_split]

    masks = _read_masks(rows, split.sizes[images], path) if with_masks else None
    boxes = _numbers(list(chain.from_iterable(row.bbox for row in rows))).reshape(-1, 4)
    scores = _numbers([row.score for row in rows])
    sound = (np.abs(boxes) < LARGEST_COORDINATE).all(1) & np.isfinite(scores) & (boxes[:, 2:] >= 0).all(1)
    if len(bad := np.flatnonzero(~sound)):
        raise UserError(
            f"{path}: {len(bad):,} of {len(rows):,} detections cannot be scored. The first is at index {bad[0]}: "
            f"{msgspec.json.encode(rows[bad[0]])[:300].decode(errors='replace')}. "
            "Every value must be a finite number. A bbox's values must be below a billion, and its width and height "
            "must not be negative."
        )
    boxes[:, 2:] += boxes[:, :2]
    _warn_of_other_coordinates(boxes, split.sizes[images, ::-1], path)
    _warn_of_partial_results(images, split, path)
    kept = SplitInstances(boxes, scores, labels, images=images, rles=masks)[
        labels >= 0
    ]  # less what data.classes leaves out
    _warn_of_other_numbering(kept, split, path)
    return kept


def _read_masks(rows: list[CocoMaskResult], sizes: NDArray[np.int64], path: Path) -> Rles:
    """Read the masks, and give each row that has no bbox the bounding box of its mask."""
    rles = []
    absent = 0
    for index, (row, (height, width)) in enumerate(zip(rows, sizes.tolist(), strict=True)):
        try:
            rle = to_rle(row.segmentation, (height, width))
            row.bbox = row.bbox or enclosing_box(row.segmentation) or (0, 0, 0, 0)
            if len(row.bbox) != 4:
                raise ValueError("its bbox is not four numbers")
        except ValueError as error:
            cure = "Give masks as COCO's RLE or as polygons, in the pixels of the annotated image."
            raise UserError(f"{path}: the detection at index {index} cannot be scored: {error}. {cure}") from None
        rles.append(rle or encode(NO_MASK, height, width))
        absent += not rle
    if absent:
        log.warning(f"{path}: {absent:,} of {len(rows):,} detections have no mask, and count as empty masks.")
    return Rles.of(rles)


def _image_ids(split: Split) -> list[Id]:
    """The split's image ids, made valid for JSON. An id may be a file name that is not UTF-8."""
    return [
        own.encode(errors="backslashreplace").decode() if isinstance(own, str) else own for own in split.ids.tolist()
    ]


def _look_up(keys: Sequence[Key], known: Mapping[str, int], fault: str, cure: str) -> NDArray[np.int64]:
    """1, 1.0 and "1" are one id. So are 5 and "000005", as other tools write a VOC name, where that is unambiguous."""
    spellings = defaultdict(list)
    for own, index in known.items():
        spellings[own.lstrip("0") if own.isdecimal() else own].append(index)
    table = {}
    unknown = []
    for key in dict.fromkeys(keys):
        text = str(own_id(key))
        matches = [known[text]] if text in known else spellings[text.lstrip("0")] if text.isdecimal() else []
        if len(matches) == 1:
            table[key] = matches[0]
        else:
            unknown.append(repr(key))
    if unknown:
        raise UserError(
            f"{fault} {_some(unknown)} (first at index "
            f"{next(i for i, key in enumerate(keys) if key not in table)}); it has {_some(list(known))}. {cure}"
        )
    return np.fromiter(map(table.__getitem__, keys), np.int64, len(keys))


def _some(items: Sequence[str]) -> str:
    return ", ".join(item[:60] for item in items[:5]) + (f" and {len(items) - 5:,} more" if len(items) > 5 else "")


def _numbers(values: Sequence[Number]) -> NDArray[np.float64]:
    """NaN for what is not a number."""
    try:
        return np.array(values, np.float64)
    except ValueError:
        return np.array([_number(value) for value in values])


def _number(value: Number) -> float:
    try:
        return to_number(value)
    except ValueError:
        return np.nan


def _warn_of_other_coordinates(boxes: Boxes, extents: NDArray[np.int64], path: Path) -> None:
    """Warn of corners or normalised values instead of x y w h, which would otherwise look like a poor detector."""
    overhanging = ((boxes[:, 2:] > 1.1 * extents) & (extents > 0)).any(1)
    if overhanging.sum() > len(boxes) / 5:
        clue = f"{overhanging.mean():.0%} of the boxes reach far outside their images"
    elif len(boxes) and boxes.max() <= 2:
        clue = "no box reaches beyond 2 pixels"
    else:
        return
    log.warning("%s: %s. A bbox must be [x, y, width, height], in the pixels of the annotated image.", path, clue)


def _warn_of_partial_results(images: NDArray[np.int64], split: Split, path: Path) -> None:
    """Warn of results for only some of the images, which would otherwise look like a poor detector."""
    labelled = np.unique(split.owners)
    if len(images) and (missing := np.isin(labelled, images, invert=True).sum()) > len(labelled) / 4:
        log.warning(
            f"{path} has no detection on {missing:,} of the {len(labelled):,} labelled images, whose objects count "
            "as missed. If the detector ran on only some images, set data.root to annotations of only those."
        )


def _warn_of_other_numbering(predictions: SplitInstances, split: Split, path: Path) -> None:
    """Warn of class ids that are shifted by one or in another order, which would look like a poor detector."""
    placed = right = 0
    for row in np.argsort(-predictions.scores)[:SUREST].tolist():
        objects = split[predictions.images[row]].objects
        beneath = objects.labels[overlaps(predictions.boxes[row, None], objects.boxes)[0] >= 0.5]
        placed += len(beneath) > 0
        right += predictions.labels[row] in beneath
    if placed >= ENOUGH and right < placed / 4:
        ids = [f"{own} is {name!r}" for own, name in zip(split.classes.ids, split.classes.names, strict=True)]
        log.warning(
            f"{path}: of the {placed:,} most confident detections that overlap an object, only {right:,} have its "
            "class. "
            f"Check that category_id follows the data set, where {_some(ids)}."
        )
