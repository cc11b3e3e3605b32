"""The Python calls that outside scripts rely on, as they write them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fpn_det
from fpn_det import cli
from tests.runs.harness import load, shrunk
from tests.runs.torch_sets import Changed, Pedestrians, with_target


def test_the_public_calls(shapes, tmp_path, capsys):
    shutil.copytree(shapes, tmp_path / "cells")
    shutil.copytree(shapes / "val", tmp_path / "cells/test")
    shutil.copy(shapes / "annotations/instances_val.json", tmp_path / "cells/annotations/instances_test.json")
    shutil.copy(shapes / "val/0001.jpg", tmp_path / "a.jpg")
    train_set, val_set = (Changed(Pedestrians(3, seed=seed), with_target(labels=[0, 1])) for seed in (0, 1))
    with shrunk(tmp_path):
        fpn = fpn_det.FPN(in_channels_list=[256, 512, 1024, 2048], out_channels=256)
        assert len(fpn([torch.zeros(1, 256 << level, 8 >> level, 8 >> level) for level in range(4)])) == 4

        run = fpn_det.train("laptop", overrides=["data.root=cells"])
        assert run.best == Path("runs/laptop-cells/best.pt")
        metrics = fpn_det.evaluate(run.best, overrides=["data.split=test"])
        assert metrics["split"] == "test"
        [found] = fpn_det.load(run.best)(["a.jpg"])
        assert len(found.boxes) == len(found.scores) == len(found.labels) == len(found.names) > 0

        shutil.rmtree("runs")
        run = fpn_det.train("laptop", {"data.root": "cells", "train.epochs": 3}, callbacks=[print])
        assert "{'step': 1," in capsys.readouterr().out
        run = fpn_det.train("laptop", {"output": "run"}, data=(train_set, val_set), classes=["cat", "dog"])
        assert fpn_det.evaluate(run.best, data=val_set) == run.metrics
        report = fpn_det.check("laptop", {"data.root": "cells"})
        assert report.trainable

        model = fpn_det.build_model("laptop", classes=["cat", "dog"])
        losses = model(fpn_det.collate([train_set[0], train_set[1]]))
        assert all(loss.requires_grad and loss.isfinite() for loss in losses.values())
        fpn_det.save(model, "mine.pt")
        path = fpn_det.export(
            "mine.pt", {"output": "cells.onnx"}
        )  # an export is slow, so one serves both kinds of file
        assert fpn_det.load(path).classes.names == ("cat", "dog")


def test_a_pt_export_drops_the_training_state_and_nothing_else(unbroken, shapes, tmp_path):
    best = unbroken / "best.pt"
    for _ in range(2):  # an earlier export may be replaced
        small = fpn_det.export(best, {"output": tmp_path / "small.pt"})
    whole, kept = load(best), load(small)
    torch.testing.assert_close(kept.pop("model"), whole.pop("model"), rtol=0, atol=0)
    assert kept == whole | {"training": None}
    assert small.stat().st_size < best.stat().st_size / 2
    image = [shapes / "val/0001.jpg"]
    assert np.array_equal(fpn_det.load(small)(image)[0].boxes, fpn_det.load(best)(image)[0].boxes)

    for overrides, words in [
        ({"output": best}, "not an earlier export"),
        ({"output": small, "export.int8": True}, "onnx"),
    ]:
        with pytest.raises(fpn_det.UserError, match=words):
            fpn_det.export(best, overrides)


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"fpn-det {fpn_det.__version__}\n"
