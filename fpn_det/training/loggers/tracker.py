"""The base of loggers that write to an experiment tracker, which may be slow or unreachable."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from fpn_det.errors import in_brief
from fpn_det.schema import Settings
from fpn_det.training.loggers.logger import Logger, MetricsRow

log = logging.getLogger(__name__)

PROJECT = "fpn_det"  # unless the tracker's own environment variable names another
SECONDS_TO_CLOSE = 60


class Tracker(Logger):
    """A subclass has `open`, `send` and `finish`. Rows go out on a thread, and a failure does not stop training."""

    name: str  # in `train.trackers`, and of the library and the extra

    def __init__(self, run_id: str, settings: Settings) -> None:
        self.run_id = run_id  # the same after a resume
        self.settings = settings
        self._logged = 0  # rows of the run
        self._held = 0  # rows that the tracker had at the start, which after a kill are more than the checkpoint's
        self._failed = False
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def open(self) -> int:
        """Find the tracked run of `run_id`, or make it. Returns the number of rows that it holds."""
        raise NotImplementedError

    def send(self, index: int, row: MetricsRow) -> None:
        raise NotImplementedError

    def finish(self, finished: bool) -> None:
        raise NotImplementedError

    def start(self, rows: Sequence[MetricsRow]) -> None:
        def catch_up() -> None:
            self._held = self.open()
            for index in range(self._held, len(rows)):
                self.send(index, rows[index])

        self._attempt(catch_up)  # not on the thread, which must be idle when the loader forks
        self._logged = len(rows)
        self._thread.start()

    def log(self, row: MetricsRow) -> None:
        if self._logged >= self._held:
            self._jobs.put(partial(self._attempt, partial(self.send, self._logged, row)))
        self._logged += 1

    def close(self, finished: bool) -> None:
        self._jobs.put(partial(self._finish, finished))
        self._jobs.put(None)
        self._thread.join(SECONDS_TO_CLOSE)
        if self._thread.is_alive():
            log.warning(f"{self.name} is not responding, and may be missing the last rows. metrics.jsonl has them all.")

    def _work(self) -> None:
        while job := self._jobs.get():
            job()

    def _finish(self, finished: bool) -> None:
        """Also after a failure, or the tracker would show the run as running for ever."""
        if self._failed:
            with suppress(Exception):
                self.finish(False)
        self._attempt(partial(self.finish, finished))

    def _attempt(self, job: Callable[[], None]) -> None:
        if self._failed:
            return
        try:
            job()
        except Exception as error:  # each library has errors of its own
            self._failed = True
            log.warning(
                f"{self.name} failed ({in_brief(error)}). Training continues without it, and metrics.jsonl has every "
                "row. "
                "If you resume the run, the missing rows are sent then."
            )
