"""The logger that writes metrics.jsonl."""

import json
from collections.abc import Sequence
from pathlib import Path

from fpn_det.files import atomic_write, writing
from fpn_det.training.loggers.logger import Logger, MetricsRow


class JsonLinesLogger(Logger):
    """The file is written anew from the checkpoint's rows, so that a resumed run has no repeats."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def start(self, rows: Sequence[MetricsRow]) -> None:
        with atomic_write(self.path) as file:
            file.writelines(map(_line, rows))

    def log(self, row: MetricsRow) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.write(_line(row))


def _line(row: MetricsRow) -> bytes:
    return json.dumps(row).encode() + b"\n"
