"""Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in percent of the image's sides."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from fpn_det.data.formats.shared import shapes
from fpn_det.data.formats.shared.labelled import LabelledImage
from fpn_det.data.formats.shared.single_file import Labels, SingleFile
from fpn_det.data.images import IMAGE_SUFFIXES
from fpn_det.data.read.file_index import FileIndex, base_name
from fpn_det.data.read.format import Source
from fpn_det.data.read.parsing import GLIMPSE, MB, Unreadable, peek, read_json, to_number, to_side
from fpn_det.masks.rle import Patch

Region = dict[str, Any]  # its geometry, its labels and its image's size

MAX_BYTES = 2048 * MB
GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle", "sequence", "vertices")
_SIGNS = re.compile(rb'"(from_name|was_cancelled|original_width|lead_time|(rectangle|polygon)labels)"\s*:')
_UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?(?P<stored>(?:[0-9a-f]{8}-)?(?P<original>[^/]+))")


class _Result(msgspec.Struct):
    value: dict[str, Any] = {}
    original_width: float | str | None = None
    original_height: float | str | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] | None = None
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    created_at: str | None = None
    updated_at: str | None = None


class _Task(msgspec.Struct):
    data: dict[str, Any] | None = None  # absent in JSON-MIN
    annotations: list[_Annotation] | None = None


def recognises(file: str) -> bool:
    return peek(file, 64).startswith(b"[") and bool(_SIGNS.search(peek(file, GLIMPSE)))


def parse(file: str, source: Source) -> Labels:
    tasks = read_json(file, list[_Task], MAX_BYTES)
    if not any(task.data for task in tasks):
        tasks = _from_json_min(read_json(file, list[dict[str, Any]], MAX_BYTES))
    return Labels([_read_task(task, number, file) for number, task in enumerate(tasks, 1)])


def _from_json_min(rows: list[dict[str, Any]]) -> list[_Task]:
    """JSON-MIN has a row for each annotation, in which the task's data and the lists of regions lie side by side."""
    by_task = defaultdict(list)
    for number, row in enumerate(rows):
        by_task[str(row.get("id", f"row {number}"))].append(row)
    tasks = []
    for own_rows in by_task.values():
        annotations = []
        for row in own_rows:
            lists = (value for value in row.values() if isinstance(value, list))
            regions = [item for items in lists for item in items if isinstance(item, dict)]
            if regions or row.get("annotation_id"):
                results = [_Result(item, item.get("original_width"), item.get("original_height")) for item in regions]
                annotations.append(_Annotation(results, updated_at=str(row.get("updated_at") or "")))
        tasks.append(_Task(own_rows[0], annotations))
    return tasks


def _read_task(task: _Task, number: int, file: str) -> LabelledImage:
    if not (name := _image_name(task.data or {})):
        raise Unreadable(file, f"the data of task {number} must name exactly one image, or call it `image`")
    image = LabelledImage(name, file)
    annotations = [annotation for annotation in task.annotations or [] if not annotation.was_cancelled]
    if not annotations:
        image.leave_out("its task was skipped" if task.annotations else "its task has no annotation")
        return image
    if len(annotations) > 1:
        action = "The one marked as ground truth is used, or else the one that was changed last."
        image.report("warning", "several_annotations", f"it has {len(annotations)} annotations", action)
    chosen = max(annotations, key=lambda item: (bool(item.ground_truth), item.updated_at or item.created_at or ""))
    _add_regions(image, [result for result in chosen.result or [] if result.value.keys() & GEOMETRY])
    return image


def _image_name(data: dict[str, Any]) -> str | None:
    """The image's path, taken from its URL. Nothing is ever downloaded."""
    paths = {
        key: unquote(re.sub(r"^.*/local-files/?\?d=|^\w+://[^/]*/", "", value.strip()).partition("?")[0])
        for key, value in data.items()
        if isinstance(value, str)
    }
    images = [path for path in paths.values() if PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES]
    return paths.get("image") or (images[0] if len(images) == 1 else None)


