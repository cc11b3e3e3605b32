"""Our whole path, from two files to the figures, against pycocotools reading the same files itself."""

import json
import re

import numpy as np
import pytest
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fpn_det

FIGURES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


def ours(truth, results, output, scorer, kind="bbox"):
    metrics = fpn_det.evaluate(results, [f"data.root={truth}", f"output={output}", f"eval.scorer={scorer}"])
    metrics = metrics["segm"] if kind == "segm" else metrics
    return [-1 if metrics[key] is None else metrics[key] for key in FIGURES]


def reference(truth, results, kind="bbox"):
    labelled = COCO(truth)
    evaluator = COCOeval(labelled, labelled.loadRes(str(results)), kind)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats.tolist()


def write_awkward_case(folder, seed):
    """Decimal boxes whose IoUs lie on the thresholds, areas on the size limits, tied scores, and unsorted ids."""
    rng = np.random.default_rng(seed)
    images = [
        {"id": int(id), "file_name": f"{id}.jpg", "width": 900, "height": 900} for id in rng.permutation(500)[:30]
    ]
    annotations, results = [], []
    for image in images:
        for _ in range(rng.integers(0, 9)):
            x, y, w, h = rng.uniform([0, 0, 4, 4], [600, 600, 200, 200]).round(1).tolist()
            w, h = [(w, h), (w, h), (32, 32), (96, 96)][rng.integers(4)]
            ids = {"image_id": image["id"], "category_id": int(rng.choice([3, 1, 90]))}
            fields = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": int(rng.random() < 0.1)}
            annotations.append({"id": len(annotations) + 1, **ids, **fields})
            for share in rng.integers(9, 21, rng.integers(0, 4)).tolist():
                box = [x, y, round(w * share / 20, 3), h]
                results.append({**ids, "bbox": box, "score": int(rng.integers(1, 6)) / 5})
    categories = [{"id": id, "name": f"class {id}"} for id in (3, 1, 90)]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "val.json").write_text(json.dumps(document))
    (folder / "results.json").write_text(json.dumps([results[i] for i in rng.permutation(len(results))]))
    return folder / "val.json", folder / "results.json"


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize("seed", range(5))
def test_the_figures_agree_where_the_last_bit_decides(seed, scorer, tmp_path):
    files = write_awkward_case(tmp_path, seed)
    assert ours(*files, tmp_path / "out", scorer) == pytest.approx(reference(*files), abs=1e-12)


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
def test_mask_figures_agree_whether_or_not_the_results_have_boxes(scorer, tmp_path):
    truth, results = write_awkward_case(tmp_path, 0)
    document, rows = json.loads(truth.read_text()), json.loads(results.read_text())
    for row in [*document["annotations"], *rows]:
        x, y, w, h = row["bbox"]
        row["segmentation"] = [[x, y, x + w, y, x, y + h], [x + w, y + h / 2, x + w, y + h, x + w / 2, y + h]]
        if row.get("iscrowd", True):
            rle = mask.merge(mask.frPyObjects(row["segmentation"], 900, 900))
            row["segmentation"] = rle | {"counts": rle["counts"].decode()}
    truth.write_text(json.dumps(document))
    results.write_text(json.dumps(rows))
    with_boxes = ours(truth, results, tmp_path / "out", scorer, "segm")
    results.write_text(json.dumps([{key: row[key] for key in row if key != "bbox"} for row in rows]))
    assert ours(truth, results, tmp_path / "out", scorer, "segm") == with_boxes
    assert with_boxes == pytest.approx(reference(truth, results, "segm"), abs=1e-12)
    assert 0.05 < with_boxes[0] < 0.9


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize(("kind", "ap"), [("bbox", "0.504581"), ("segm", "0.319545")])
def test_the_published_figures_of_the_coco_api(real_data, scorer, kind, ap, tmp_path):
    folder = real_data / "scores/cocoapi"
    files = folder / "instances_val2014_100.json", folder / f"instances_val2014_fake{kind}100_results.json"
    published = (folder / "val2014_fake_eval_res.txt").read_text().split(f"type={kind}")[1]
    figures = ours(*files, tmp_path, scorer, kind)
    assert [f"{figure:.3f}" for figure in figures] == re.findall(r"\] = (\S+)", published)[:12]
    assert f"{figures[0]:.6f}" == ap
    assert figures == pytest.approx(reference(*files, kind), abs=1e-12)
