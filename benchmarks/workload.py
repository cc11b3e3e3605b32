"""The files that both sides of a row work on: generated images and labels, and one set of weights."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.rows import Row
from fpn_det.records import Split
from fpn_det.schema import Settings

RESULTS_PER_IMAGE = 100
CORNERS = 24  # of an object's outline

Turn = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    row: Row
    settings: Settings
    folder: Path
    device: str
    classes: int

    def annotations(self, split: str) -> Path:
        return self.folder / "annotations" / f"instances_{split}.json"

    def images(self, split: str) -> list[Path]:
        return sorted((self.folder / split).iterdir())

    def write_split(self, split: str, count: int) -> None:
        """COCO's layout. For `score` there are no images, but a results file."""
        rng = np.random.default_rng(list(split.encode()))
        height, width = self.row.size
        (self.folder / split).mkdir(exist_ok=True)
        images, objects, results = [], [], []
        for image in range(1, count + 1):
            images.append({"id": image, "file_name": f"{image:06}.jpg", "height": height, "width": width})
            boxes = self._boxes(rng, self.row.objects)
            labels = rng.integers(self.classes, size=self.row.objects)
            outlines = {"segmentation": _ellipses(boxes)} if self.settings.model.has_masks else {}
            objects += _records(image, boxes, labels, area=boxes[:, 2] * boxes[:, 3], **outlines)
            if self.row.task == "score":
                # Half of the detections lie near an object, and the others anywhere.
                near = rng.integers(len(boxes), size=RESULTS_PER_IMAGE // 2)
                loose = boxes[near] + rng.normal(0, 0.1, (len(near), 4)) * np.tile(boxes[near, 2:], 2)
                guesses = np.r_[labels[near], rng.integers(self.classes, size=len(near))]
                found = np.r_[loose, self._boxes(rng, len(near))].round(2)
                results += _records(image, found, guesses, score=rng.random(len(found)).round(4))
            else:
                self._paint(rng, boxes).save(self.folder / split / f"{image:06}.jpg", quality=90)
        self._write_annotations(split, images, objects)
        (self.folder / "results.json").write_text(json.dumps(results))

    def copy_split(self, name: str, split: Split) -> None:
        """Real data in COCO's format. The images stay where they are."""
        images, objects = [], []
        for image in range(len(split)):
            record = split[image]
            corners, labels = record.targets()
            boxes = np.c_[corners[:, :2], corners[:, 2:] - corners[:, :2]]
            images.append({"id": image, "file_name": str(record.path), "height": record.height, "width": record.width})
            objects += _records(image, boxes, labels, area=boxes[:, 2] * boxes[:, 3])
        self._write_annotations(name, images, objects)

    def _write_annotations(self, split: str, images: list[Any], objects: list[Any]) -> None:
        self.annotations(split).parent.mkdir(exist_ok=True)
        content = {
            "info": {},
            "images": images,
            "annotations": [{"id": number, "iscrowd": 0, **thing} for number, thing in enumerate(objects, 1)],
            "categories": [{"id": label + 1, "name": str(label)} for label in range(self.classes)],
        }
        self.annotations(split).write_text(json.dumps(content))

    def _boxes(self, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
        """x y w h, with sides spread evenly in the logarithm, and smaller in a crowd."""
        extent = np.array(self.row.size[::-1])
        largest = extent.min() * min(0.7, 2 / count**0.5)
        sides = np.exp(rng.uniform(np.log(10), np.log(max(largest, 12)), (count, 1))) * rng.uniform(
            0.7, 1.3, (count, 2)
        )
        return np.c_[rng.random((count, 2)) * (extent - sides), sides].round(2)

    def _paint(self, rng: np.random.Generator, boxes: NDArray[np.float64]) -> Image.Image:
        height, width = self.row.size
        picture = Image.fromarray(rng.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8)).resize(
            (width, height)
        )
        for x, y, w, h in boxes.astype(int).tolist():
            picture.paste(tuple(rng.integers(256, size=3).tolist()), (x, y, x + w, y + h))
        return picture


def run_python(*arguments: object) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # this package is not installed
    subprocess.run([sys.executable, *map(str, arguments)], check=True, env=environment)


def _ellipses(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each x y w h box, a list of one polygon that touches its sides."""
    angles = np.linspace(0, 2 * np.pi, CORNERS, endpoint=False)
    shares = (1 + np.c_[np.cos(angles), np.sin(angles)]) / 2
    return (boxes[:, None, :2] + shares * boxes[:, None, 2:]).reshape(len(boxes), 1, -1).round(2)


def _records(image: int, boxes: NDArray[Any], labels: NDArray[Any], **columns: NDArray[Any]) -> list[dict[str, Any]]:
    columns |= {"bbox": boxes, "category_id": labels + 1}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{"image_id": image, **dict(zip(columns, row, strict=True))} for row in rows]
