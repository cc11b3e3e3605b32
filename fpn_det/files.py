"""Paths, and atomic writes: a file is either complete or absent, even after a crash."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from fpn_det.errors import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Files that were saved earlier are intact. "
            "Free some disk space or make the folder writable, and run the command again. Or choose another `output`."
        ) from error


@contextmanager
def atomic_write(path: Path, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on the disk."""
    # The name is fixed, so that the leftovers of killed processes are replaced and do not pile up.
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_old_as and path.exists():
                path.replace(keep_old_as)
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def cache_folder() -> Path:
    """Where this user's demo data, image checks and compiled kernels are kept. All of it can be made again."""
    return user_cache_path("fpn_det")


def user_path(typed: str | Path) -> Path:
    """Expand `~` in a path. pathlib's own method raises for a name such as `~data`."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111
