"""Each way of doing without the kernels or the graphs: it is said in one line, and the result is still right."""

import logging
import sys
from itertools import count
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.gpu import capture, graphs, support, trial
from fpn_det.fast.gpu.ops import boxes, matmul
from fpn_det.fast.kernels import TORCH
from fpn_det.inference.runtimes import gpu_pass as passes
from fpn_det.training import step as step_module
from tests.fast.gpu.devices import DEVICE, needs_gpu
from tests.fast.gpu.tiny import new_step, tiny_batch, tiny_model, tiny_settings
from tests.models.small import lively_model

CARD = torch.device("cuda", 0)


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.WARNING, "fpn_det")
    return lambda: [record.getMessage() for record in caplog.records]


@pytest.fixture
def meet(monkeypatch, tmp_path):
    """Meet a card as a new process would, with this program as the trial. Also counts the trials so far."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", sys.executable)
    (tally := tmp_path / "trials").touch()

    def meet(program, card="a card"):
        monkeypatch.setattr(support, "verdicts", {})
        monkeypatch.setattr(support, "_describe", lambda device: card)
        counted = f"print(file=open({str(tally)!r}, 'a'), flush=True); {program}"
        monkeypatch.setattr(support, "TRIAL", (sys.executable, "-c", counted))
        support.verdict_on(CARD, torch.float16)
        return support.verdict_on(CARD, torch.float16), len(tally.read_text())

    return meet


def saying(**verdict):
    return f"import json; print(json.dumps({verdict}), flush=True)"


PASS = saying(kernels=True, graphs=True)
HALFWAY = saying(kernels=True, graphs=False, reason="it crashed", lasting=False)


def test_a_verdict_is_remembered_for_its_card_alone(meet, said, tmp_path):
    assert [meet(PASS), meet(PASS), meet(PASS, "another")] == [(support.PASSED, trials) for trials in (1, 1, 2)]
    for file in tmp_path.rglob("*.json"):
        file.write_text('{"kern')
    assert meet(PASS) == (support.PASSED, 3)
    assert not said()


def test_a_mismatch_is_remembered_and_said_in_each_process(meet, said):
    program = saying(kernels=False, graphs=False, reason="NMS is off")
    assert [meet(program), meet(PASS)] == [(support.Verdict(False, False, "NMS is off"), 1)] * 2
    assert said() == ["Using torch's own operators on the GPU, which is slower: NMS is off."] * 2


@pytest.mark.parametrize(
    ("program", "kernels", "words"),
    [
        ("raise SystemExit(3)", False, "could not start (status 3)"),
        ("import time; time.sleep(60)", False, "did not finish"),
        (
            HALFWAY + "; import os; os._exit(9)",
            True,
            "CUDA",
        ),
    ],
)
def test_a_trial_that_dies_is_tried_again_next_time(meet, said, monkeypatch, program, kernels, words):
    with monkeypatch.context() as patch:
        patch.setattr(support, "TRIAL_SECONDS", 2 if "sleep" in program else 60)
        verdict, _ = meet(program)
    assert (verdict.kernels, verdict.graphs) == (kernels, False)
    assert meet(PASS)[0] == support.PASSED
    [line] = said()
    assert words in line


def test_without_a_c_compiler(meet, said, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    verdict, trials = meet(PASS)
    [line] = said()
    assert not verdict.kernels and not trials and "C compiler" in line


def test_the_trial_runs_where_the_cache_cannot_be_written(meet, tmp_path):
    (tmp_path / "fpn_det").touch()
    assert [meet(PASS), meet(PASS)] == [(support.PASSED, 1), (support.PASSED, 2)]


def test_the_trial_finds_a_wrong_kernel(monkeypatch, capsys):
    def keep_all(_, groups, order, *rest):
        return order >= 0

    monkeypatch.setattr(boxes, "survivors", keep_all)
    with pytest.raises(trial.Mismatch):
        trial.main(DEVICE, torch.float32, 32, 100)
    assert '"kernels":false,"graphs":false,"reason":"NMS is off' in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.long
def test_the_trial_passes_the_kernels_as_they_are(capturing, capsys):
    trial.main(DEVICE, torch.float16, 32, 100)
    assert '"kernels":true,"graphs":true' in capsys.readouterr().out.splitlines()[-1]


@needs_gpu
def test_this_card_passes_its_trial(said):
    support.verdicts.clear()
    support.try_out(DEVICE, step_module.pick_precision("auto", DEVICE), torch.float16)
    assert set(support.verdicts[DEVICE].values()) == {support.PASSED}, said()


def weights_after(steps, step):
    for number in range(steps):
        step([tiny_batch([2], number, 30)] * 2)
    return step.inference_weights()


def test_without_triton(said, monkeypatch):
    wanted = weights_after(1, new_step("mask_rcnn", "muon", "float32", 2, fast=False))
    support.verdicts.clear()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_close(weights_after(1, new_step("mask_rcnn", "muon", "float32", 2)), wanted, rtol=0, atol=1e-4)
    assert said() == ["Using torch's own operators on the GPU, which is slower: Triton is not installed."]


@pytest.mark.parametrize("kernel", [boxes._suppress, matmul._multiply], ids=["in a pass", "in the update"])
def test_a_kernel_that_fails_later(said, monkeypatch, kernel):
    """After another pass has left its gradient, or other layers have been updated."""
    wanted = weights_after(1, new_step("faster_rcnn", "muon", "float32", 2, fast=False))
    function, calls = kernel.function, count()

    class FailingSecond:
        def __getitem__(self, grid):
            if next(calls):
                raise RuntimeError("out of resources")
            return function[grid]

    monkeypatch.setattr(kernel, "function", FailingSecond())
    assert_close(weights_after(1, new_step("faster_rcnn", "muon", "float32", 2)), wanted, rtol=0, atol=1e-4)
    [line] = said()
    assert f"torch's own operators on the GPU, which is slower: the kernel {kernel.name} failed" in line
    assert kernels_for(torch.ones(1, device=DEVICE)) is TORCH


@pytest.mark.parametrize(
    ("error", "words"), [(torch.OutOfMemoryError(), "do not fit in memory"), (RuntimeError("not now"), "not now")]
)
def test_a_capture_that_fails(capturing, said, monkeypatch, error, words):
    ordinary = new_step("retinanet", "sgd", "float32", 2)
    ordinary.pass_graphs.enabled = ordinary.update_graph.enabled = False
    monkeypatch.setattr(graphs.Recorder, "record", mock.Mock(side_effect=error))
    assert_close(*(weights_after(2, s) for s in (new_step("retinanet", "sgd", "float32", 2), ordinary)), rtol=0, atol=0)
    [line] = said()
    assert "without CUDA graphs" in line and words in line


def test_graphs_give_their_memory_up_to_a_call_that_needs_it(capturing, said):
    step, ordinary = (new_step("retinanet", "sgd", "float32", 2) for _ in range(2))
    ordinary.pass_graphs.enabled = ordinary.update_graph.enabled = False

    def fill_up(_, given):
        if given[0].images.pixels.shape[2] > 32 and step.pass_graphs.graphs:
            raise torch.OutOfMemoryError

    step.model.register_forward_pre_hook(fill_up)
    for own in step, ordinary:
        own([tiny_batch([2], 0, 30)] * 2)
        own([tiny_batch([2], 1, 30), tiny_batch([2], 2, 60)])
    assert_close(step.inference_weights(), ordinary.inference_weights(), rtol=0, atol=0)
    assert said() == ["Running without CUDA graphs, which is slower: they do not fit in memory."]
    with pytest.raises(torch.OutOfMemoryError):
        graphs.with_fallback(mock.Mock(side_effect=torch.OutOfMemoryError))


@needs_gpu
@pytest.mark.parametrize("fault", [lambda x: x.item(), lambda x: x.new_empty(2**40)], ids=["a wait", "no memory"])
def test_torch_works_on_after_a_real_capture_has_failed(said, fault):
    def work(x):
        if torch.cuda.is_current_stream_capturing():
            fault(x + 1)
        return 2 * x

    doubling, x = graphs.Graphs(DEVICE, enabled=True), torch.ones(1, device=DEVICE)
    assert [doubling(work, x).item() for _ in range(3)] == [2, 2, 2]
    assert len(said()) == 1
    assert torch.rand(1000, device=DEVICE).mean() > 0.4
    again = graphs.Graphs(DEVICE, enabled=True)
    assert [again(torch.neg, x).item() for _ in range(3)] == [-1, -1, -1] and again.graphs


class Mine(nn.Identity):
    pass


def test_a_model_that_a_graph_cannot_stand_for_is_not_captured():
    def obstacle(change=None, **changes):
        settings = tiny_settings("mask_rcnn")
        settings.roi.sampling_ratio, settings.mask.norm = changes.get("ratio", 2), changes.get("norm")
        model = accelerate(lively_model(settings))
        if change:
            change(model)
        return capture.obstacle(model)

    assert obstacle() is None
    assert "Mine" in obstacle(lambda model: model.neck.add_module("mine", Mine()))
    assert "hook" in obstacle(lambda model: model.neck.register_forward_hook(print))
    assert "several processes" in obstacle(lambda model: model.neck.add_module("norm", nn.SyncBatchNorm(1)))
    assert "sampling_ratio=0" in obstacle(ratio=0)
    assert "padding" in obstacle(norm="batch")


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("mask_rcnn", "roi_head.head.fc1", "roi_head.head.fc2"),
        ("faster_rcnn", "rpn.head.conv", "rpn.head.objectness rpn.head.deltas"),
        ("retinanet", "head.box_convs.0", "head.deltas"),
        ("mask_rcnn", "mask_head.convs.0", "mask_head.enlarge"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_a_model_that_overflows_float16_runs_in_float32(capturing, said, kind, first, second):
    model, images = tiny_model(kind).eval(), tiny_batch([0], 0, 30).images
    with torch.no_grad():
        for weight in model.get_submodule(first).parameters():
            weight *= 2**20
        for name in second.split():
            model.get_submodule(name).weight /= 2**20
    wanted = model.detect(images)
    found = passes.GpuPass(accelerate(model), DEVICE).start(images)()[1]
    assert wanted.valid.any()
    assert_close(found, wanted, rtol=1e-3, atol=1e-3, check_device=False)
    [line] = said()
    assert "float32" in line
