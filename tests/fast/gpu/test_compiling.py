"""The kernels compile for cards that nobody here has, and fit their shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fpn_det.fast.gpu.launch import Kernel

# Kilobytes that one block may take, from CUDA's table of compute capabilities.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}
USUAL = {card: "float16" if card < 80 else "bfloat16" for card in SHARED_MEMORY}
CASES = [
    pytest.param(card, name, marks=[] if (card, name) == (90, "bfloat16") else pytest.mark.long)
    for card in SHARED_MEMORY
    for name in dict.fromkeys([USUAL[card], "float16", "float32"])
]


def all_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("fpn_det.fast.gpu.")]
    return {value.name for module in modules for value in vars(module).values() if isinstance(value, Kernel)}


@pytest.mark.parametrize(("card", "precision"), CASES)
def test_every_kernel_compiles_and_fits(card, precision, tmp_path):
    import fpn_det.fast.gpu.kernels  # noqa: F401

    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.fast.gpu.compile_all", str(card), precision]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    shared = json.loads(done.stdout)
    assert set(shared) == all_kernels() - ({"_convolve"} if card < 80 else set())  # there, cuDNN convolves
    assert max(shared.values()) <= 1024 * SHARED_MEMORY[card], shared
