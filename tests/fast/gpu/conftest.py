"""These tests run on the GPU where there is one, and otherwise on the CPU, in Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

from fpn_det.fast.gpu import support
from fpn_det.inference.runtimes import gpu_pass as passes
from fpn_det.training import step
from tests.fast.gpu.devices import DEVICE, ON_GPU, PRECISIONS

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def kernels_on(monkeypatch):
    """Without a trial: a fallback would make a test compare torch with itself."""
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(support, "verdicts", {DEVICE: dict.fromkeys(PRECISIONS, support.PASSED)})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def capturing(monkeypatch):
    """Without a GPU, a tape of the calls stands in for CUDA's graphs."""
    if not ON_GPU:
        from tests.fast.gpu.recording import taping

        taping(monkeypatch, step, passes)
