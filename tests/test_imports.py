"""Start-up time and memory are mostly imports."""

import subprocess
import sys

import pytest

from fpn_det.data.generated import write_shapes
from fpn_det.fast.cpu import support
from tests.runs.harness import TINY

HEAVY = {"timm", "torchvision", "torch._dynamo", "sympy"}


def imported_by(program, *arguments):
    command = [sys.executable, "-c", f"import sys, fpn_det; {program}; print(*sys.modules)", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.skipif(not support.is_enabled(), reason="without the CPU kernels, NMS is torchvision's")
def test_a_resnet_trains_and_loads_without_the_slow_libraries(tmp_path):
    root, run = write_shapes(tmp_path / "shapes", {"train": 2, "val": 1}), tmp_path / "run"
    resnet = [word.replace("test_resnet", "resnet18") for word in TINY]
    overrides = [*resnet, "model.neck.channels=32", "train.max_steps=1", f"data.root={root}", f"output={run}"]
    training = imported_by("fpn_det.train('laptop', sys.argv[1:])", *overrides)
    assert training & {"torch", *HEAVY} == {"torch"}

    loading = imported_by("fpn_det.load(sys.argv[1], 'cpu')(sys.argv[2])", run / "best.pt", next(root.rglob("*.jpg")))
    unneeded = {"hydra", "albumentations", "matplotlib", "tensorboard", "rich", "lxml"}
    assert loading & {"torch", *HEAVY, *unneeded} == {"torch"}
