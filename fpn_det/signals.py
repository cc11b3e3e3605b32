"""Delay Ctrl-C, SIGTERM and a closed terminal until the work can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Interruption:
    """A context in which a signal is only recorded in `number`. A second Ctrl-C acts at once."""

    def __init__(self, farewell: Callable[[], None]) -> None:
        self.farewell = farewell
        self.number = 0
        self._deferring = True

    def __enter__(self) -> "Interruption":
        allowed = threading.current_thread() is threading.main_thread()
        heeded = [n for n in STOP_SIGNALS if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]  # nohup
        self._before = {n: signal.signal(n, self._handle) for n in heeded if allowed}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Let signals act at once. This is for long work that follows a save, when nothing can be lost."""
        self._deferring = False
        try:
            if self.number:
                self.leave(self.number)
            yield
        finally:
            self._deferring = True

    def _handle(self, number: int, _: object) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
        if not self._deferring:
            self.leave(number)

    def leave(self, number: int) -> NoReturn:
        self._deferring = True  # torchrun passes on a signal that has often come directly too
        self.farewell()
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
