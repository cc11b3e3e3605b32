"""Compiled kernels on disk, so that each is compiled once on a machine."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

from fpn_det.files import cache_folder

log = logging.getLogger(__name__)

# Numba notices a change only in a kernel's own file, and would go on using code compiled from an old `simd`.
SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
VERSION = hashlib.sha256(SOURCES).hexdigest()[:16]


def load_or_compile(function: Callable[..., None], signature: tuple[Any, ...], **options: Any) -> Any:
    """Numba's result of compiling `function`. Where the cache folder cannot be written, it is compiled each time."""
    dispatcher, config = numba.njit(**options)(function), vars(numba.config)
    folder = cache_folder() / "kernels" / VERSION
    with ExitStack() as stack:
        with suppress(OSError):
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                log.info("Compiling kernels for this processor. That takes some seconds, this once.")
            # Unlocked, two processes can give their different kernels the same file.
            stack.enter_context(FileLock(folder / "lock"))
            stack.callback(config.update, CACHE_DIR=config["CACHE_DIR"])
            config["CACHE_DIR"] = str(folder)
            dispatcher.enable_caching()
            dispatcher.compile(signature)
        if signature not in dispatcher.overloads:
            dispatcher = numba.njit(signature, **options)(function)
    return dispatcher.overloads[signature]
