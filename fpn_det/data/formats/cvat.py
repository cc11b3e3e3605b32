"""CVAT's own XML: "CVAT for images" and "CVAT for video"."""

import re

import numpy as np

from fpn_det.data.formats.shared import shapes
from fpn_det.data.formats.shared.labelled import LabelledImage
from fpn_det.data.formats.shared.single_file import Labels, SingleFile
from fpn_det.data.read.draft import clean_name
from fpn_det.data.read.file_index import FileIndex
from fpn_det.data.read.format import Source
from fpn_det.data.read.parsing import MB, Element, Unreadable, peek, read_xml, to_number, to_side
from fpn_det.data.read.split_names import named_split
from fpn_det.masks.rle import Patch

MAX_BYTES = 512 * MB
MAX_FRAMES = 10_000_000
_AREAS = ("box", "polygon", "ellipse", "mask")
_EXPORT_IMAGES = 'Export as "CVAT for images", with "Save images" on.'
_LABELS_OF_AREAS = ("any", "rectangle", "polygon", "ellipse", "mask")


def recognises(file: str) -> bool:
    return bool(re.search(rb"<annotations[\s>]", peek(file, 4096)))


def parse(file: str, source: Source) -> Labels:
    root = read_xml(file, MAX_BYTES)
    images = [_read_image(element, file) for element in root.iterchildren("image")]
    if root.find("track") is not None:
        images += _read_tracks(root, file, source.images)
    for image in images:
        image.join_groups()
    classes = [
        clean_name(label.findtext("name", ""))
        for label in root.iterfind("meta/*/labels/label")
        if label.findtext("type", "any") in _LABELS_OF_AREAS and not label.findtext("parent")
    ]
    return Labels(images, classes)


def _read_image(element: Element, file: str) -> LabelledImage:
    if not (name := element.get("name", "").strip()):
        raise Unreadable(file, f"the <image> on line {element.sourceline} has no name")
    subset = element.get("subset", "")  # of a project, whose export has a folder of images for each
    image = LabelledImage(f"{subset}/{name}" if subset else name, file, split=named_split(subset))
    image.height = to_side(element.get("height"))
    image.width = to_side(element.get("width"))
    for shape in element:
        if shape.tag != "tag":
            _add_shape(image, shape, shape)
    return image


def _read_tracks(root: Element, file: str, files: FileIndex) -> list[LabelledImage]:
    """Read video tracks. CVAT writes a track's shape for every frame, so no interpolation is needed."""
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise Unreadable(
            file, "its tracks belong to several videos, and do not name the files of their frames", _EXPORT_IMAGES
        )
    height = to_side(root.findtext("meta//original_size/height"))
    width = to_side(root.findtext("meta//original_size/width"))
    first = to_side(root.findtext("meta//start_frame"))
    last = to_side(root.findtext("meta//stop_frame")) or to_side(root.findtext("meta//size")) - 1
    if last - first >= MAX_FRAMES:
        raise Unreadable(file, f"it exceeds the limit of {MAX_FRAMES:,} frames")

    def blank(number: int) -> LabelledImage:
        return LabelledImage(f"frame_{number:06}", file, height, width)

    # Frames that were skipped or deleted have no image. The others count, with or without objects.
    frames = {number: blank(number) for number in range(first, last + 1) if files.has(f"frame_{number:06}")}
    for track in root.iterchildren("track"):
        for shape in track.iterfind("*[@frame]"):
            if not re.fullmatch(r"\d{1,9}", shape.get("frame", "")):
                raise Unreadable(file, f"the frame on line {shape.sourceline} is not a whole number")
            if shape.get("outside") != "1":
                number = int(shape.get("frame", ""))
                _add_shape(frames.setdefault(number, blank(number)), shape, track)
    if not any(files.has(frame.name) for frame in frames.values()):
        reason = "its tracks need the frames as images, such as frame_000000.png, and none was found"
        raise Unreadable(file, reason, _EXPORT_IMAGES)
    return [frames[number] for number in sorted(frames)]


def _add_shape(image: LabelledImage, shape: Element, owner: Element) -> None:
    """The `owner` has the label and the group: the shape itself, or its track."""
    line = shape.sourceline or 0
    if shape.tag not in _AREAS:
        image.pass_over(f"line {line}", str(shape.tag))
        return
    group = owner.get("group_id", "0")
    with image.reading(f"line {line}"):
        image.add(line, owner.get("label", ""), _outline(shape, image), None if group == "0" else group)


def _outline(shape: Element, image: LabelledImage) -> shapes.Shape:
    def numbers(*names: str) -> list[float]:
        return [to_number(shape.get(name)) for name in names]

    degrees = to_number(shape.get("rotation", 0))
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return shapes.rectangle(x1, y1, x2, y2, degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return shapes.ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "polygon":
        return shapes.polygon([point.split(",") for point in shape.get("points", "").split(";")])
    left, top, width, height = (int(shape.get(name, "")) for name in ("left", "top", "width", "height"))
    shapes.check_mask_size((height, width))
    runs = [int(run) for run in shape.get("rle", "").split(",")]  # row by row, and the first is of zeros
    if min(runs) < 0 or sum(runs) != height * width:
        raise ValueError(f"the run lengths of its mask do not add up to its size of {width}×{height}")
    pixels = (np.arange(len(runs)) % 2).astype(np.uint8).repeat(runs).reshape(height, width)
    return shapes.bitmap(Patch(pixels, left, top), image.size)


FORMAT = SingleFile("CVAT", (".xml",), "line", recognises, parse).as_format()
