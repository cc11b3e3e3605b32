"""A zip of an export, unpacked once into the cache folder."""

import hashlib
import os
import shutil
import zlib
from pathlib import Path, PurePosixPath, PureWindowsPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from filelock import FileLock

from fpn_det.data.read.parsing import MB
from fpn_det.data.read.tree import MAX_DEPTH, MAX_ENTRIES
from fpn_det.errors import UserError
from fpn_det.files import cache_folder
from fpn_det.progress import track

# Photographs hardly shrink, and annotations by some tens of times.
MAX_GROWTH = 200
ALWAYS_ALLOWED = 256 * MB
KEPT_FREE = 1024 * MB  # of the disk
BLOCK = 4096  # the bytes of disk that even an empty file or folder takes

ENCRYPTED = 0x1  # bits of a member's flags
NAME_IS_UTF8 = 0x800


def unpack(file: Path) -> Path:
    """Unpack an archive atomically, and return its folder. A changed archive gets a new folder."""
    try:
        with ZipFile(file) as archive:
            members = {_inner_path(member): member for member in archive.infolist() if not _is_folder(member)}
            listing = [file.stem, *((str(path), member.CRC, member.file_size) for path, member in members.items())]
            home = cache_folder() / "archives" / hashlib.sha256(ascii(listing).encode()).hexdigest()[:24]
            if not home.is_dir():
                home.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(home.with_suffix(".lock")):
                    if not home.is_dir():
                        _check(archive, members, file.stat().st_size, home.parent)
                        _extract(archive, members, home, _folder_name(file))
            return home / _folder_name(file)
    except (BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{file} is damaged or is not a zip file ({error}). Download or export it again.") from None
    except (OSError, ValueError, NotImplementedError) as error:
        raise UserError(f"{file} cannot be unpacked: {error}. Unpack it yourself, and give the folder.") from None


def _folder_name(file: Path) -> str:
    return file.stem.strip(".") or "data"


def _is_folder(member: ZipInfo) -> bool:
    return member.filename.endswith(("/", "\\"))


def _inner_path(member: ZipInfo) -> PurePosixPath:
    name = member.filename
    is_decoded = member.flag_bits & NAME_IS_UTF8 or name != ZipInfo(member.orig_filename).filename  # by an extra field
    if not is_decoded:  # macOS writes UTF-8 without saying so. Keep the bytes, as unzip does.
        name = os.fsdecode(name.encode("cp437"))
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).drive:
        raise ValueError(f"its file {name[:200]!r} would be unpacked outside its folder")
    return path


def _check(archive: ZipFile, members: dict[PurePosixPath, ZipInfo], packed: int, disk: Path) -> None:
    """Check an archive against the limits. Its stated sizes can be trusted, because zipfile reads no further."""
    if len(members) > MAX_ENTRIES or any(len(path.parts) > MAX_DEPTH for path in members):
        raise ValueError(f"it exceeds the limit of {MAX_ENTRIES:,} files or {MAX_DEPTH} levels of folders")
    if len(members) < sum(not _is_folder(member) for member in archive.infolist()):
        raise ValueError("two of its files have the same name")
    for path, member in members.items():
        if member.flag_bits & ENCRYPTED:
            raise ValueError(f"{path} needs a password")
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # zipfile puts no bound on the others' memory
            raise ValueError(f"{path} is compressed with a method other than Deflate")
    folders = {folder for parent in {path.parent for path in members} for folder in (parent, *parent.parents)}
    size = sum(member.file_size for member in members.values()) + BLOCK * (len(members) + len(folders))
    if size > max(ALWAYS_ALLOWED, MAX_GROWTH * packed):
        raise ValueError(
            f"unpacked, its {size / MB:,.0f} MB would exceed the limit of {MAX_GROWTH} times its packed size"
        )
    if size + KEPT_FREE > shutil.disk_usage(disk).free:
        raise ValueError(f"its {size / MB:,.0f} MB would leave under {KEPT_FREE // MB:,} MB free in {disk}")


def _extract(archive: ZipFile, members: dict[PurePosixPath, ZipInfo], home: Path, name: str) -> None:
    """Extract only regular files, so that no symbolic link can redirect a later one."""
    partial = home.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # what a killed process left
    try:
        (partial / name).mkdir(parents=True)
        for path, member in track(members.items(), "Unpacking", len(members)):
            target = partial / name / path
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as content, target.open("xb") as output:
                shutil.copyfileobj(content, output)
        partial.rename(home)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
