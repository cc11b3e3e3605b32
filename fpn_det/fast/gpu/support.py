"""Whether a GPU may use the kernels and CUDA graphs. Nothing here imports Triton.

The first time that a card, a precision and a set of library versions meet, `trial` runs in a child process, where a
fault cannot take the user's program with it. Its verdict is kept in the cache folder.
"""

import hashlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path

import msgspec
import torch
from filelock import FileLock
from torch import Tensor

from fpn_det.errors import UserError
from fpn_det.files import atomic_write, cache_folder

log = logging.getLogger(__name__)

PRECISIONS = torch.float32, torch.float16, torch.bfloat16
TRIAL = sys.executable, "-m", "fpn_det.fast.gpu.trial"
TRIAL_SECONDS = 900


class Verdict(msgspec.Struct, frozen=True):
    kernels: bool
    graphs: bool
    reason: str = ""  # why not
    lasting: bool = True  # false where another try may well succeed, as on a card that is full


PASSED = Verdict(kernels=True, graphs=True)

verdicts: dict[torch.device, dict[torch.dtype, Verdict]] = {}
_lock = threading.Lock()


def runs_on(device: torch.device) -> bool:
    """Triton's interpreter runs the kernels on the CPU, slowly, which is how they are tested without a GPU."""
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")


def precision_of(tensor: Tensor) -> torch.dtype:
    """That in which a convolution of this tensor would run."""
    kind = tensor.device.type
    casts = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if casts else tensor.dtype


def kernels_suit(tensor: Tensor, always_float32: bool) -> bool:
    """Every trial covers the kernels that are `always_float32`, so they need none of their own."""
    if always_float32 and tensor.dtype == torch.float32 and (known := verdicts.get(tensor.device)):
        return all(verdict.kernels for verdict in known.values())
    dtype = precision_of(tensor)
    return dtype in PRECISIONS and verdict_on(tensor.device, dtype).kernels


def verdict_on(device: torch.device, dtype: torch.dtype) -> Verdict:
    if dtype not in verdicts.get(device, ()):
        try_out(device, dtype)
    return verdicts[device][dtype]


def try_out(device: torch.device, *dtypes: torch.dtype) -> None:
    """Reach the verdicts on these precisions, side by side."""
    with _lock, ThreadPoolExecutor() as threads:
        known = verdicts.setdefault(device, {})
        wanted = [dtype for dtype in dict.fromkeys(dtypes) if dtype not in known]
        for dtype, verdict in zip(wanted, threads.map(lambda dtype: _judge(device, dtype), wanted), strict=True):
            if verdict.reason and verdict not in known.values():
                _announce(verdict)
            known[dtype] = verdict


def give_up(reason: str) -> None:
    """Use torch's own operators for the rest of this process."""
    verdict = Verdict(False, False, reason)
    _announce(verdict)
    for device in verdicts:
        verdicts[device] = dict.fromkeys(PRECISIONS, verdict)


def _announce(verdict: Verdict) -> None:
    fallback = "Running without CUDA graphs" if verdict.kernels else "Using torch's own operators on the GPU"
    log.warning(f"{fallback}, which is slower: {verdict.reason}.")


def _judge(device: torch.device, dtype: torch.dtype) -> Verdict:
    if not importlib.util.find_spec("triton"):
        return Verdict(False, False, "Triton is not installed")
    if device.type == "cpu":
        return Verdict(False, False, "Triton's interpreter has no bfloat16") if dtype == torch.bfloat16 else PASSED
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return Verdict(False, False, "Triton needs a C compiler, and none was found. Install gcc")
    file = cache_folder() / "gpu" / f"{_fingerprint(device, dtype)}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # where the cache cannot be written, the trial runs each time
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))  # of many processes, one runs it
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(file.read_bytes(), type=Verdict)
        verdict = _run_trial(device, dtype)
        if verdict.lasting:
            with suppress(UserError), atomic_write(file) as out:
                out.write(msgspec.json.encode(verdict))
    return verdict


def _fingerprint(device: torch.device, dtype: torch.dtype) -> str:
    libraries = [(own.name, own.version) for name in ("torch", "triton") for own in metadata.distributions(name=name)]
    digest = hashlib.sha256(f"{_describe(device)} {dtype} {libraries} {sys.version}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _describe(device: torch.device) -> str:
    driver = Path("/proc/driver/nvidia/version")
    versions = torch.version.cuda, torch.backends.cudnn.version(), driver.exists() and driver.read_bytes()
    return f"{torch.cuda.get_device_name(device)} {versions}"


def _run_trial(device: torch.device, dtype: torch.dtype) -> Verdict:
    precision = str(dtype).removeprefix("torch.")
    log.info(
        f"Compiling and checking the {precision} kernels for this GPU. "
        "This takes up to a minute, and happens only once."
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(
            [*TRIAL, str(device), precision], env=environment, capture_output=True, timeout=TRIAL_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Verdict(False, False, f"the kernels' trial did not finish ({type(error).__name__})", lasting=False)
    # Before each stage the child prints the verdict that would hold if it died there.
    for line in reversed(child.stdout.splitlines()):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(line, type=Verdict)
    return Verdict(False, False, f"the kernels' trial could not start (status {child.returncode})", lasting=False)
