"""Downloading and unpacking, shared by the scripts beside this file."""

import argparse
import hashlib
import http.client
import shutil
import sys
import tarfile
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from filelock import FileLock, Timeout
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from fpn_det.errors import UserError
from fpn_det.progress import console, track

CHUNK = 1 << 20
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str | None
    folder: str = ""  # unpack only what is under this folder of the archive

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


def main(name: str, description: str | None, archives: Sequence[Archive]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parent / name, help="the folder to fill")
    parser.add_argument("--mirror", help="the address of a folder that holds the same archives under the same names")
    arguments = parser.parse_args()
    root = arguments.root.expanduser()
    try:
        fetch(archives, root, arguments.mirror)
    except UserError as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to continue.")
    print(f"Ready: data.root={root}")


def fetch(archives: Sequence[Archive], root: Path, mirror: str | None = None) -> None:
    """Unpack the archives into `root`. After an interruption, calling it again does only what is left."""
    work = root / ".fetching"
    try:
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock", timeout=0):
            for archive in archives:
                done, file = work / f"{archive.name}.done", work / archive.name
                if not done.exists():
                    if not file.exists():
                        download(f"{mirror.rstrip('/')}/{archive.name}" if mirror else archive.url, file)
                    _verify(file, archive.md5)
                    unpack(file, archive.folder, root)
                    done.touch()
                file.unlink(missing_ok=True)
    except Timeout:
        raise UserError(f"Another download is filling {root}. Wait for it to end.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {root}: {error}. Make room or name another folder, and run again.") from error


def download(url: str, file: Path) -> None:
    """The file gets its name only once it is whole. Until then it is a .part, from whose end the next try goes on."""
    part = file.with_name(file.name + ".part")
    start = part.stat().st_size if part.exists() else 0
    # Asking for the last byte again keeps the range valid when the part is in fact complete.
    start = max(start - 1, 0)
    try:
        request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response, part.open("ab") as out:
            start = start if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
            out.truncate(start)
            length = response.headers["Content-Length"]
            total = start + int(length) if length else None
            columns = file.name, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
            with Progress(*columns, console=console) as bar:
                task = bar.add_task("", total=total, completed=start)
                while chunk := response.read(CHUNK):
                    bar.advance(task, out.write(chunk))
        if total and part.stat().st_size < total:
            raise ConnectionError("the connection closed early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            part.unlink()  # longer than the archive, so it is of some other file
        raise UserError(
            f"Could not download {url}: {error}. Run again to continue, or save it as {file} by other means."
        ) from error
    part.rename(file)


def unpack(file: Path, folder: str, root: Path) -> None:
    """Nothing appears in `root` until the whole archive has been read, and no file that is already there changes."""
    staging = file.with_name(file.name + ".unpacked")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        for name, content in _members(file):
            path = PurePosixPath(name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts or ":" in name:
                raise ValueError(f"{name} lies outside the folder")
            if path.is_relative_to(folder):
                target = staging / path.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as out:
                    shutil.copyfileobj(content, out)
        if not staging.exists():
            raise ValueError(f"it holds no {folder or 'files'}")
        _merge(staging, root)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, ValueError) as error:
        raise _discard(file, f"cannot be unpacked ({error})") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _members(file: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The ordinary files of an archive. Links are never made, so none can lead out of the folder."""
    title = f"Unpacking {file.name}"
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zipped:
            for entry in track(zipped.infolist(), title):
                if not entry.is_dir():
                    yield entry.filename, zipped.open(entry)
    else:
        with tarfile.open(file) as tarred:
            for member in track(tarred.getmembers(), title):
                if member.isfile() and (content := tarred.extractfile(member)):
                    yield member.name, content


def _merge(source: Path, target: Path) -> None:
    if not target.exists():
        shutil.move(source, target)
    elif source.is_dir():
        for child in list(source.iterdir()):
            _merge(child, target / child.name)


def _verify(file: Path, md5: str | None) -> None:
    if md5 is None:
        return
    digest = hashlib.md5(usedforsecurity=False)
    with file.open("rb") as content:
        for _ in track(range(0, file.stat().st_size, CHUNK), f"Checking {file.name}"):
            digest.update(content.read(CHUNK))
    if digest.hexdigest() != md5:
        raise _discard(file, f"has the checksum {digest.hexdigest()}, not {md5}")


def _discard(file: Path, reason: str) -> UserError:
    file.unlink()
    return UserError(f"{file.name} {reason}, and was removed. Run again to download it afresh, or try a --mirror.")
