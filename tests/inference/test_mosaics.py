"""Tiling against the same real images taken one by one. Run with -s for the figures."""

import json

import cv2
import numpy as np
import pytest

import fpn_det
from fpn_det.data.dataset import open_dataset
from fpn_det.data.images import read_image
from fpn_det.geometry.boxes import to_xywh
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
            boxes, labels = record.targets()
            for box, label in zip(to_xywh(boxes + np.array([x, y] * 2)).tolist(), labels.tolist(), strict=True):
                annotations.append({"id": len(annotations), "image_id": number, "category_id": label, "bbox": box})
        cv2.imwrite(str(root / f"{number}.bmp"), sheet)
        images.append({"id": number, "file_name": f"{number}.bmp", "height": height, "width": width})
    categories = [{"id": label, "name": name} for label, name in enumerate(names)]
    (root / "labels.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return root


@pytest.mark.long
@pytest.mark.parametrize(("name", "height", "width"), [("bccd", 480, 640), ("aquarium", 512, 384)])
def test_tiles_of_a_mosaic_score_within_3_ap_of_its_images(real_data, tmp_path, name, height, width):
    splits = open_dataset(DataSettings(str(real_data / name)), ["train", "val"]).splits

    def paths(split, shape):
        records = [record for record in splits[split] if (record.height, record.width) == (height, width)]
        root = write_sheets(tmp_path / f"{split}{shape[0]}", records, splits[split].classes.names, *shape)
        return f"data.{split}.annotations={root / 'labels.json'}", f"data.{split}.images={root}"

    mosaics = *paths("train", (SIDE, SIDE)), *paths("val", (SIDE, SIDE)), "eval.max_detections=10000"
    length = "train.max_steps=900", "train.eval_every_steps=900"
    run = fpn_det.train("laptop", [*mosaics, *length, f"input.tile={min(height, width)}", f"output={tmp_path / 'run'}"])
    whole = "input.tile=null", "eval.max_detections=null", "eval.report=false", f"output={tmp_path / 'scores'}"
    alone, tiled = fpn_det.evaluate(run.best, [*paths("val", (height, width)), *whole])["AP"], run.metrics["AP"]
    print(f"{name}: AP {alone:.3f} one by one, {tiled:.3f} in tiles")
    assert alone > 0.15  # or a loss of 3 AP could not show
    assert tiled > alone - 0.03
