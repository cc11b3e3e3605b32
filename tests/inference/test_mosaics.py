"""Tiling against the same real images taken one by one. Run with -s for the figures.

FPN_DET_TEST_MODELS names a folder with bccd.pt and aquarium.pt, each the best.pt of `train laptop`.
"""

import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest

import fpn_det
from fpn_det.data.dataset import open_dataset
from fpn_det.data.images import read_image
from fpn_det.metrics.boxes import to_xywh
from fpn_det.schema.data import DataSettings

SIDE = 4000


def write_sheets(root, records, names, height, width):
    """Paste records of one size, edge to edge, on grey sheets of this size, as a COCO data set."""
    root.mkdir(parents=True)
    rows, columns = height // records[0].height, width // records[0].width
    images, annotations = [], []
    for number, start in enumerate(range(0, len(records), rows * columns)):
        sheet = np.full((height, width, 3), 128, np.uint8)
        for place, record in enumerate(records[start : start + rows * columns]):
            y, x = place // columns * record.height, place % columns * record.width
            sheet[y : y + record.height, x : x + record.width] = read_image(record.path)[..., ::-1]
            boxes, labels = record.teachable()
            for box, label in zip(to_xywh(boxes + np.array([x, y] * 2)).tolist(), labels.tolist(), strict=True):
                annotations.append({"id": len(annotations), "image_id": number, "category_id": label, "bbox": box})
        cv2.imwrite(str(root / f"{number}.bmp"), sheet)
        images.append({"id": number, "file_name": f"{number}.bmp", "height": height, "width": width})
    categories = [{"id": label, "name": name} for label, name in enumerate(names)]
    (root / "val.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return root


@pytest.mark.long
@pytest.mark.parametrize(("name", "height", "width"), [("bccd", 480, 640), ("aquarium", 512, 384)])
def test_tiles_of_a_mosaic_score_within_3_ap_of_its_images(real_data, tmp_path, name, height, width):
    if not (models := os.environ.get("FPN_DET_TEST_MODELS")):
        pytest.skip("FPN_DET_TEST_MODELS is not set")
    split = open_dataset(DataSettings(str(real_data / name)), 0, ["val"]).splits["val"]
    records = [record for record in split if (record.height, record.width) == (height, width)]

    def score(folder, shape, *overrides):
        root = write_sheets(tmp_path / folder, records, split.classes.names, *shape)
        scoring = ["eval.report=false", f"output={root / 'scores'}", *overrides]
        return fpn_det.evaluate(Path(models, f"{name}.pt"), [f"data.root={root}", *scoring])["AP"]

    alone = score("alone", (height, width))
    tiled = score("mosaics", (SIDE, SIDE), f"input.tile={min(height, width)}", "eval.max_detections=10000")
    print(f"{name}, {len(records)} images: AP {alone:.3f} one by one, {tiled:.3f} in tiles")
    if alone < 0.1:
        pytest.skip("the model is too weak for a loss of 3 AP to show")
    assert tiled > alone - 0.03
