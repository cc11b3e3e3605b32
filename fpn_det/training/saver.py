"""Saving checkpoints without waiting for the disk."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from fpn_det.files import atomic_write
from fpn_det.training.messages import file_log
from fpn_det.weights.checkpoint import Checkpoint


class Saver(ThreadPoolExecutor):
    """Hands the bytes to the system at once. A thread waits for them to reach the disk.

    Leaving the `with` block, for whatever reason, lets the last file take its place.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self.landing: Future[None] | None = None

    def save(self, checkpoint: Checkpoint, keep_old_as: Path | None = None, wait: bool = False) -> float:
        """Returns the seconds that the caller lost."""
        started = time.monotonic()
        self.wait()
        with ExitStack() as writing:
            checkpoint.dump(writing.enter_context(atomic_write(checkpoint.path, keep_old_as)))
            self.landing = self.submit(writing.pop_all().close)
        if wait:
            self.wait()
        seconds = time.monotonic() - started
        file_log.info(f"Saved {checkpoint.path.name} at step {checkpoint.step}, in {seconds:.2f} s.")
        return seconds

    def wait(self) -> None:
        """Until the last file is in its place. Raises what went wrong with it."""
        if self.landing:
            self.landing.result()
