import subprocess
import sys

import cv2
import pytest
import torch

import fpn_det
from fpn_det.data.generated import write_shapes
from tests.inference import serving
from tests.runs.harness import TINY

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.mark.parametrize("calls", [100, pytest.param(1000, marks=pytest.mark.long)])
def test_threads_share_one_detector(tiny_mask_rcnn, calls):
    serving.assert_each_caller_gets_its_own(fpn_det.load(tiny_mask_rcnn), calls)


def test_a_detector_can_be_pickled(tiny_retinanet):
    serving.assert_survives_pickling(fpn_det.load(tiny_retinanet))


@on_linux
def test_a_detector_works_in_a_forked_process(tiny_checkpoint):
    assert serving.in_forked_pools(tiny_checkpoint) == ["True"] * 3


@on_linux
@pytest.mark.long
def test_memory_is_flat_over_many_sizes(tiny_checkpoint):
    assert serving.growth_over_many_sizes(tiny_checkpoint) < 100


@pytest.fixture
def overrides(tmp_path):
    root = write_shapes(tmp_path / "shapes", {"train": 2, "val": 1})
    return [*TINY, "model.neck.channels=16", "train.max_steps=1", f"data.root={root}", f"output={tmp_path / 'run'}"]


def test_the_functions_leave_the_callers_seed_and_threads_alone(overrides, tmp_path):
    torch.manual_seed(5)
    cv2.setNumThreads(3)
    before = torch.get_rng_state(), torch.get_num_threads()
    best = fpn_det.train("laptop", overrides).best
    fpn_det.load(best)
    fpn_det.evaluate(best, ["eval.report=false"])
    fpn_det.predict(best, tmp_path / "shapes/val", [f"output={tmp_path / 'found'}"])
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (torch.get_num_threads(), cv2.getNumThreads()) == (before[1], 3)


@on_linux
def test_what_the_caller_frees_afterwards_goes_back_to_the_system(overrides, tmp_path):
    program = """if True:
        import sys, numpy as np, fpn_det
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
        best = fpn_det.train("laptop", sys.argv[2:]).best
        fpn_det.evaluate(best, ["eval.report=false"])
        fpn_det.predict(best, sys.argv[1] + "/shapes/val", [f"output={sys.argv[1]}/found"])
        before = resident()
        np.ones(2**29, np.uint8)
        print(resident() - before)
    """
    done = subprocess.run([sys.executable, "-c", program, tmp_path, *overrides], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) < 50


@pytest.mark.long
@pytest.mark.parametrize("guarded", [False, True])
def test_where_workers_are_spawned_a_script_needs_its_guard(overrides, tmp_path, guarded):
    lines = ["import fpn_det", "from fpn_det.data.load import loader", "loader.START_METHOD = 'spawn'"]
    guard = "if __name__ == '__main__': " if guarded else ""
    (script := tmp_path / "script.py").write_text(
        "\n".join([*lines, f"{guard}fpn_det.train('laptop', {[*overrides, 'data.workers=1']})"])
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.returncode == (0 if guarded else 1), done.stderr
    assert guarded or 'if __name__ == "__main__":' in done.stderr.splitlines()[-1]
