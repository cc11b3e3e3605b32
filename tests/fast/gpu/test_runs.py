"""The commands on the GPU's path."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fpn_det
from fpn_det.data.generated import write_shapes
from fpn_det.fast.gpu import graphs
from tests.fast.gpu.devices import DEVICE, needs_gpu
from tests.runs.harness import OTHER_DETECTORS, STEP, TINY, assert_same_run, before_call, load, rows, tensors

ROOT = Path(__file__).parents[3]
ON_KERNELS = [*TINY, f"device={DEVICE}", "model.neck.channels=64", "model.backbone.name=resnet18"]
FROZEN = ["model.backbone.norm=frozen", "model.backbone.frozen_stages=1"]
RECIPES = {
    "faster_rcnn": [*FROZEN, "model.neck.norm=null", "data.workers=2"],
    "float16": ["train.precision=float16", "train.micro_batch=1", "model.neck.upsample=bilinear"],
    "convnext": ["model.backbone.name=convnext_atto", "optim=sgd"],
    **OTHER_DETECTORS,
}


def test_the_command_follows_the_plain_losses_on_real_data(real_data, tmp_path):
    """Without a GPU this is the interpreter, so the model is tiny, and so is the split that it is scored on."""
    data, few = real_data / "bccd", tmp_path / "few.txt"
    few.write_text("\n".join((data / "ImageSets/Main/val.txt").read_text().split()[:1]))
    overrides = [*TINY, f"device={DEVICE}", f"data.root={data}", f"data.val.annotations={few}", "optim=sgd"]
    overrides += ["model.neck.channels=16", "model.rpn.samples=8", "model.roi.samples=8", "model.roi.pool_size=3"]
    overrides += ["train.max_steps=4", "train.log_every_steps=1", "train.precision=float32", "input.short_sides=[48]"]
    program = "import sys, runpy, atexit; atexit.register(lambda: print(*sys.modules)); del sys.argv[0]; "
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", program, ROOT / "tools/train.py", "laptop", *overrides, f"output={tmp_path}/fast"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"})
    assert done.returncode == 0, done.stderr
    assert "slower" not in done.stdout + done.stderr
    assert {"fpn_det.fast.gpu.kernels", "numba", "llvmlite"} & set(done.stdout.split()) == {"fpn_det.fast.gpu.kernels"}

    plain = fpn_det.train("laptop", [*overrides, "fast=false", f"output={tmp_path}/plain"]).output
    ours, theirs = ([row for row in rows(folder) if "loss" in row] for folder in (tmp_path / "fast", plain))
    assert len(ours) == 4
    assert ours == [pytest.approx(row, rel=1e-3) for row in theirs]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes", {"train": 24, "val": 6})


@pytest.fixture
def train(shapes):
    def train(output, *overrides, stop_at=None):
        run = partial(fpn_det.train, "laptop", [*ON_KERNELS, f"data.root={shapes}", f"output={output}", *overrides])
        if stop_at is None:
            return run()
        with before_call(STEP, stop_at, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(KeyboardInterrupt):
            run()
        return None

    return train


@pytest.fixture
def captures(monkeypatch):
    made, record = [], graphs.Recorder.record
    monkeypatch.setattr(graphs.Recorder, "record", lambda *a, **k: [record(*a, **k), made.append(True)][0])
    return made


@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_repeats_and_resumes_bit_for_bit(train, tmp_path, recipe, captures):
    overrides = *RECIPES[recipe], "train.max_steps=16", "train.eval_every_steps=6"
    whole = train(tmp_path / "whole", *overrides).output
    assert len(captures) >= 2
    assert "slower" not in (whole / "log.txt").read_text()
    train(tmp_path / "broken", *overrides, stop_at=9)
    assert load(tmp_path / "broken/last.pt")["step"] == 9
    assert_same_run(train(tmp_path / "broken", *overrides).output, whole)


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_run_learns_moves_to_the_cpu_and_back_and_scores_as_eval_does(train, shapes, tmp_path, precision):
    overrides = ["train.max_steps=400", "train.eval_every_steps=400", "train.batch_size=4", "data.split=train"]
    overrides += [
        f"train.precision={precision}",
        "model.roi.hidden=64",
        "input.short_sides=[96]",
        "train.optim.lr=1e-3",
    ]
    train(tmp_path / "run", *overrides, stop_at=100)
    train(tmp_path / "run", *overrides, "device=cpu", "train.precision=auto", "fast=false", stop_at=2)
    run = train(tmp_path / "run", *overrides)
    assert run.last_metrics["AP50"] > 0.5
    for report in True, False:
        scored = fpn_det.evaluate(run.last, [f"output={tmp_path / str(report)}", f"eval.report={report}"])
        assert scored["AP"] == run.last_metrics["AP"]

    images = sorted(shapes.glob("train*/*.jpg"))[:8]
    halves, fulls = (fpn_det.load(run.last, device, fast)(images) for device, fast in (("cuda", True), ("cpu", False)))
    for half, full in zip(halves, fulls, strict=True):
        assert half.boxes.dtype == np.float32
        assert half.scores[0] == pytest.approx(full.scores[0], abs=0.02)
        assert np.abs(half.boxes - full.boxes[0]).max(1).min() < 1


@needs_gpu
def test_two_processes_make_the_bits_of_one_in_two_passes(train, shapes, tmp_path):
    """With one GPU they share it, over gloo, which NCCL refuses to do."""
    overrides = [*RECIPES["faster_rcnn"], "data.workers=0", "train.micro_batch=1", "train.eval_every_steps=10"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    apart = torch.cuda.device_count() > 1
    program = "import sys, torch, fpn_det; from fpn_det.fast.gpu import support; "
    program += "support._judge = lambda *_: support.PASSED; torch.backends.cudnn.allow_tf32 = False; "
    program += "" if apart else "torch.distributed.init_process_group('gloo'); "
    program += "fpn_det.train('laptop', sys.argv[1:])"
    arguments = [*ON_KERNELS, f"data.root={shapes}", f"output={tmp_path / 'two'}", *overrides, "device=cuda"]
    ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank * apart), "WORLD_SIZE": "2"} for rank in range(2)]
    both = [
        subprocess.Popen([sys.executable, "-c", program, *arguments], env=os.environ | shared | own) for own in ranks
    ]
    try:
        one = train(tmp_path / "one", *overrides).last
        assert [process.wait(200) for process in both] == [0, 0]
    finally:
        for process in both:
            process.kill()
    assert json.loads((tmp_path / "two/run.json").read_text())["processes"] == 2
    torch.testing.assert_close(tensors(tmp_path / "two/last.pt"), tensors(one), rtol=0, atol=0)
