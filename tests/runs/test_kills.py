import random
import signal
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import pytest

from tests.runs.harness import EVALUATION, STEP, Command, Fault, assert_same_run, before_call, load


@pytest.mark.parametrize(("number", "status"), [(SIGTERM, 143), (SIGINT, 130), (SIGHUP, 129)])
def test_a_signal_to_all_processes_saves_the_current_step(arguments, train, unbroken, tmp_path, number, status):
    fault = Fault(number, STEP, 7, whole_group=True)
    command = Command(arguments(tmp_path / "run", "data.workers=2"), tmp_path / "out", fault)
    assert command.wait() == status
    assert "Stopped at step 7" in command.output
    assert "Traceback" not in command.output
    assert load(tmp_path / "run" / "last.pt")["step"] == 7
    assert_same_run(train(tmp_path / "run").output, unbroken)


def test_a_run_under_nohup_outlives_its_terminal(train, tmp_path):
    before = signal.signal(SIGHUP, signal.SIG_IGN)
    try:
        with before_call(STEP, 1, lambda: signal.raise_signal(SIGHUP)):
            assert load(train(tmp_path, "train.max_steps=2").last)["step"] == 2
    finally:
        signal.signal(SIGHUP, before)


def test_kills_in_a_step_a_save_and_an_evaluation_leave_the_same_run(arguments, unbroken, tmp_path):
    faults = [
        Fault(SIGKILL, STEP, 2),  # before there is a checkpoint
        Fault(SIGKILL, EVALUATION, 1),
        Fault(SIGKILL, "torch:save", 1),
        Fault(SIGKILL, "torch:save", 2, delay=0.003),
        Fault(SIGKILL, STEP, 2),  # its workers outlive it for some seconds, and must not hold the lock
        Fault(SIGKILL, "fpn_det.commands.train:_report", 1),
    ]
    for fault in [*faults, None]:
        command = Command(arguments(tmp_path / "run", "data.workers=1"), tmp_path / "out", fault)
        assert command.wait() == (-SIGKILL if fault else 0), command.output
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.long
def test_fifty_kills_at_random_moments_leave_the_same_run(arguments, train, tmp_path):
    recipe = "train.max_steps=200", "train.save_every_steps=2", "train.eval_every_steps=6"
    folder, rng, cut_saves, steps = tmp_path / "run", random.Random(0), 0, set()
    for kill in range(50):
        fault = [
            Fault(SIGKILL, STEP, rng.randint(1, 6), rng.uniform(0, 0.1)),
            Fault(SIGKILL, "torch:save", rng.randint(1, 3), rng.uniform(0, 0.02)),
            Fault(SIGKILL, "fpn_det.training.validation:evaluate_split", 1, rng.uniform(0, 0.05)),
            Fault(SIGKILL, "pathlib:Path.replace", rng.randint(1, 9)),
        ][kill % 4]
        command = Command(arguments(folder, *recipe), tmp_path / "out", fault)
        assert command.wait() == -SIGKILL, command.output
        cut_saves += any(folder.glob(".*.pt.partial"))
        steps |= {load(path)["step"] for path in folder.glob("last.pt")}
    assert cut_saves >= 5
    assert len(steps) >= 20
    assert_same_run(train(folder, *recipe).output, train(tmp_path / "unbroken", *recipe).output)
