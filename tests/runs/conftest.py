import logging
import shutil
import signal
from functools import partial

import pytest
import torch

import fpn_det
from fpn_det.data.generated import write_shapes
from tests.runs.harness import STEP, TINY, before_call


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """Runs repeat bit for bit only with the same number of threads, and child processes use one."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes", {"train": 7, "val": 3})


@pytest.fixture(scope="package")
def arguments(shapes):
    def arguments(output, *overrides):
        data = [] if any(text.startswith("data.root=") for text in overrides) else [f"data.root={shapes}"]
        return ["laptop", *TINY, *data, f"output={output}", *overrides]

    return arguments


@pytest.fixture(scope="package")
def train(arguments):
    def train(output, *overrides, stop_at=None):
        """`stop_at` presses Ctrl-C during that step, counted from where the command starts."""
        preset, *overrides = arguments(output, *overrides)
        if stop_at is None:
            return fpn_det.train(preset, overrides)
        with before_call(STEP, stop_at, partial(signal.raise_signal, signal.SIGINT)), pytest.raises(KeyboardInterrupt):
            fpn_det.train(preset, overrides)
        return None

    return train


@pytest.fixture(scope="package")
def unbroken(train, tmp_path_factory, one_thread):
    """The folder of a finished run of 10 steps. Do not change it."""
    return train(tmp_path_factory.mktemp("unbroken")).output


@pytest.fixture(scope="package")
def _stopped(train, tmp_path_factory, one_thread):
    folder = tmp_path_factory.mktemp("stopped")
    train(folder, stop_at=5)
    return folder


@pytest.fixture
def stopped(_stopped, tmp_path):
    """A test's own copy of that run, stopped at step 5."""
    return shutil.copytree(_stopped, tmp_path / "run")


@pytest.fixture
def messages(caplog):
    logger = logging.getLogger("fpn_det")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
