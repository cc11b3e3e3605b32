"""A detector in a forked process, where torch and the runtimes would wait for threads that are no longer there."""

import os
import sys

_first: int | None = None  # the process that first opened a model


def is_forked() -> bool:
    """Whether this process is a fork of one that had opened a model. Call it whenever one is opened or run."""
    global _first
    _first = _first or os.getpid()
    return _first != os.getpid()


def avoid_lost_threads() -> None:
    if is_forked() and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
