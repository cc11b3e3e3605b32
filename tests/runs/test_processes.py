"""Several processes on this machine, over loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fpn_det
from fpn_det.data.generated import write_shapes
from tests.runs.harness import (
    OTHER_DETECTORS,
    STEP,
    Command,
    Fault,
    Pause,
    assert_same_run,
    load,
    rows,
    tensors,
    wait_until,
)

# SGD, because Adam would turn rounding in a gradient near zero into a whole step.
# In float32, rounding can flip a ReLU, as on seed 0. tests/training/test_processes.py settles it in float64.
SHORT = "optim=sgd", "train.optim.lr=0.01", "train.optim.lr_batch_size=2", "train.max_steps=2", "seed=1"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def launch(arguments, tmp_path):
    def launch(size, *overrides, fault=None):
        """Start the processes as torchrun would, with the fault in the last. Returns their statuses and outputs."""
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(size), **LOOPBACK}
        commands = [
            Command(
                arguments(*overrides),
                tmp_path / f"rank{rank}.txt",
                fault if rank == size - 1 else None,
                {**shared, "RANK": str(rank)},
            )
            for rank in range(size)
        ]
        return [command.wait() for command in commands], [command.output for command in commands]

    return launch


def assert_same_update(folder, reference):
    torch.testing.assert_close(tensors(folder / "last.pt"), tensors(reference / "last.pt"), rtol=2e-3, atol=1e-4)
    for ours, theirs in zip(rows(folder), rows(reference), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(("norm", "batch"), [("batch", 2), ("frozen", 3)])
def test_two_processes_make_the_update_of_one(launch, train, tmp_path, norm, batch):
    recipe = *SHORT, f"model.backbone.norm={norm}", f"train.batch_size={batch}"
    statuses, outputs = launch(2, tmp_path / "two", *recipe)
    assert statuses == [0, 0], outputs
    assert outputs[1].strip() == ""
    assert "Warning" not in outputs[0]
    assert_same_update(tmp_path / "two", train(tmp_path / "one", *recipe).output)


@pytest.mark.parametrize("kind", OTHER_DETECTORS)
def test_two_processes_train_the_other_detectors_as_one_does_in_two_passes(launch, train, tmp_path, kind):
    recipe = *SHORT, *OTHER_DETECTORS[kind], "model.backbone.norm=frozen", "train.micro_batch=1"
    statuses, outputs = launch(2, tmp_path / "two", *recipe)
    assert statuses == [0, 0], outputs
    assert_same_update(tmp_path / "two", train(tmp_path / "one", *recipe).output)


def test_two_processes_score_each_image_once(launch, train, tmp_path):
    data = f"data.root={write_shapes(tmp_path / 'data', {'train': 21, 'val': 1})}", "data.split=train"
    trained = train(tmp_path / "one", *data, "train.max_steps=50", "train.eval_every_steps=50", "train.optim.lr=0.004")
    statuses, outputs = launch(2, tmp_path / "two", *data, f"init={trained.last}", "train.max_steps=1")
    assert statuses == [0, 0], outputs
    alone = fpn_det.evaluate(tmp_path / "two" / "last.pt", [f"output={tmp_path / 'scores'}"])
    shared = load(tmp_path / "two" / "last.pt")["training"]["state"]["metrics"]
    assert alone["AP50"] > 0
    assert shared["images"] == 21
    assert [shared[key] for key in ("AP", "AP50")] == pytest.approx([alone["AP"], alone["AP50"]], abs=1e-6)


def test_a_dead_process_ends_the_others_and_a_restart_continues_exactly(launch, tmp_path):
    recipe = "train.batch_size=3", "train.max_steps=6"
    statuses, _ = launch(3, tmp_path / "broken", *recipe, fault=Fault(signal.SIGKILL, STEP, 6))
    assert all(statuses)
    assert load(tmp_path / "broken" / "last.pt")["step"] == 4
    for name in "broken", "whole":
        assert launch(3, tmp_path / name, *recipe)[0] == [0, 0, 0]
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_signal_to_one_process_stops_all_and_the_run_moves_between_counts(launch, train, stopped, unbroken):
    assert launch(2, stopped, fault=Fault(signal.SIGTERM, STEP, 2))[0] == [143, 143]
    assert load(stopped / "last.pt")["step"] == 7
    train(stopped)
    losses = [[row["loss"] for row in rows(folder) if "loss" in row] for folder in (stopped, unbroken)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


@pytest.mark.parametrize(
    "detector", [[], [*OTHER_DETECTORS["mask_rcnn"], "model.mask.norm=batch"]], ids=["boxes", "masks"]
)
def test_a_process_with_only_empty_images_and_slow_scoring_do_not_hang(launch, shapes, tmp_path, detector):
    root = shutil.copytree(shapes, tmp_path / "sparse")
    path = root / "annotations" / "instances_train.json"
    document = json.loads(path.read_text())
    document["annotations"] = [box for box in document["annotations"] if box["image_id"] == 1]
    path.write_text(json.dumps(document))
    slow = Pause("fpn_det.training.validation:evaluate_split", 1, seconds=1)
    statuses, outputs = launch(
        2, tmp_path / "runs" / "a", f"data.root={root}", "train.max_steps=4", *detector, fault=slow
    )
    assert statuses == [0, 0], outputs
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["a"]


def test_a_refusal_on_the_first_process_reaches_all(launch, stopped):
    statuses, outputs = launch(2, stopped, "seed=1")
    assert statuses == [2, 2]
    assert "seed was 0" in outputs[0]
    assert not any("Traceback" in output for output in outputs)


def test_machines_with_different_data_are_refused(arguments, tmp_path):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2", **LOOPBACK}
    other = write_shapes(tmp_path / "other", {"train": 2, "val": 1}, seed=1)
    first = Command(arguments(tmp_path / "run"), tmp_path / "0.txt", None, shared | {"RANK": "0"})
    second = Command(
        arguments(tmp_path / "run", f"data.root={other}"), tmp_path / "1.txt", None, shared | {"RANK": "1"}
    )
    assert [first.wait(), second.wait()] == [2, 2]
    assert "different data" in first.output


@contextmanager
def torchrun(options, arguments, transcript):
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "fpn_det", "train", *arguments]
    with transcript.open("w") as file:
        agent = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | LOOPBACK)
    try:
        yield agent
    finally:
        agent.terminate()
        agent.wait()


@pytest.mark.long
def test_two_torchrun_nodes_make_the_update_of_one_process(arguments, train, tmp_path):
    shared = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = arguments(tmp_path / "two", *SHORT)
    with (
        torchrun([*shared, "--node-rank=0"], command, tmp_path / "0.txt") as first,
        torchrun([*shared, "--node-rank=1"], command, tmp_path / "1.txt") as second,
    ):
        assert [first.wait(300), second.wait(300)] == [0, 0]
    assert_same_update(tmp_path / "two", train(tmp_path / "one", *SHORT).output)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="finds the processes in /proc")
def test_torchrun_restarts_a_killed_run_where_it_was(arguments, launch, tmp_path):
    recipe = "train.max_steps=40", "train.eval_every_steps=20", "train.save_every_steps=5"
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with torchrun(options, arguments(tmp_path / "elastic", *recipe), tmp_path / "out.txt") as agent:
        wait_until((tmp_path / "elastic" / "last.pt").exists, 300)
        children = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()
        os.kill(int(children[-1]), signal.SIGKILL)
        assert agent.wait(300) == 0
    assert re.search(r"Continuing from step [1-9]", (tmp_path / "out.txt").read_text())
    assert launch(2, tmp_path / "whole", *recipe)[0] == [0, 0]
    assert_same_run(tmp_path / "elastic", tmp_path / "whole")
