"""A small trained model and its data. boxes.pt.xz is step 100 of a run of 104, as release 0.1.0 writes it."""

import json
from pathlib import Path

import cv2
import numpy as np

STORED = Path(__file__).with_name("boxes.pt.xz")


def write_boxes(root):
    """Red and green boxes on grey, in an image format that has only one way to be written."""
    (root / "annotations").mkdir(parents=True)
    for split, numbers in {"train": range(6), "val": range(6, 8)}.items():
        (root / split).mkdir()
        images, annotations = [], []
        for n in numbers:
            pixels, x, y, side = np.full((64, 96, 3), 110, np.uint8), 4 + 7 * n, 2 + 11 * n % 30, 20 + n
            pixels[y : y + side, x : x + side] = (0, 255, 0) if n % 2 else (0, 0, 255)
            cv2.imwrite(str(root / split / f"{n}.bmp"), pixels)
            images.append({"id": n, "file_name": f"{n}.bmp", "height": 64, "width": 96})
            annotations.append({"id": n, "image_id": n, "category_id": 3 + n % 2, "bbox": [x, y, side, side]})
        categories = [{"id": 3, "name": "red"}, {"id": 4, "name": "grün"}]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(document))
    return root
