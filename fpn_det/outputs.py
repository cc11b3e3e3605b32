"""A command's output folder. A command overwrites only files that it wrote for the same job and that are unchanged."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock, Timeout

from fpn_det.errors import UserError
from fpn_det.files import writing

Command = Literal["predict", "select", "eval", "check"]

# Each has a line for each file written: its name, size, time and job.
JOURNALS: dict[Command, str] = {
    "predict": ".predicted",
    "select": ".selected",
    "eval": ".evaluated",
    "check": ".checked",
}


class Occupied(UserError):
    """The folder holds something that this job must not overwrite."""


@dataclass(frozen=True)
class Job:
    command: Command
    subject: str  # what it works on, such as a model and a split. With other settings, it is still the same job
    names: Sequence[str]  # of the files and folders that it will write: relative, with forward slashes
    inputs: Sequence[Path] = ()  # files that it reads, which must not be overwritten


class Entry(NamedTuple):
    size: int
    time: int
    subject: str | None = None


def read_journal(folder: Path, command: Command) -> dict[str, Entry]:
    entries = {}
    with suppress(OSError), (folder / JOURNALS[command]).open("rb") as lines:
        for line in lines:
            with suppress(ValueError, TypeError):  # a killed process may have left half a line
                name, *fields = json.loads(line)
                # A folder may come from anywhere, so paths in its journal must stay inside it.
                if not Path(name).anchor and ".." not in Path(name).parts:
                    entries[name] = Entry(*fields)
    return entries


def claim_output(job: Job, chosen: str | Path | None, default: Path) -> "OutputFolder":
    """Claim the `chosen` folder, or else the first of `default`, `default-2`, ... that has no conflicting files."""
    if chosen:
        return OutputFolder(Path(chosen), job)
    for path in numbered(default):
        with suppress(Occupied):
            return OutputFolder(path, job)
    raise AssertionError


def numbered(path: Path, suffix: str = "") -> Iterator[Path]:
    """`path`, `path-2`, ... without end, each followed by `suffix`."""
    yield path.with_name(f"{path.name}{suffix}")
    yield from (path.with_name(f"{path.name}-{number}{suffix}") for number in count(2))


def _stamp(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns


class OutputFolder:
    """An output folder, locked by one process from its creation to the end of its `with` block."""

    def __init__(self, path: Path, job: Job) -> None:
        self.path = path
        self.job = job
        self._check()  # before anything is put into a folder that will be refused
        journal = path / JOURNALS[job.command]
        with writing(path), ExitStack() as held:
            path.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(f"{journal}.lock", timeout=0))
            except Timeout:
                raise Occupied(f"Another process is writing to {path}. Choose another `output`.") from None
            self._check()
            self._journal = held.enter_context(journal.open("ab", buffering=0))
            self._held = held.pop_all()

    def __enter__(self) -> "OutputFolder":
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def _check(self) -> None:
        """Check that all files which the command wrote here before may be replaced or removed."""
        journal = read_journal(self.path, self.job.command)
        self._earlier = {name: entry for name, entry in journal.items() if os.path.lexists(self.path / name)}
        inputs = set(map(os.path.realpath, self.job.inputs))
        for name, entry in self._earlier.items():
            if entry.subject not in (None, self.job.subject):
                raise Occupied(
                    f"{self.path / name} is the result of another job: `{self.job.command}` of {entry.subject}. "
                    "Choose another `output`, or remove those results."
                )
            if inputs and os.path.realpath(self.path / name) in inputs:
                raise Occupied(
                    f"{self.path / name} is an input of this command, and would be overwritten. "
                    "Choose another `output`."
                )
        for name in (*self.job.names, *self._earlier):
            self._require_free(name)

    def _is_replaceable(self, name: str) -> bool:
        return name in self._earlier and _stamp(self.path / name) == self._earlier[name][:2]

    def _require_free(self, name: str) -> None:
        if os.path.lexists(path := self.path / name) and not self._is_replaceable(name):
            raise Occupied(
                f"{path} would be overwritten, and may be your own work. Choose another `output`, or move it."
            )

    @contextmanager
    def making(self, name: str) -> Iterator[Path]:
        """Yield a temporary path with the same suffix. The file written there is then renamed to `name`."""
        self._require_free(name)
        path = self.path / name
        partial = path.with_name(f".partial-{path.name}")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)  # it could be a link to an image
            try:
                yield partial
                self._require_free(name)  # again, as a video or a list of results can take hours
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            self._earlier.pop(name, None)
            self._journal.write(json.dumps([name, *_stamp(path), self.job.subject]).encode() + b"\n")

    def write(self, name: str, content: bytes) -> None:
        with self.making(name) as path:
            path.write_bytes(content)

    def remove_stale(self) -> None:
        """Remove what the job wrote last time and has not written again: it would not describe the new results."""
        with writing(self.path):
            for name in self._earlier:
                with suppress(FileNotFoundError):
                    if self._is_replaceable(name):
                        (self.path / name).unlink()
        self._earlier.clear()
