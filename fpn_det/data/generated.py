"""A small generated data set in COCO's layout, for trying everything without a download.

Each class is a shape in its own range of hues, so that a tiny model learns it from random weights within a minute.
"""

import colorsys
import json
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.errors import UserError
from fpn_det.files import cache_folder

FOLDER = "shapes-v2"  # a change to the pictures or labels needs a new name, or caches would serve the old ones
SPLITS = {"train": 400, "val": 60}
SHORT_SIDES = (192, 256)
LONG_SIDE = 256
OBJECT_SIDES = (14, 180)

_TURN = np.linspace(0, 2 * np.pi, 64, endpoint=False)
_ARMS = [(1, 0), (2, 0), (2, 1), (3, 1), (3, 2), (2, 2), (2, 3), (1, 3), (1, 2), (0, 2), (0, 1), (1, 1)]
# The outline in the unit square, and the hue.
SHAPES = {
    "circle": (np.stack([np.cos(_TURN), np.sin(_TURN)], 1) / 2 + 0.5, 0.0),
    "square": (np.array([(0, 0), (1, 0), (1, 1), (0, 1)]), 0.6),
    "triangle": (np.array([(0.5, 0), (1, 1), (0, 1)]), 0.14),
    "cross": (np.array(_ARMS) / 3, 0.36),
}

Box = tuple[int, int, int, int]  # x y w h


def generate() -> Path:
    """The data set's folder in the user's cache. It is created atomically on the first call."""
    root = cache_folder() / FOLDER
    if root.exists():
        return root
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            write_shapes(Path(scratch, FOLDER), SPLITS).rename(root)
    except OSError as error:
        if not root.exists():  # else another process was quicker, with the same pictures
            raise UserError(
                f"Cannot write the generated data to {root}: {error.strerror}. "
                "Make room there, or set XDG_CACHE_HOME to a folder that can be written."
            ) from error
    return root


def write_shapes(root: Path, splits: dict[str, int], seed: int = 0) -> Path:
    """Write that many images for each split, with their annotations, and return `root`."""
    (root / "annotations").mkdir(parents=True)
    rng = np.random.default_rng(seed)
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, 1)]
    for split, count in splits.items():
        (root / split).mkdir()
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            pixels, objects = paint_scene(rng)
            name = f"{image_id:04}.jpg"
            _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
            (root / split / name).write_bytes(jpeg.tobytes())
            images.append({"id": image_id, "file_name": name, "height": pixels.shape[0], "width": pixels.shape[1]})
            for label, box in objects:
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
                polygon = (list(SHAPES.values())[label][0] * box[2:] + box[:2]).round(2).ravel().tolist()
                annotations.append(
                    ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "segmentation": [polygon]}
                )
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
    return root


def paint_scene(rng: np.random.Generator) -> tuple[NDArray[np.uint8], list[tuple[int, Box]]]:
    """An RGB image of shapes that do not touch, and the label and box of each."""
    height, width = rng.permutation([int(rng.integers(*SHORT_SIDES, endpoint=True)), LONG_SIDE]).tolist()
    pixels = _background(rng, height, width)
    objects = []
    for box in _place_boxes(rng, height, width):
        label = int(rng.integers(len(SHAPES)))
        outline, hue = list(SHAPES.values())[label]
        colour = colorsys.hsv_to_rgb((hue + rng.uniform(-0.04, 0.04)) % 1, rng.uniform(0.65, 1), rng.uniform(200, 255))
        x, y, w, h = box
        cv2.fillPoly(pixels, [np.rint(outline * (w - 1, h - 1) + (x, y)).astype(np.int32)], colour)
        objects.append((label, box))
    return pixels, objects


def _background(rng: np.random.Generator, height: int, width: int) -> NDArray[np.uint8]:
    """Dull clouds: noise at three scales, faintly tinted."""
    clouds = np.full((height, width, 3), rng.uniform(60, 130), np.float32)
    for cells, contrast in ((4, 16), (16, 9), (64, 5)):
        noise = rng.normal(0, contrast, (cells, cells, 1)) + rng.normal(0, contrast / 3, (cells, cells, 3))
        clouds += cv2.resize(noise.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
    return clouds.clip(0, 255).astype(np.uint8)


def _place_boxes(rng: np.random.Generator, height: int, width: int) -> list[Box]:
    """Place boxes, largest first. Their sizes are spread evenly on a log scale, like the pyramid's levels."""
    low, high = np.log(OBJECT_SIDES)
    sides = np.exp(rng.uniform(low, high, rng.integers(4, 9)))
    taken = np.zeros((height, width), bool)
    boxes = []
    for side in np.sort(sides)[::-1]:
        stretch = rng.uniform(0.87, 1.15)
        w = min(round(side * stretch), OBJECT_SIDES[1])
        h = min(round(side / stretch), OBJECT_SIDES[1])
        for _ in range(20):
            x = int(rng.integers(width - w + 1))
            y = int(rng.integers(height - h + 1))
            if not taken[y : y + h, x : x + w].any():
                taken[max(y - 3, 0) : y + h + 3, max(x - 3, 0) : x + w + 3] = True
                boxes.append((x, y, w, h))
                break
    return boxes
