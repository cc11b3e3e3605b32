"""labelme: one JSON file for each image, which may hold the image too. AnyLabeling writes the same."""

import base64
import math
import re
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path, PureWindowsPath

import msgspec
import numpy as np
from filelock import FileLock

from fpn_det.data.formats.shared import shapes
from fpn_det.data.formats.shared.labelled import LabelledImage, make_draft
from fpn_det.data.formats.shared.pairing import Pair, Pairs, paired_format
from fpn_det.data.formats.shared.png import read_png
from fpn_det.data.read.draft import Draft
from fpn_det.data.read.format import Precedence, Source
from fpn_det.data.read.parsing import MB, Unreadable, peek, read_json, to_side
from fpn_det.data.verify.image_check import short_digest
from fpn_det.data.verify.problems import Findings
from fpn_det.files import atomic_write, cache_folder, writing
from fpn_det.masks.rle import Patch
from fpn_det.progress import track

MAX_BYTES = 512 * MB
IGNORED = "__ignore__"  # the class that labelme's own converters leave out
_SIGNS = re.compile(rb'"(imagePath|imageData|imageHeight|shape_type)"\s*:')
_AREAS = ("rectangle", "oriented_rectangle", "rotation", "polygon", "circle", "mask")


class _Shape(msgspec.Struct):
    label: str | int | None = None
    points: list[list[float | str]] = []
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None  # a PNG file in base64, whose corner is the first point


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_data: str | None = None  # the image's file in base64
    image_height: float | str | None = None
    image_width: float | str | None = None


def find_files(source: Source) -> list[str]:
    """Find labelme's files.

    If there is one, every JSON file named after an image counts, so damaged ones get reported.
    """
    files = source.tree.files(".json")
    if not any(map(_looks_like_labelme, files)):
        return []
    return [file for file in files if source.images.has(file) or _looks_like_labelme(file)]


def _looks_like_labelme(file: str) -> bool:
    return bool(_SIGNS.search(peek(file, 4096)))


def pair_up(source: Source, files: list[str]) -> Pairs:
    return Pairs(source.tree, files, source.images, _name_within)


def _name_within(file: str) -> str:
    try:
        return read_json(file, _File, MAX_BYTES).image_path or ""
    except Unreadable:
        return ""


def read(source: Source, pairs: Sequence[Pair], findings: Findings) -> Draft:
    images = []
    for pair in track(pairs, "Reading labels"):
        image = LabelledImage(pair.name, pair.source, path=pair.image, tried=pair.tried)
        try:
            if pair.label:
                _fill(image, read_json(pair.label, _File, MAX_BYTES))
            else:
                image.leave_out("it has no JSON file")
            images.append(image)
        except Unreadable as error:
            findings.add("error", "unreadable_file", error.path, error.reason, error.cure)
    return make_draft(source.tree.top, images, (), "shape", source.request.masks, findings)


def _fill(image: LabelledImage, content: _File) -> None:
    image.height = to_side(content.image_height)
    image.width = to_side(content.image_width)
    if not image.path:
        image.name += PureWindowsPath(content.image_path or "").suffix or ".png"
        if content.image_data:
            with image.reading("imageData"):
                image.path = _unpack_image(image, base64.b64decode(content.image_data))
    for number, shape in enumerate(content.shapes, 1):
        kind = shape.shape_type or "polygon"
        if kind not in _AREAS:
            image.pass_over(f"shape {number}", kind)
            continue
        with image.reading(f"shape {number}"):
            name = "" if shape.label is None else str(shape.label)
            if name == IGNORED:
                image.report(
                    "note", "ignored_shape", f"its label is {IGNORED}", "These shapes are left out.", f"shape {number}"
                )
            else:
                image.add(number, name, _outline(shape, kind, image), shape.group_id)
    image.join_groups()


def _outline(shape: _Shape, kind: str, image: LabelledImage) -> shapes.Shape:
    if kind == "polygon":
        return shapes.polygon(shape.points)
    points = shapes.as_points(shape.points, 2)
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        return shapes.ellipse(points[0, 0], points[0, 1], radius, radius)
    if kind == "mask":
        pixels = read_png(BytesIO(base64.b64decode(shape.mask or ""))).values != 0
        left, top = map(round, points[0].tolist())
        return shapes.bitmap(Patch(pixels.astype(np.uint8), left, top), image.size)
    if kind == "rectangle":  # dragged from any corner
        return shapes.around(points)
    dx, dy = points[1] - points[0]
    return shapes.around(points)._replace(degrees=math.degrees(math.atan2(dy, dx)))


def _unpack_image(image: LabelledImage, data: bytes) -> str:
    """Write an embedded image to the cache. Its path keeps its name and folder, by which images are grouped."""
    folder = Path(image.file).parent
    home = cache_folder() / "embedded" / short_digest(bytes(folder))
    path = home / folder.name / image.name
    with writing(path):
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".lock"):
            if not (path.is_file() and path.read_bytes() == data):
                with atomic_write(path) as file:
                    file.write(data)
    return str(path)


FORMAT = paired_format("labelme", find_files, pair_up, read, Precedence.TOOL)