def _add_regions(image: LabelledImage, results: list[_Result]) -> None:
    for result in results:
        image.height = image.height or to_side(result.original_height)
        image.width = image.width or to_side(result.original_width)
    image.relative = bool(results) and not (image.height and image.width)  # as annotations that were imported may be

    def geometry(region: Region) -> bytes:
        return msgspec.json.encode([region.get(key) for key in GEOMETRY])

    # A region comes again for each control that applies to it, such as a choice or a text.
    labelled = {geometry(result.value) for result in results if _labels(result.value)}
    for number, result in enumerate(results, 1):
        labels = _labels(result.value)
        if not labels and geometry(result.value) in labelled:
            continue
        record = f"region {number}"
        with image.reading(record):
            if not (shape := _outline(result.value, image)):
                image.pass_over(record, "a point, a line or a track")
                continue
            image.add(number, labels[0] if labels else "", shape)
            if len(labels) > 1:
                image.report(
                    "warning", "several_labels", f"it is labelled {' and '.join(labels)}", "The first is used.", record
                )


def _labels(region: Region) -> list[str]:
    lists = (value for key, value in region.items() if key.endswith("labels") and isinstance(value, list))
    return [str(label) for labels in lists for label in labels]


def _outline(region: Region, image: LabelledImage) -> shapes.Shape | None:
    width, height = (1, 1) if image.relative else (image.width, image.height)

    def pair(across: str, down: str) -> tuple[float, float]:
        return _number(region, across) * width / 100, _number(region, down) * height / 100

    if "rle" in region:
        return shapes.bitmap(_decode_brush(region["rle"], image.size), image.size)
    if "points" in region:
        return shapes.polygon(shapes.as_points(region["points"], 3) * (width, height) / 100)
    degrees = to_number(str(region.get("rotation") or 0))
    if degrees and image.relative:
        raise ValueError("it is rotated, but has no original_width and original_height")
    x, y = pair("x", "y")
    if "radiusX" in region:
        return shapes.ellipse(x, y, *pair("radiusX", "radiusY"), degrees)
    if "height" in region:
        box_width, box_height = pair("width", "height")
        return shapes.rectangle(x, y, x + box_width, y + box_height, degrees, pivot=(x, y))
    return None


def _number(region: Region, key: str) -> float:
    if not isinstance(value := region.get(key), int | float | str):
        raise ValueError(f"its {key} is not a number")
    return to_number(value)


def _decode_brush(rle: Any, size: tuple[int, int]) -> Patch:
    """Decode a brush mask: a bit stream of runs of RGBA bytes, with the mask in the alpha channel."""
    shapes.check_mask_size(size)
    damaged = ValueError(f"its brush mask is damaged, or does not have the image's size of {size[1]}×{size[0]}")
    if not isinstance(rle, list) or not all(isinstance(byte, int) and 0 <= byte < 256 for byte in rle):
        raise damaged
    bits = "".join(map("{:08b}".format, rle))
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise damaged
        return int(bits[position - count : position], 2)

    total = take(32)
    value_bits = take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1] or value_bits > 8:
        raise damaged
    alpha = np.zeros(total // 4, np.uint8)
    start = 0
    while start < total:
        repeats = take(1)
        end = start + 1 + take(length_bits[take(2)])
        if repeats:
            alpha[start // 4 : end // 4] = take(value_bits)
        else:
            values = [take(value_bits) for _ in range(end - start)]
            alpha[start // 4 : end // 4] = values[3 - start % 4 :: 4]
        start = end
    return Patch((alpha > alpha.max() // 2).astype(np.uint8).reshape(size))  # the strokes' edges are smoothed


def local_names(names: list[str], images: FileIndex) -> list[str]:
    """Map uploads, stored as `1a2b3c4d-my_cat.jpg`, to local files: that copy, or the user's own `my cat.jpg`."""
    own_names = defaultdict(set)
    for files in images.folders.values():
        for name in map(base_name, files):
            own_names[re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))].add(name)

    def local(name: str) -> str:
        if not (upload := _UPLOAD.fullmatch(name)):
            return name
        if images.has(upload["stored"]):
            return upload["stored"]
        candidates = own_names.get(upload["original"], set())
        return min(candidates) if len(candidates) == 1 else upload["original"]

    return list(map(local, names))


FORMAT = SingleFile("Label Studio", (".json",), "region", recognises, parse, local_names).as_format()
