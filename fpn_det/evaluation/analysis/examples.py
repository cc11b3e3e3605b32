"""The worst mistakes of each kind, each with the part of its image that shows it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fpn_det.data.images import read_image
from fpn_det.drawing import Picture, to_jpeg
from fpn_det.errors import UserError
from fpn_det.evaluation.analysis.mistakes import ERRORS, NEAR_IOU, NONE
from fpn_det.evaluation.analysis.report import Report
from fpn_det.evaluation.analysis.stages import TITLES, Stage
from fpn_det.geometry.boxes import Boxes, overlaps, shared_area
from fpn_det.geometry.pairs import Rows, places
from fpn_det.masks.outlines import outlines
from fpn_det.masks.rle import decode
from fpn_det.records import Record, Rles
from fpn_det.schema.input import InputSettings

COUNT, FROM_ONE_IMAGE = 8, 2
ASPECT = np.array([4, 3])
CONTEXT, NARROWEST = 2.2, 120  # a view is this many times its boxes, and at least this many pixels wide
LONGEST_SIDE, MOST_NEIGHBOURS = 400, 60
SUSPECTS = "suspects"

Box = list[float]  # x1 y1 x2 y2


@dataclass
class Example:
    record: Record
    title: str
    detail: str
    boxes: dict[str, Box]  # the label is `truth`, the detection `found`, and one that has the object already `first`
    masks: dict[str, str]  # of `truth` and `found`, as SVG paths, which are empty where there is no mask
    view: Box
    neighbours: list[Box]  # the other labels in view
    jpeg: bytes | None = None
    covers: Box | None = None  # the part of the view that the picture fills


def pick_examples(report: Report) -> dict[str, list[Example]]:
    """Examples by kind of error, and under SUSPECTS.

    The most confident detections and the largest missed objects come first.
    """
    mistakes, split = report.mistakes, report.split
    found = mistakes.matches.found
    is_missed = mistakes.detections == NONE
    images = np.zeros(len(is_missed), int)
    badness = np.zeros(len(is_missed))
    missed = mistakes.objects[is_missed]
    detected = mistakes.detections[~is_missed]
    images[is_missed] = split.owners[missed]
    badness[is_missed] = split.objects.areas[missed]
    images[~is_missed] = found.images[detected]
    badness[~is_missed] = found.scores[detected]

    def worst(rows: Rows) -> Rows:
        rows = rows[(-badness[rows]).argsort(kind="stable")]
        return rows[np.sort((places(images[rows]) >= FROM_ONE_IMAGE).argsort(kind="stable")[:COUNT])]

    chosen = {SUSPECTS: worst(mistakes.suspects)}
    for error in ERRORS:
        chosen[error.key] = worst(np.setdiff1d(np.flatnonzero(mistakes.outcomes == error), chosen[SUSPECTS]))
    examples = {key: [describe(report, row, images[row]) for row in rows] for key, rows in chosen.items()}
    add_pictures((example for group in examples.values() for example in group), report.reading)
    return examples


def add_pictures(examples: Iterable[Example], reading: InputSettings) -> None:
    by_file = defaultdict(list)
    for example in examples:
        by_file[example.record.path].append(example)
    for group in by_file.values():
        if (pixels := _read(group[0].record, reading)) is not None:
            for example in group:
                _cut_out(pixels, example)


def describe(report: Report, row: int, image: int) -> Example:
    """Describe one row of the report's mistakes. Its picture is added later."""
    mistakes = report.mistakes
    split = report.split
    names = report.split.classes.names
    found = mistakes.matches.found
    truth = split.objects
    record = split[image]
    target = mistakes.objects[row]
    detection = mistakes.detections[row]
    boxes = {}
    if detection == NONE:
        title = names[truth.labels[target]]
        detail = TITLES[Stage(report.lost.stages[target])]
    else:
        title = names[found.labels[detection]]
        detail = f"score {found.scores[detection]:.2f}"
        iou = overlaps(found.boxes[[detection]], record.objects.boxes)[0] * ~record.objects.crowd
        if target == NONE and iou.max(initial=0) >= NEAR_IOU:  # it has no object of its own, but lies on one
            target = split.starts[image] + iou.argmax()
            for first in mistakes.detections[(mistakes.objects == target) & (mistakes.detections != NONE)]:
                boxes["first"] = found.boxes[first]
        boxes["found"] = found.boxes[detection]
        if target != NONE:
            detail += f", IoU {np.floor(iou[target - split.starts[image]] * 100) / 100:.2f}"
            if truth.labels[target] != found.labels[detection]:
                title = f"{names[truth.labels[target]]} as {title}"
    if target != NONE:
        boxes = {"truth": truth.boxes[target], **boxes}
    view = _view(np.vstack(list(boxes.values())), record)
    labels = record.objects.boxes
    neighbours = labels[shared_area(labels, view) > 0][:MOST_NEIGHBOURS].tolist()
    masks = {"truth": _path(truth.masks, target, record), "found": _path(found.rles, detection, record)}
    corners = {role: box.tolist() for role, box in boxes.items()}
    return Example(record, title, detail, corners, masks, view.tolist(), neighbours)


def _path(masks: Rles | None, row: int, record: Record) -> str:
    if masks is None or row == NONE:
        return ""
    [rle] = masks[row : row + 1]
    return "".join(f"M{' '.join(map(str, part.ravel().tolist()))}Z" for part in outlines(decode(rle, record.height)))


def _view(boxes: Boxes, record: Record) -> Boxes:
    """A window around the boxes that stays inside the image as far as possible."""
    extent = np.array([record.width, record.height])
    low = boxes[:, :2].min(0)
    high = boxes[:, 2:].max(0)
    wanted = np.minimum(np.maximum((high - low) * CONTEXT, ASPECT * NARROWEST / ASPECT[0]), extent)
    size = ASPECT * (wanted / ASPECT).max()
    start = np.where(size < extent, np.clip((low + high - size) / 2, 0, extent - size), (extent - size) / 2)
    return np.hstack([start, start + size])


def _read(record: Record, settings: InputSettings) -> Picture | None:
    """The images behind a results file are unchecked: they may be missing, rotated, or other images of that name."""
    if record.read:
        return record.read()
    for ignore_exif in record.ignore_exif, not record.ignore_exif:
        try:
            pixels = read_image(record.path, ignore_exif, settings=settings)
        except UserError:
            return None
        if pixels.shape[:2] == (record.height, record.width):
            return pixels
    return None


def _cut_out(pixels: Picture, example: Example) -> None:
    outward = np.r_[np.floor(example.view[:2]), np.ceil(example.view[2:])]
    x1, y1, x2, y2 = example.covers = outward.clip(0, pixels.shape[1::-1] * 2).astype(int).tolist()
    part = Image.fromarray(pixels[y1:y2, x1:x2])
    part.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    example.jpeg = to_jpeg(np.asarray(part))
