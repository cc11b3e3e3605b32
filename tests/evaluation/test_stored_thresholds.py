"""Thresholds that are stored with a model."""

import json
import lzma
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fpn_det
from fpn_det.data.generated import write_shapes
from fpn_det.errors import UserError
from fpn_det.evaluation import evaluator as evaluation
from fpn_det.training.run.folder import RunFolder
from fpn_det.weights.checkpoint import read_checkpoint
from tests.evaluation.labelled import label_with
from tests.weights.test_format_2 import STORED, write_boxes


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_checkpoint):
    shapes = write_shapes(tmp_path_factory.mktemp("storing") / "shapes", {"train": 1, "val": 9})
    return label_with(fpn_det.load(tiny_checkpoint, "cpu"), shapes)


@pytest.fixture
def model(tiny_checkpoint):
    Path("run").mkdir()
    return Path(shutil.copy(tiny_checkpoint, "run/best.pt"))


def evaluate(source, root, *keys):
    fpn_det.evaluate(source, [f"data.root={root}", "output=out", *keys])
    return json.loads(Path("out/report.json").read_text())


def delivered(model, root):
    """Each class's precision and recall in what `predict` writes, matched by pycocotools."""
    written = fpn_det.predict(model, [root / "val"], ["predict.pictures=false"]).output / "predictions.json"
    document, truth = json.loads(written.read_text()), COCO(root / "annotations/instances_val.json")
    truth.dataset["info"] = {}
    for number, annotation in enumerate(truth.dataset["annotations"], 1):
        annotation.update(id=number, iscrowd=0, area=1)
    truth.createIndex()
    by_name = {image["file_name"]: id for id, image in truth.imgs.items()}
    images = {image["id"]: by_name[Path(image["file_name"]).name] for image in document["images"]}
    rows = [row | {"image_id": images[row["image_id"]]} for row in document["annotations"]]
    scorer = COCOeval(truth, truth.loadRes(rows), "bbox")
    scorer.params.iouThrs, scorer.params.areaRng = [0.5], [[0, 1e10]]
    scorer.evaluate()
    right, found, objects = Counter(), Counter(), Counter()
    for result in filter(None, scorer.evalImgs):
        name = truth.cats[result["category_id"]]["name"]
        right[name] += int((result["dtMatches"] > 0).sum())
        found[name] += len(result["dtIds"])
        objects[name] += len(result["gtIds"])
    return {name: tuple(right[name] / n[name] if n[name] else None for n in (found, objects)) for name in found}


def assert_promise_kept(report, model, root):
    promised = {
        name: (r["precision"], r["recall"])
        for name, r in report["per_class"].items()
        if r["objects"] or r["detections"]
    }
    assert delivered(model, root) == promised
    assert 0 < report["overall"]["correct"] < 0.9 * len(json.loads(Path("out/predictions.json").read_text()))


@pytest.mark.parametrize("goal", [[], ["eval.target_recall=0.5"], ["eval.target_precision=0.45"]])
def test_predict_gives_exactly_the_promised_precision_and_recall(model, root, goal):
    report = evaluate(model, root, "eval.store_thresholds=true", *goal)
    assert_promise_kept(report, model, root)
    again = evaluate(model, root)
    assert (again["goal"], again["overall"]) == ("stored with the model", report["overall"])


def test_keys_that_were_given_to_training_do_not_overrule_stored_thresholds(model, root):
    given = {"predict": {"threshold": 0.99}, "eval": {"target_recall": 1}}
    replace(read_checkpoint(model), run_settings=given).write()
    assert_promise_kept(evaluate(model, root, "eval.store_thresholds=true", "eval.target_precision=0.45"), model, root)
    assert evaluate(model, root)["goal"] == "stored with the model"


@pytest.mark.long
def test_an_exported_file_keeps_the_promise_too(model, root):
    exported = fpn_det.api.export(model, ["output=model.onnx"])
    report = evaluate(exported, root, "eval.store_thresholds=true", "eval.target_recall=0.5")
    assert report["lost"].keys() == {"unseen", "threshold"}
    assert_promise_kept(report, exported, root)


def test_thresholds_for_other_settings_go_only_into_a_copy_that_has_them(model, root):
    before = model.read_bytes()
    with pytest.raises(UserError, match=r"input\.test_side=72.*eval\.store_as="):
        evaluate(model, root, "eval.store_thresholds=true", "input.test_side=72")
    assert not Path("out").exists()
    assert_promise_kept(evaluate(model, root, "eval.store_as=new/tuned.pt", "input.test_side=72"), "new/tuned.pt", root)
    for path, words in (model, "would be overwritten"), ("tuned.onnx", "End its name with .pt"):
        with pytest.raises(UserError, match=words):
            evaluate(model, root, f"eval.store_as={path}")
    assert model.read_bytes() == before


def test_thresholds_are_not_taken_from_the_test_split(model, root):
    test = f"data.test.annotations={root}/annotations/instances_val.json", f"data.test.images={root}/val"
    on_val = evaluate(model, root)
    assert "eval.store_thresholds=true" in Path("out/report.html").read_text(encoding="utf-8")
    shutil.rmtree("out")
    on_test = evaluate(model, root, *test, "data.split=test")
    assert on_test["overall"]["F1"] == on_val["expected"]["F1"] < on_val["overall"]["F1"]
    assert "eval.store_" not in Path("out/report.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match=r"data\.split=val"):
        evaluate(model, root, *test, "data.split=test", "eval.store_thresholds=true")


def test_a_run_that_lives_is_left_alone(model, root):
    before = model.read_bytes()
    with RunFolder(model.parent).locked():
        with pytest.raises(UserError, match="A run is writing"):
            evaluate(model, root, "eval.store_thresholds=true")
        evaluate(model, root, "eval.store_as=copy.pt")
    assert model.read_bytes() == before
    assert len(read_checkpoint("copy.pt").thresholds) == 4


def test_newer_weights_are_not_replaced_by_the_evaluated_ones(model, root, monkeypatch):
    def save_meanwhile(*arguments, score=evaluation.score):
        newer = read_checkpoint(model)
        newer.step = 7
        newer.write()
        return score(*arguments)

    monkeypatch.setattr(evaluation, "score", save_meanwhile)
    with pytest.raises(UserError, match="was replaced"):
        evaluate(model, root, "eval.store_thresholds=true")
    assert (read_checkpoint(model).step, read_checkpoint(model).thresholds) == (7, None)


def test_a_link_and_the_files_permissions_stay(model, root):
    model.chmod(0o600)
    Path("link.pt").symlink_to(model)
    evaluate("link.pt", root, "eval.store_thresholds=true")
    assert Path("link.pt").is_symlink()
    assert read_checkpoint(model).thresholds
    assert model.stat().st_mode & 0o777 == 0o600


def test_a_run_continues_as_if_nothing_were_stored_and_its_new_weights_have_no_thresholds(tmp_path):
    root, ends = write_boxes(tmp_path / "boxes"), []
    for name in "plain", "stored":
        Path(f"{name}.pt").write_bytes(lzma.decompress(STORED.read_bytes()))
    evaluate("stored.pt", root, "eval.store_thresholds=true", "eval.target_recall=0.9")
    assert read_checkpoint("stored.pt").thresholds
    for name in "plain", "stored":
        run = fpn_det.train(None, [f"resume={name}.pt", f"data.root={root}", f"output={name}", "device=cpu"])
        ends.append(read_checkpoint(run.last))
    torch.testing.assert_close(ends[1].model, ends[0].model, rtol=0, atol=0)
    assert ends[1].thresholds is None
