"""Kernels as machine code on disk. Each is compiled once on a machine, and Numba is imported only then."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from filelock import FileLock
from llvmlite import binding as llvm

from fpn_det.fast.cpu import host
from fpn_det.files import cache_folder

log = logging.getLogger(__name__)

Kind = type | tuple[torch.dtype, int]  # of an argument: a Python number's type, or a tensor's dtype and dimensions

SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
VERSION = hashlib.sha256(SOURCES + f"{host.NAME} {host.FEATURES}".encode()).hexdigest()[:16]
DIGEST_BYTES = 32

_engines: list[llvm.ExecutionEngine] = []  # they own the code that has been loaded


def load_or_compile(function: Callable[..., None], kinds: tuple[Kind, ...]) -> int:
    """The address of the function's worker. Where the cache folder cannot be written, it is compiled each time."""
    name = hashlib.sha256(f"{function.__module__} {function.__qualname__} {kinds}".encode()).hexdigest()[:16]
    file = cache_folder() / "kernels" / VERSION / name
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host.target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_read(file) or _compile(function, kinds, file)))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("worker")


def _read(file: Path) -> bytes | None:
    """The code in a file, if it is whole."""
    with suppress(OSError):
        content = file.read_bytes()
        if content[:DIGEST_BYTES] == hashlib.sha256(code := content[DIGEST_BYTES:]).digest():
            return code
    return None


def _compile(function: Callable[..., None], kinds: tuple[Kind, ...], file: Path) -> bytes:
    from fpn_det.fast.cpu.compiler import compile_worker

    with ExitStack() as stack:
        with suppress(OSError):
            if not file.parent.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                log.info("Compiling kernels for this processor. This takes a few seconds, and happens only once.")
            stack.enter_context(FileLock(file.parent / "lock"))  # of many processes, one compiles
        code = _read(file) or compile_worker(function, kinds)
        with suppress(OSError):
            file.write_bytes(hashlib.sha256(code).digest() + code)
    return code
