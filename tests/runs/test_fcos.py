"""A detector that the package does not have goes through every command. It is the manual's examples/fcos.py."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import fpn_det
from fpn_det.cli import main
from fpn_det.data.generated import SHAPES, write_shapes
from fpn_det.errors import UserError
from tests.runs.harness import assert_same_run, load

EXAMPLE = Path(__file__).parents[2] / "examples" / "fcos.py"
FCOS = "model.custom.detector=FCOS", "model.neck.first_level=3", "model.neck.p6=conv"
SMALL = "model.custom.arguments.detector.convs=1", "model.neck.channels=32"


@pytest.fixture(scope="module", autouse=True)
def imported():
    runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("fcos") / "shapes", {"train": 48, "val": 8})


@pytest.fixture(scope="module")
def run(imported, train, root):
    recipe = "train.max_steps=200", "train.eval_every_steps=200", "input.short_sides=[96]", "train.log_every_steps=50"
    return train(root.with_name("run"), *FCOS, *SMALL, *recipe, f"data.root={root}")


def test_it_takes_under_150_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 150


def test_it_learns_and_muon_leaves_its_outputs_alone(run):
    assert run.metrics["AP50"] > 0.2
    states = load(run.last)["training"]["optimizer"]
    assert "momentum_buffer" in states["class_tower.0.weight"]
    assert all("exp_avg" in states[f"{layer}.weight"] for layer in ("cls_score", "bbox_pred", "centerness"))


def test_it_resumes_bit_for_bit(train, tmp_path):
    recipe = *FCOS, *SMALL, "train.max_steps=4"
    train(tmp_path / "broken", *recipe, stop_at=2)
    assert_same_run(train(tmp_path / "broken", *recipe).output, train(tmp_path / "whole", *recipe).output)


def test_the_report_follows_its_own_stages(run, tmp_path):
    metrics = fpn_det.evaluate(run.best, [f"output={tmp_path / 'plain'}"])
    assert metrics["AP"] == run.metrics["AP"]
    fpn_det.evaluate(run.best, [f"output={tmp_path}/capped", "model.retina.candidates=1"])
    report = json.loads((tmp_path / "capped" / "report.json").read_text())
    lost = {stage: row["all"] for stage, row in report["lost"].items()}
    assert list(lost) == ["no_box", "classifier", "candidate_cap", "nms", "detection_cap", "threshold"]
    assert sum(lost.values()) == report["overall"]["objects"] - report["overall"]["correct"]
    assert lost["candidate_cap"] > 0
    page = (tmp_path / "capped" / "report.html").read_text(encoding="utf-8")
    assert "model.retina.candidates=" in page
    assert "anchor " not in page


def test_check_speaks_of_its_levels_and_of_no_anchors(root, tmp_path):
    assert main(["check", "laptop", *FCOS, f"data.root={root}", f"output={tmp_path}"]) == 0
    fit = json.loads((tmp_path / "check.json").read_text())["fit"]
    assert fit["anchor_coverage"] is None
    assert list(fit["levels"]) == ["P3", "P4", "P5", "P6", "P7"]
    assert sum(fit["levels"].values()) == pytest.approx(1)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "P4: 128–256 px" in page
    assert "Anchor coverage" not in page


def test_init_keeps_its_arguments_and_the_classes_of_the_same_name(run, train, tmp_path):
    kept = list(SHAPES)[1]
    keys = f"init={run.best}", "train.max_steps=1", "optim=sgd", "train.optim.lr=1e-30", f"data.classes=[{kept}]"
    with pytest.raises(UserError, match=r"Add model\.custom\.detector=FCOS"):
        train(tmp_path / "refused", *keys)
    new, old = load(train(tmp_path / "new", *FCOS, SMALL[1], *keys).last), load(run.best)
    row = old["classes"]["names"].index(kept)
    torch.testing.assert_close(new["model"]["cls_score.weight"], old["model"]["cls_score.weight"][[row]])


def test_it_is_exported(run, root, tmp_path):
    assert main(["export", str(run.best), f"output={tmp_path / 'fcos.onnx'}"]) == 0
    image = next((root / "val").iterdir())
    [exported], [plain] = (fpn_det.load(path)([image]) for path in (tmp_path / "fcos.onnx", run.best))
    assert len(plain.scores) >= 3
    np.testing.assert_allclose(exported.boxes[:3], plain.boxes[:3], atol=0.05)
    np.testing.assert_array_equal(exported.labels[:3], plain.labels[:3])
