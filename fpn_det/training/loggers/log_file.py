"""log.txt: a copy of the package's messages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

file_log = logging.Logger("fpn_det.file", logging.INFO)  # for lines that a terminal shows in another way
file_log.addHandler(logging.NullHandler())


class MessageFile(logging.Handler):
    """Holds the messages back until it has a `path`, so that a refused command leaves no trace in a folder."""

    def __init__(self) -> None:
        super().__init__()
        self.path: Path | None = None
        self.lines: list[str] = []
        self.setFormatter(logging.Formatter("%(asctime)s  %(message)s\n", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))
        if self.path:
            # A full disk is reported by the writes that matter.
            with suppress(OSError), self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self.lines)
            self.lines.clear()


@contextmanager
def copy_messages() -> Iterator[MessageFile]:
    handler = MessageFile()
    loggers = logging.getLogger("fpn_det"), file_log
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield handler
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
