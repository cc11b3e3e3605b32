"""Small COCO data sets, written by the tests."""

import json

import numpy as np
from PIL import Image


class CocoSet:
    def __init__(self, root, names=("cat", "dog")):
        self.root, self.random = root, np.random.default_rng(0)
        categories = [{"id": index + 1, "name": name} for index, name in enumerate(names)]
        self.splits = {
            name: {"images": [], "annotations": [], "categories": [*categories]} for name in ("train", "val")
        }

    def add(self, split, name, boxes=((20, 20, 60, 50),), size=(160, 120), **fields):
        """Write an image and record its [x, y, w, h] boxes. Returns its path."""
        path = self.root / split / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(self.random.integers(0, 256, (6, 8, 3), np.uint8)).resize(size).save(path)
        images, annotations = self.splits[split]["images"], self.splits[split]["annotations"]
        images.append({"id": len(images) + 1, "file_name": name, "width": size[0], "height": size[1]})
        for box in boxes:
            annotation = {"id": len(annotations) + 1, "image_id": len(images), "category_id": 1, "bbox": list(box)}
            annotations.append(annotation | fields)
        return path

    def fill(self):
        """A sound image of each class in each split."""
        for split, content in self.splits.items():
            for category in content["categories"]:
                self.add(split, f"{split}{category['id']}.jpg", category_id=category["id"])
        return self

    def write(self):
        (self.root / "annotations").mkdir(exist_ok=True)
        for split, content in self.splits.items():
            (self.root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
        return self.root
