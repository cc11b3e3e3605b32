"""Evaluating a checkpoint. The labels are made from the model's own detections, so that the figures are not zero."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import fpn_det
from fpn_det.data.dataset import open_dataset
from fpn_det.errors import UserError
from fpn_det.evaluation.evaluator import evaluate_split
from fpn_det.evaluation.summary import PRECISIONS, RECALLS
from fpn_det.records import Classes
from fpn_det.schema.data import DataSettings
from fpn_det.schema.evaluation import EvalSettings
from fpn_det.weights.checkpoint import read_checkpoint
from tests.evaluation.labelled import edit_val, label_with

FIGURES = PRECISIONS + RECALLS


def figures(metrics):
    return {key: metrics[key] for key in FIGURES}


@pytest.fixture
def root(shapes_root, detector):
    return label_with(detector, shapes_root)


@pytest.fixture
def val(root):
    return open_dataset(DataSettings(str(root))).splits["val"]


@pytest.fixture
def evaluate(tiny_checkpoint, root):
    return lambda *keys, source=tiny_checkpoint: fpn_det.evaluate(
        source, [f"data.root={root}", "eval.report=false", *keys]
    )


def test_no_older_report_stays_beside_new_figures(evaluate, tmp_path):
    evaluate(f"output={tmp_path / 'scores'}", "eval.report=true")
    assert len(list((tmp_path / "scores").glob("report.*"))) == 2
    evaluate(f"output={tmp_path / 'scores'}")
    assert not list((tmp_path / "scores").glob("report.*"))


def test_the_command_writes_its_files_apart_from_the_run(evaluate, tiny_checkpoint, capsys):
    metrics = evaluate()
    [output] = Path("runs/eval").iterdir()
    assert 0.1 < metrics["AP"] < 0.9
    assert f"AP    {metrics['AP']:.3f}" in capsys.readouterr().out
    assert json.loads((output / "metrics.json").read_text()) == metrics
    assert min(Image.open(output / "detections.jpg").size) > 1000
    assert list(tiny_checkpoint.parent.iterdir()) == [tiny_checkpoint]


@pytest.mark.parametrize("protocol", ["coco", "voc07"])
def test_the_written_predictions_score_the_same(evaluate, protocol):
    metrics = evaluate("output=out", f"eval.protocol={protocol}")
    assert evaluate(f"eval.protocol={protocol}", source="out/predictions.json") == metrics


def test_classes_in_another_order_and_under_other_ids_are_matched_by_name(evaluate, root, detector):
    def renumber(document):
        document["categories"] = [{**c, "id": 90 - 10 * c["id"]} for c in document["categories"][::-1]]
        for annotation in document["annotations"]:
            annotation["category_id"] = 90 - 10 * annotation["category_id"]

    before = evaluate("output=before")
    edit_val(root, renumber)
    assert evaluate("output=after") == before
    old, new = (json.loads(Path(name, "predictions.json").read_text()) for name in ("before", "after"))
    assert [row["category_id"] for row in new] == [90 - 10 * row["category_id"] for row in old]

    split = open_dataset(DataSettings(str(root)), ["val"]).splits["val"]
    assert split.classes.names == detector.classes.names[::-1]
    assert figures(evaluate_split(detector, split, EvalSettings()).metrics) == figures(before)


def test_a_class_that_the_data_lacks_is_left_out_of_the_predictions(evaluate, root):
    def drop_commonest(document):
        used = [annotation["category_id"] for annotation in document["annotations"]]
        gone = max(used, key=used.count)
        document["categories"] = [c for c in document["categories"] if c["id"] != gone]
        document["annotations"] = [a for a in document["annotations"] if a["category_id"] != gone]

    edit_val(root, drop_commonest)
    assert figures(evaluate("output=out")) == figures(evaluate(source="out/predictions.json"))


def test_classes_that_are_left_out_raise_no_false_alarms(evaluate):
    def report(*keys):
        evaluate("output=out", "eval.report=true", *keys)
        return json.loads(Path("out/report.json").read_text())

    rows = report()["per_class"]
    name, other, *_ = sorted(rows, key=lambda name: -rows[name]["detections"])
    assert rows[other]["detections"]
    for key in "detections", "precision", "recall":
        assert report(f"data.classes=[{name}]")["overall"][key] == rows[name][key]


def test_data_under_other_names_is_told_the_models(evaluate, root):
    edit_val(root, lambda document: [c.update(name=c["name"].upper()) for c in document["categories"]])
    with pytest.raises(UserError, match=r"it has 'circle'.*data\.rename"):
        evaluate()


def test_labels_from_predict_are_not_overwritten(evaluate, tiny_checkpoint, root):
    labels = fpn_det.predict(tiny_checkpoint, root / "train", ["output=drafts"]).output / "predictions.json"
    before = labels.read_bytes()
    with pytest.raises(UserError, match="may be your own work"):
        fpn_det.evaluate(tiny_checkpoint, [f"data.root={labels}", "eval.report=false", "output=drafts"])
    assert labels.read_bytes() == before


def test_the_file_that_predict_writes_scores_as_the_model_does(evaluate, tiny_checkpoint, root):
    written = fpn_det.predict(tiny_checkpoint, root, ["predict.threshold=0.05", "predict.pictures=false"]).output
    assert figures(evaluate(source=written / "predictions.json")) == pytest.approx(figures(evaluate()), abs=1e-3)


def test_an_image_that_is_cut_into_tiles_unasked_leaves_the_stages_out(detector, val, monkeypatch):
    assert len(evaluate_split(detector, val, EvalSettings(), trace=True).progress) == len(val.objects)
    monkeypatch.setattr("fpn_det.inference.detector.LARGEST_WHOLE", val.sizes.max() - 1)
    assert evaluate_split(detector, val, EvalSettings(), trace=True).progress is None


def test_the_caps_rise_on_crowded_data(evaluate, root):
    def crowd(document):
        document["images"] = document["images"][:1]
        boxes = [[i % 15 * 12, i // 15 * 12, 10, 10] for i in range(150)]
        document["annotations"] = [{"id": i, "image_id": 1, "category_id": 1, "bbox": b} for i, b in enumerate(boxes)]

    edit_val(root, crowd)
    metrics = evaluate("output=out", "eval.proposals=true")
    assert (metrics["max_detections"], metrics["proposals"]["max_proposals"]) == (300, 3000)
    assert 150 < len(json.loads(Path("out/predictions.json").read_text())) <= 300


def test_overrides_of_the_model_and_the_input_take_effect(evaluate):
    assert evaluate("input.test_side=96")["AP"] != evaluate()["AP"]
    assert evaluate("model.detect.score_threshold=1")["AP"] == 0


def test_proposal_recall_is_reported_on_request(evaluate, capsys):
    assert "proposals" not in evaluate()
    recall = evaluate("eval.proposals=true")["proposals"]
    assert 0 < recall["AR100"] <= recall["AR1000"] <= 1
    assert f"{recall['AR1000']:.3f}" in capsys.readouterr().out.splitlines()[-1]


def test_a_model_of_proposals_alone_is_scored_on_all_objects_with_its_recall(evaluate, tiny_checkpoint, val):
    checkpoint = read_checkpoint(tiny_checkpoint)
    weights = {name: weight for name, weight in checkpoint.model.items() if not name.startswith("roi_head.")}
    model = replace(checkpoint.model_settings, kind="rpn")
    replace(
        checkpoint, path=Path("rpn.pt"), model=weights, model_settings=model, classes=Classes(("object",), (1,))
    ).write()
    metrics = evaluate("data.one_class=true", "eval.report=true", source="rpn.pt")
    assert metrics["per_class"]["object"]["objects"] == len(val.objects)
    assert metrics["proposals"] == evaluate("eval.proposals=true")["proposals"]
    assert metrics["AP"] > 0


def test_weights_that_do_not_fit_are_an_error(evaluate, tiny_checkpoint):
    checkpoint = read_checkpoint(tiny_checkpoint)
    weights = {name: weight for name, weight in checkpoint.model.items() if "fc2" not in name}
    replace(checkpoint, path=Path("cut.pt"), model=weights).write()
    with pytest.raises(UserError, match="fc2"):
        evaluate(source="cut.pt")


def test_the_batch_size_does_not_change_the_figures(detector, val):
    batched = evaluate_split(detector, val, EvalSettings()).metrics
    detector.network.batch_pixels = 1
    assert figures(evaluate_split(detector, val, EvalSettings()).metrics) == pytest.approx(figures(batched), abs=1e-3)


def test_two_processes_take_each_image_once(evaluate, tiny_checkpoint, root):
    alone = evaluate("output=one", "eval.proposals=true", "eval.report=true")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["-m", "fpn_det", "eval", tiny_checkpoint, f"data.root={root}", "output=two", "eval.proposals=true"]
    environment = os.environ | {"PYTHONPATH": str(Path(fpn_det.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*launch, "--nproc-per-node=2", *command], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("COCO protocol") == 1
    shared = json.loads(Path("two/metrics.json").read_text())
    assert figures(shared) == pytest.approx(figures(alone), abs=1e-3)
    assert shared["proposals"] == pytest.approx(alone["proposals"], abs=1e-3)
    one, two = (json.loads(Path(name, "predictions.json").read_text()) for name in ("one", "two"))
    assert [row["image_id"] for row in two] == [row["image_id"] for row in one]
    one, two = (json.loads(Path(name, "report.json").read_text()) for name in ("one", "two"))
    assert two["lost"] == one["lost"]
