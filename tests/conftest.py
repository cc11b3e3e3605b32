import gc
import logging
import os
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "passive"  # or each worker's idle threads spin on the other's core

import torch  # only now, since OpenMP reads that variable as it is loaded

import fpn_det  # before the patch below, which would undo the variables that turn telemetry off

if not torch.cuda.is_available() and find_spec("triton"):
    # Triton decides as it defines a kernel whether to interpret it. tests/fast/gpu sets the switch again to use them.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import fpn_det.fast.gpu.kernels  # noqa: F401

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the libraries hold


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports what was frozen as leaks


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests, and the commands that they start, out of the user's cache folder."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def messages_reach_caplog():
    """A command that an earlier test ran may have turned that off."""
    logging.getLogger("fpn_det").propagate = True


@pytest.fixture(scope="session")
def real_data():
    """A folder of real data sets, which are not part of the repository."""
    folder = os.environ.get("FPN_DET_TEST_DATA")
    if not folder:
        pytest.skip("FPN_DET_TEST_DATA is not set")
    return Path(folder).resolve()
