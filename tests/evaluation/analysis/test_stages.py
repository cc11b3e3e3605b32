"""The stage that lost an object. The labels are the model's own boxes, so each setting loses them in a known way."""

import html
import json
import re
import shlex
from pathlib import Path

import pytest

import fpn_det
from fpn_det.cli import main
from fpn_det.data.generated import write_shapes
from fpn_det.errors import UserError
from tests.evaluation.labelled import edit_val, label_with


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_checkpoint):
    shapes = write_shapes(tmp_path_factory.mktemp("stages") / "shapes", {"train": 1, "val": 6})
    return label_with(fpn_det.load(tiny_checkpoint, "cpu"), shapes, every=1, width=1)


def losses(folder="out"):
    report = json.loads(Path(folder, "report.json").read_text())
    rows, overall = report["lost"].values(), report["overall"]
    assert sum(row["all"] for row in rows) == overall["objects"] - overall["correct"]
    assert all(row["all"] == sum(row[size] for size in ("small", "medium", "large")) for row in rows)
    assert all(row["all"] == sum(row.get(f"P{k}", 0) for k in range(2, 8)) for row in rows if "P3" in row)
    return {stage: row["all"] for stage, row in report["lost"].items() if row["all"]}


@pytest.fixture
def lose(tiny_checkpoint, root):
    def lose(*keys, root=root, model=tiny_checkpoint):
        fpn_det.evaluate(model, [f"data.root={root}", "output=out", "eval.target_recall=1", *keys])
        return losses()

    return lose


def test_nothing_is_lost_at_the_models_own_settings(lose):
    assert lose() == {}


@pytest.mark.parametrize(
    ("key", "stage"),
    [
        ("model.detect.score_threshold=1", "classifier"),
        ("model.detect.nms_iou=0.01", "nms"),
        ("model.rpn.min_side=1000", "no_proposal"),
        ("model.rpn.test_proposals=10", "proposal_cap"),
        ("model.detect.max_detections=5", "detection_cap"),
    ],
)
def test_the_stage_that_is_tightened_gets_the_blame(lose, key, stage):
    lost = lose(key)
    assert lost[stage] > 0.6 * sum(lost.values()) > 10


@pytest.fixture(scope="module")
def retina_root(tmp_path_factory, tiny_retinanet):
    shapes = write_shapes(tmp_path_factory.mktemp("stages") / "shapes", {"train": 1, "val": 3})
    return label_with(fpn_det.load(tiny_retinanet, "cpu"), shapes, every=1, width=1)


@pytest.mark.parametrize(
    ("key", "stage"),
    [
        ("model.detect.score_threshold=1", "classifier"),
        ("model.retina.candidates=3", "candidate_cap"),
        ("model.detect.nms_iou=0.01", "nms"),
        ("model.detect.max_detections=5", "detection_cap"),
        ("model.anchors.sizes=[[1],[1],[1],[1],[1]]", "no_anchor"),
    ],
)
def test_retinanet_has_stages_of_its_own(lose, tiny_retinanet, retina_root, key, stage):
    lost = lose(key, root=retina_root, model=tiny_retinanet)
    assert lost[stage] > 0.5 * sum(lost.values()) > 5
    assert not re.search("proposal| RPN|pooled|P2<", Path("out/report.html").read_text(encoding="utf-8"))


def test_retinanet_has_no_proposals_to_score(tiny_retinanet, retina_root):
    with pytest.raises(UserError, match="RPN"):
        fpn_det.evaluate(tiny_retinanet, [f"data.root={retina_root}", "eval.proposals=true"])


def test_the_suggested_command_runs_and_brings_the_objects_back(lose):
    lose("model.detect.max_detections=5")
    commands = re.findall(r"<pre.*?>(.*?)</pre>", Path("out/report.html").read_text(encoding="utf-8"))
    [command] = [html.unescape(text) for text in commands if "max_detections=50" in text]
    assert main(shlex.split(command)[1:]) == 0
    assert losses("out/trial") == {}
    assert json.loads(Path("out/trial/report.json").read_text())["comparison"]["gain"]["overall"]["low"] > 0


def one_object(document):
    image = document["images"][0]
    side = min(image["height"], image["width"]) * 0.75  # 48 px once resized
    annotation = {"id": 1, "image_id": image["id"], "category_id": 1, "bbox": [0, 0, side, side]}
    document.update(images=[image], annotations=[annotation])


def test_levels_follow_the_size_in_the_network(lose, shapes_root):
    edit_val(shapes_root, one_object)
    lose("model.rpn.min_side=1000", "model.roi.canonical_side=40", root=shapes_root)
    assert json.loads(Path("out/report.json").read_text())["lost"]["no_proposal"]["P4"] == 1


def test_retinanets_levels_follow_its_anchors(lose, tiny_retinanet, shapes_root):
    edit_val(shapes_root, one_object)
    sizes = "model.anchors.sizes=[[4],[8],[16],[44],[90]]"
    lose("model.detect.score_threshold=1", sizes, root=shapes_root, model=tiny_retinanet)
    assert sum(row["P6"] for row in json.loads(Path("out/report.json").read_text())["lost"].values()) == 1


@pytest.mark.parametrize("key", ["input.test_flip=true", "input.tile=200"])
def test_several_passes_are_not_traced_and_the_page_says_so(lose, key):
    assert lose(key, "model.detect.score_threshold=1").keys() == {"unseen"}
    assert "without tiles or test-time augmentation" in Path("out/report.html").read_text(encoding="utf-8")


def test_a_model_to_compare_with_keeps_its_own_settings(lose, tiny_checkpoint, root):
    lose("model.detect.score_threshold=1", f"eval.compare={tiny_checkpoint}")
    assert json.loads(Path("out/report.json").read_text())["comparison"]["gain"]["overall"]["value"] == -1
    fpn_det.evaluate("out/predictions.json", [f"data.root={root}", f"eval.compare={tiny_checkpoint}", "output=file"])
    assert json.loads(Path("file/report.json").read_text())["comparison"]["gain"]["overall"]["value"] == -1
