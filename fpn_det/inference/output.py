"""The folder that `predict` writes. It replaces only files that it wrote itself and that nobody has changed since."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fpn_det.errors import UserError
from fpn_det.files import writing

JOURNAL = ".predicted"  # a line for each file written: its name, size and time


def read_journal(folder: Path) -> dict[str, list[int]]:
    stamps = {}
    with suppress(OSError), (folder / JOURNAL).open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError):  # a killed process may have left half a line
                name, *stamp = json.loads(line)
                stamps[name] = stamp
    return stamps


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


class OutputFolder:
    """Names are relative, with forward slashes. Enter it before writing."""

    def __init__(self, path: Path) -> None:
        self.path, self._replaceable = path, read_journal(path)

    def require_free(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(path := self.path / name) and _stamp(path) != self._replaceable.get(name):
                raise UserError(f"{path} is in the way, and may be your own work. Choose another `output`, or move it.")

    def __enter__(self) -> "OutputFolder":
        with writing(self.path), ExitStack() as held:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(self.path / f"{JOURNAL}.lock", timeout=0))
            except Timeout:
                raise UserError(f"Another process is predicting into {self.path}. Choose another `output`.") from None
            self._journal = held.enter_context((self.path / JOURNAL).open("ab", buffering=0))
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @contextmanager
    def making(self, name: str) -> Iterator[Path]:
        """Yield a path at which to make a file, which then takes the name. Its suffix is the same."""
        self.require_free([name])
        path = self.path / name
        partial = path.with_name(f".partial-{path.name}")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)  # it could be a link to an image
            try:
                yield partial
                self.require_free([name])  # again, as a video or a list of results can take hours
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            self._replaceable.pop(name, None)
            self._journal.write(json.dumps([name, *_stamp(path)]).encode() + b"\n")

    def write(self, name: str, content: bytes) -> None:
        with self.making(name) as path:
            path.write_bytes(content)
