"""bfloat16 on the CPU's kernels, from the settings to the metrics."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch

import fpn_det
from fpn_det.errors import UserError
from fpn_det.fast import precision
from fpn_det.fast.cpu import support
from fpn_det.inference.runtimes import torch_network
from fpn_det.training.step import CPU_BFLOAT16
from tests.runs.harness import assert_same_run, load

needs_bfloat16 = pytest.mark.skipif(not support.has_bfloat16(), reason="this processor has no bfloat16 instructions")
IMAGE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


def scores(detector):
    return detector(IMAGE)[0].scores.tolist()


@needs_bfloat16
def test_a_run_keeps_bfloat16_when_auto_changes_and_scores_as_eval_does(train, tmp_path, monkeypatch):
    short = "train.max_steps=2", "train.precision=auto", "inference_precision=bfloat16"
    monkeypatch.setattr(precision, "AUTO_ON_CPU", torch.bfloat16)
    train(tmp_path / "broken", *short, stop_at=1)
    monkeypatch.setattr(precision, "AUTO_ON_CPU", torch.float32)
    with mock.patch.object(torch_network, "in_bfloat16", wraps=support.in_bfloat16) as rounding:
        run = train(tmp_path / "broken", *short)
        validated = rounding.call_count
        metrics = fpn_det.evaluate(run.last, ["eval.report=false", f"output={tmp_path / 'scores'}"])
    assert rounding.call_count == 2 * validated > 0
    assert metrics["AP"] == run.last_metrics["AP"]
    whole = train(tmp_path / "whole", *short, "train.precision=bfloat16")
    torch.testing.assert_close(load(run.last)["model"], load(whole.last)["model"], rtol=0, atol=0)


@needs_bfloat16
def test_a_run_from_before_the_kernels_goes_on_in_float32(train, tmp_path, monkeypatch):
    short = "train.max_steps=2", "train.precision=auto", "inference_precision=float32"
    monkeypatch.setattr(precision, "AUTO_ON_CPU", torch.float32)
    whole = train(tmp_path / "whole", *short)
    train(tmp_path / "old", *short, stop_at=1)
    saved = load(tmp_path / "old" / "last.pt")
    del saved["training"][CPU_BFLOAT16]
    torch.save(saved, tmp_path / "old" / "last.pt")
    monkeypatch.setattr(precision, "AUTO_ON_CPU", torch.bfloat16)
    assert_same_run(train(tmp_path / "old", *short).output, whole.output)
    new = train(tmp_path / "new", *short)
    assert not all(map(torch.equal, load(new.last)["model"].values(), load(whole.last)["model"].values()))


@needs_bfloat16
def test_a_detector_keeps_its_own_precision(unbroken):
    exact, rounded = (fpn_det.load(unbroken / "last.pt", "cpu", precision=name) for name in ("float32", "bfloat16"))
    before = scores(exact)
    assert scores(pickle.loads(pickle.dumps(rounded))) == scores(rounded) != before == scores(exact)
    assert max(scores(rounded)) == pytest.approx(max(before), abs=0.01)


def test_without_the_instructions_inference_is_in_float32(unbroken, monkeypatch):
    monkeypatch.setattr(support, "has_bfloat16", lambda: False)
    exact, asked = (fpn_det.load(unbroken / "last.pt", "cpu", precision=name) for name in ("float32", "bfloat16"))
    assert scores(asked) == scores(exact) != []


def test_an_unknown_precision_is_refused(unbroken):
    with pytest.raises(UserError, match="auto, float32, bfloat16"):
        fpn_det.load(unbroken / "last.pt", precision="bf16")
