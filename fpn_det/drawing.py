"""Draw bounding boxes and masks on images. Everything is RGB uint8 [H, W, 3]."""

import colorsys
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from fpn_det.masks.rle import Patch

Picture = NDArray[np.uint8]
Colour = tuple[int, int, int]

PAPER = (24, 24, 27)
LONGEST_NAME = 32
TINT = 100  # of 255: how strongly a mask covers the image


def draw_boxes(
    image: Picture,
    boxes: ArrayLike,
    labels: ArrayLike,
    names: Sequence[str] | Mapping[int, str],
    scores: ArrayLike | None = None,
    side: int | None = None,
    masks: Iterable[Patch] | None = None,
) -> Picture:
    """A copy of the image with the boxes on it. `labels` index `names`, and each class keeps its colour.

    With `side`, the image's long side is scaled to that first, so that lines and text are sharp at the size shown.
    `masks` are in the image's own pixels, one for each box.
    """
    canvas = Image.fromarray(shrink(image, 3 * side) if side else image)  # Pillow would first copy all of a huge one
    corners = np.asarray(boxes, float).reshape(-1, 4)
    if side:
        corners = corners * (side / max(image.shape[:2]))
        canvas = _scaled(canvas, side / max(canvas.size))
    corners = corners.clip(0, [canvas.width - 1, canvas.height - 1] * 2)
    classes = np.asarray(labels).tolist()
    suffixes = [""] * len(classes) if scores is None else [f" {score:.2f}" for score in np.asarray(scores).tolist()]
    # Annotation files can hold boxes with a negative size or NaN, which cannot be drawn.
    rows = np.flatnonzero((corners[:, 2:] >= corners[:, :2]).all(1))

    for label, patch in zip(classes, masks or (), strict=False):
        _draw_mask(canvas, patch, max(canvas.size) / max(image.shape[:2]), colour(label))
    pen = ImageDraw.Draw(canvas)
    # Lines and text grow with the picture, but not so much that they hide small objects.
    usual_box = np.median((corners[rows, 2:] - corners[rows, :2]).max(1)) if len(rows) else 0
    extent = min(max(canvas.size), round(12 * usual_box))
    line = max(2, extent // 400)
    for row in rows[::-1]:
        box = corners[row].round()
        pen.rectangle(np.add(box, [-1, -1, 1, 1]).tolist(), outline=PAPER)  # a dark edge, for pale images
        pen.rectangle(box.tolist(), outline=colour(classes[row]), width=line)
    font = _font(max(11, extent // 50))
    taken = np.zeros((canvas.height, canvas.width), bool)
    for row in rows:
        text = _legible(names[classes[row]], classes[row]) + suffixes[row]
        _draw_tag(pen, text, font, colour(classes[row]), corners[row], taken)
    return np.array(canvas)


def sheet(images: Sequence[Picture], side: int = 512, gap: int = 6) -> Picture:
    """A grid of the images, each shrunk if need be so that its long side is at most `side`."""
    tiles = [_scaled(Image.fromarray(image), min(side / max(image.shape[:2]), 1)) for image in images]
    columns = math.ceil(math.sqrt(len(tiles))) or 1
    rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
    widths = [sum(tile.width + gap for tile in row) for row in rows]
    heights = [max(tile.height + gap for tile in row) for row in rows]
    page = Image.new("RGB", (max(widths, default=0) + gap, sum(heights) + gap), PAPER)
    top = gap
    for row, width, height in zip(rows, widths, heights, strict=True):
        left = (page.width + gap - width) // 2
        for tile in row:
            page.paste(tile, (left, top + (height - gap - tile.height) // 2))
            left += tile.width + gap
        top += height
    return np.array(page)


def shrink(image: Picture, side: int) -> Picture:
    """The image with a long side of at most `side`."""
    scale = side / max(image.shape[:2])
    if scale >= 1:
        return image
    size = [max(round(length * scale), 1) for length in image.shape[1::-1]]
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)


def from_jpeg(data: bytes) -> Picture:
    return np.array(Image.open(io.BytesIO(data)))


def to_jpeg(picture: Picture) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=90, subsampling=0)  # subsampling would smear thin lines
    return buffer.getvalue()


def colour(label: int) -> Colour:
    """A class's colour. Hues are a golden angle apart, so that many classes differ, and are light enough for text."""
    red, green, blue = colorsys.hsv_to_rgb((0.52 + label * 0.381966) % 1, 0.55, 255)
    return round(red), round(green), round(blue)


def _draw_mask(canvas: Image.Image, patch: Patch, scale: float, fill: Colour) -> None:
    """Draw a tint, and a solid outline that separates neighbouring objects of one class."""
    x1, y1, x2, y2 = (round(edge * scale) for edge in patch.window)
    if x1 < x2 and y1 < y2:
        inside = patch.pixels * np.uint8(255)
        if scale != 1:
            smooth = cv2.resize(
                inside, (x2 - x1, y2 - y1), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
            )
            inside = (smooth > 127) * np.uint8(255)
        core = cv2.erode(inside, np.ones((3, 3), np.uint8), borderValue=[0]) > 0
        canvas.paste(fill, (x1, y1, x2, y2), Image.fromarray(np.where(core, np.uint8(TINT), inside)))


def _draw_tag(
    pen: ImageDraw.ImageDraw,
    text: str,
    font: ImageFont.FreeTypeFont,
    fill: Colour,
    box: NDArray[np.float64],
    taken: NDArray[np.bool_],
) -> None:
    """Put the text above the box, inside it or below it: wherever no earlier tag is. Failing that, leave it out."""
    width = math.ceil(font.getlength(text)) + 6
    height = sum(font.getmetrics()) + 1
    x1, y1, _, y2 = map(round, box)
    left = max(min(x1, taken.shape[1] - width), 0)
    for top in (y1 - height, y1, y2 + 1):
        place = taken[top : top + height, left : left + width]
        if 0 <= top <= len(taken) - height and not place.any():
            place[:] = True
            pen.rectangle((left, top, left + width - 1, top + height - 1), fill)
            pen.text((left + 3, top), text, "black", font)
            return


@cache
def _legible(name: str, label: int) -> str:
    """The name, or the label's number if the font lacks the name's characters and would draw empty squares."""
    name = " ".join(name.split())
    name = name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"
    missing, *glyphs = (bytes(_font(11).getmask(char)) for char in "\uffff" + name)
    return f"#{label}" if missing in glyphs else name


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """The font that comes with matplotlib, so that pictures are the same on every machine."""
    package = find_spec("matplotlib")  # found, not imported, which would take longer than most pictures
    if not (package and package.origin):
        raise ModuleNotFoundError("matplotlib")
    return ImageFont.truetype(Path(package.origin).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf", size)


def _scaled(image: Image.Image, scale: float) -> Image.Image:
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
