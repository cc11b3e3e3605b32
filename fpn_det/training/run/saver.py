"""Saving checkpoints without waiting for the disk."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from fpn_det.files import atomic_write
from fpn_det.training.loggers.log_file import file_log
from fpn_det.weights.checkpoint import Checkpoint


class Saver(ThreadPoolExecutor):
    """Hands the bytes to the system at once. A thread waits for them to reach the disk.

    `copies` says that a checkpoint's tensors are not those that go on training, as when they come from a GPU. The
    thread then does all of the writing, and several files may wait their turn.

    Leaving the `with` block, for whatever reason, lets the last file take its place.
    """

    def __init__(self, copies: bool = False) -> None:
        super().__init__(max_workers=1)
        self.copies = copies
        self.pending: deque[Future[None]] = deque()

    def save(self, checkpoint: Checkpoint, keep_old_as: Path | None = None, wait: bool = False) -> float:
        """Returns the seconds that the caller lost."""
        started = time.monotonic()
        if self.copies:
            self.wait(leave=1)
            self.pending.append(self.submit(checkpoint.write, keep_old_as))
        else:
            self.wait()
            with ExitStack() as writing:
                checkpoint.dump(writing.enter_context(atomic_write(checkpoint.path, keep_old_as)))
                self.pending.append(self.submit(writing.pop_all().close))
        if wait:
            self.wait()
        seconds = time.monotonic() - started
        file_log.info(f"Saved {checkpoint.path.name} at step {checkpoint.step}, in {seconds:.2f} s.")
        return seconds

    def wait(self, leave: int = 0) -> None:
        """Until the files are in their places, but for the last `leave`. Raises what went wrong with them."""
        while self.pending and (len(self.pending) > leave or self.pending[0].done()):
            self.pending.popleft().result()
