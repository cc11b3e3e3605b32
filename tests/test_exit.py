import subprocess
import sys
from importlib.util import find_spec

import pytest


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_a_command_that_has_imported_triton_ends_quietly():
    program = "import triton; from fpn_det.cli import main; main(['train', '--help'])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
