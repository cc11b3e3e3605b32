"""Searching folders for images and videos."""

# ruff: noqa: PTH100, PTH112, PTH113
# os.path never raises, whatever is typed, and its abspath removes `..` but keeps links.

import logging
import mimetypes
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from fpn_det.data.images import IMAGE_SUFFIXES
from fpn_det.data.read.tree import Tree
from fpn_det.errors import UserError
from fpn_det.inference.media.video import VIDEO_SUFFIXES
from fpn_det.outputs import read_journal

log = logging.getLogger(__name__)

# Pictures that may not be decoded. They are tried all the same, so that they are named and not passed over in silence.
FOREIGN_SUFFIXES = {".jxl", ".dcm", ".psd", ".tga", ".exr", ".hdr", ".j2k", ".svs", ".ndpi", ".czi"}
FOREIGN_SUFFIXES |= {".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"}
# The first bytes of files whose suffix says nothing. A transport stream has a G at the start of each packet.
PICTURE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0{4}", re.DOTALL)
VIDEO_START = re.compile(rb"....ftyp(?!M4A|M4B)|\x1a\x45\xdf\xa3|RIFF....AVI |(G.{187}){3}", re.DOTALL)
GLIMPSE = 1024
OTHERS_SHOWN = 5

Skip = Callable[[Path, str], None]  # told each file that cannot be used, and a message that names it


def as_text(path: str | Path) -> str:
    """A file's name need not be valid Unicode, as JSON's and XML's text must."""
    return str(path).encode(errors="replace").decode()


def list_files(sources: Sequence[Path], skip: Skip) -> tuple[list[Path], str]:
    """Each file once, and the folder that holds them all.

    Folders are searched to any depth, without hidden files and what `predict` wrote before.
    """
    files, folders, missing = [], [], []
    for source in sources:
        if os.path.isdir(path := os.path.abspath(source)) and (inside := _files_in(Path(path))):
            files += inside
            folders.append(path)
        elif os.path.isfile(path):
            files.append(path)
            folders.append(str(Path(path).parent))
        else:
            fault = "holds no images or videos" if os.path.isdir(path) else "is not a file or a folder"
            missing.append((source, f"{source} {fault}. Check the path."))
    if not files:
        raise UserError("\n".join(message for _, message in missing) or "Give images, folders or videos to predict on.")
    for source, message in missing:
        skip(source, message)
    return list(map(Path, dict.fromkeys(files))), os.path.commonpath(folders)


def _files_in(folder: Path) -> list[str]:
    tree = Tree(folder)
    ours = {str(Path(inner, name)) for inner in tree.folders for name in read_journal(Path(inner), "predict")}
    files = [
        entry.path
        for inner in tree.folders
        for entry in sorted(os.scandir(inner), key=lambda entry: entry.name)
        if not (entry.name.startswith(".") or entry.is_dir() or entry.path in ours)
    ]
    kinds = {file: media_kind(file) for file in files}
    if others := [file for file in files if not kinds[file]]:
        examples = {os.path.splitext(file)[1].lower(): os.path.relpath(file, folder) for file in others}  # noqa: PTH122
        some = ", ".join(list(examples.values())[:OTHERS_SHOWN])
        log.info(
            as_text(
                f"Files in {folder} that were skipped because they are not images or videos: "
                f"{len(others):,}, such as {some}"
            )
        )
    return [file for file in files if kinds[file]]


def media_kind(file: str) -> Literal["image", "video"] | None:
    """By a known suffix, else by the file's first bytes, else by the system's table of suffixes."""
    suffix = os.path.splitext(file)[1].lower()  # noqa: PTH122
    if suffix in VIDEO_SUFFIXES:
        return "video"
    if suffix in IMAGE_SUFFIXES or suffix in FOREIGN_SUFFIXES:
        return "image"
    start = b""
    if os.path.isfile(file):
        with suppress(OSError), Path(file).open("rb") as stream:
            start = stream.read(GLIMPSE)
    if PICTURE_START.match(start):
        return "image"
    if VIDEO_START.match(start):
        return "video"
    family = (mimetypes.guess_type(f"file{suffix}")[0] or "").partition("/")[0]
    if family == "video" and suffix != ".ts":  # which is also TypeScript's
        return "video"
    return "image" if family == "image" else None
