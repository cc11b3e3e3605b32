"""format_2.pt.xz is a last.pt as release 0.1.0 wrote it on Ctrl-C. Later versions must open it: never make it anew.

It is step 101 of a run of 104 on `write_boxes`. format_2.json has what that version went on to do with it.
"""

import json
import lzma
from pathlib import Path

import cv2
import numpy as np
import pytest

import fpn_det

STORED = Path(__file__).with_name("format_2.pt.xz")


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


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "stored.pt").write_bytes(lzma.decompress(STORED.read_bytes()))
    return (
        tmp_path / "stored.pt",
        write_boxes(tmp_path / "boxes"),
        json.loads(STORED.with_name("format_2.json").read_text()),
    )


def test_it_detects_what_it_did(stored):
    path, root, then = stored
    [found] = fpn_det.load(path, device="cpu")([root / "val" / "7.bmp"])
    assert found.names[0] == then["name"]
    assert found.boxes[0].tolist() == pytest.approx(then["box"], abs=0.01)
    assert float(found.scores[0]) == pytest.approx(then["score"], abs=1e-4)


def test_it_continues_as_it_did(stored, tmp_path):
    path, root, then = stored
    run = fpn_det.train(None, [f"resume={path}", f"data.root={root}", f"output={tmp_path / 'run'}", "device=cpu"])
    *_, steps, evaluation = map(json.loads, (run.output / "metrics.jsonl").read_text().splitlines())
    assert steps["step"] == 104
    assert [steps["loss"], evaluation["val_loss"]] == pytest.approx([then["loss"], then["val_loss"]], rel=0.01)
