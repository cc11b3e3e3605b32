"""Tiny training runs, in this process or in another, and ways to disturb them."""

import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import torch

from fpn_det import api, cli

TINY = [
    "device=cpu",
    "data.workers=0",
    "train.precision=float32",  # on every processor, for the tolerances. test_precision.py has bfloat16
    "model.backbone.name=test_resnet",
    "model.backbone.pretrained=false",
    "model.neck.channels=8",
    "model.roi.hidden=16",
    "model.roi.samples=16",
    "model.detect.score_threshold=0.01",
    "model.rpn.samples=32",
    "model.rpn.train_candidates=50",
    "model.rpn.train_proposals=50",
    "model.rpn.test_candidates=30",
    "model.rpn.test_proposals=30",
    "model.anchors.sizes=[[8],[16],[32],[64],[128]]",
    "input.short_sides=[64,80]",
    "input.max_side=128",
    "train.max_steps=10",
    "train.batch_size=2",
    "train.log_every_steps=3",
    "train.eval_every_steps=4",
]
SHORT = *TINY, "model.mask.channels=8", "train.max_steps=2", "model.detect.score_threshold=0.001"
OTHER_DETECTORS = {
    "retinanet": ["model.kind=retinanet", "model.neck.first_level=3", "model.neck.p6=conv", "model.retina.convs=1"],
    "mask_rcnn": ["model.kind=mask_rcnn", "model.mask.channels=8", "model.mask.convs=1"],
}
STEP = "fpn_det.training.step:TrainStep._update"
EVALUATION = "fpn_det.training.validation:Validation._losses"

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.runs.warm"])


@contextmanager
def before_call(target, nth, action):
    """Run `action` just before the nth call of `module:Class.function`."""
    module, _, path = target.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    original, calls = getattr(owner, name), count(1)

    def watched(*args, **kwargs):
        if next(calls) == nth:
            action()
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, watched):
        yield


@contextmanager
def shrunk(folder):
    """Work in `folder`, and train on SHORT. A command's own keys come after those, but for its length and backbone."""
    settings, build_model = api.training_settings, api.build_model

    def tiny(config, overrides, **data):
        if config is None and any(word.startswith("resume=") for word in overrides):
            return settings(config, overrides, **data)
        kept = [word for word in overrides if not word.startswith(("train.max_steps", "model.backbone.name"))]
        return settings(config, [*SHORT, *kept], **data)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("HOME", str(folder))
        patch.setattr(api, "training_settings", tiny)
        patch.setattr(api, "build_model", lambda config, classes: build_model(config, SHORT, classes=classes))
        yield


@dataclass
class Fault:
    """A signal, `delay` seconds after the nth call of `target` begins."""

    signal: int
    target: str
    nth: int
    delay: float = 0.0
    whole_group: bool = False

    def strike(self):
        victim = 0 if self.whole_group else os.getpid()
        if self.delay:
            threading.Timer(self.delay, os.kill, (victim, self.signal)).start()
        else:
            os.kill(victim, self.signal)


@dataclass
class Pause:
    target: str
    nth: int
    seconds: float

    def strike(self):
        time.sleep(self.seconds)


class Command:
    """`fpn-det train ...` in a process group of its own."""

    def __init__(self, overrides, transcript, fault=None, environment=None):
        self.transcript = Path(transcript)
        environment = {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"], **(environment or {})}
        self.process = PROCESSES.Process(target=_child, args=(overrides, transcript, fault, environment))
        self.process.start()

    def wait(self, seconds=60):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError(self.output)
        return self.process.exitcode

    @property
    def output(self):
        return self.transcript.read_text()


def _child(overrides, transcript, fault, environment):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    os.environ.update(environment)
    torch.set_num_threads(1)
    with Path(transcript).open("w") as file, ExitStack() as stack:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
        if fault:
            stack.enter_context(before_call(fault.target, fault.nth, fault.strike))
        sys.exit(cli.main(["train", *overrides]))


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def load(path):
    return torch.load(path, weights_only=True)


def rows(folder):
    """The log without its timings."""
    timings = ("seconds", "images_per_second")
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key not in timings} for line in lines]


def tensors(path):
    content = load(path)
    return {"model": content["model"], **{key: content["training"][key] for key in ("weights", "optimizer")}}


def assert_same_run(folder, reference):
    """Bit for bit: weights, their average, the optimiser, the choice of best.pt and the log."""
    for name in "last.pt", "best.pt":
        torch.testing.assert_close(tensors(folder / name), tensors(reference / name), rtol=0, atol=0)
    assert rows(folder) == rows(reference)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
