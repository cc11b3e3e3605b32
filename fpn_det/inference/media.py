"""The images and videos that `predict` is given: finding them, naming them, and reading them one by one."""

# ruff: noqa: PTH100, PTH112, PTH113
# os.path never raises, whatever is typed, and its abspath removes `..` but keeps links.

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fpn_det.data.finder import bare_name
from fpn_det.data.folders import Tree
from fpn_det.data.formats.yolo import NAMES_FILE
from fpn_det.errors import UserError
from fpn_det.inference.output import read_journal
from fpn_det.inference.sources import Pixels, read_ahead
from fpn_det.inference.video import VIDEO_SUFFIXES, VideoReader

# Pictures that cannot be decoded. They are tried all the same, so that they are named and not passed over in silence.
FOREIGN_SUFFIXES = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm")
LONGEST_STEM = 200  # bytes, which leaves room for our suffixes within a file system's 255

Skip = Callable[[Path, str], None]  # told each file that cannot be used, and a message that names it


@dataclass(frozen=True, slots=True)
class Media:
    path: Path  # absolute
    name: str  # its path within the folder that all the sources share
    stem: str  # for the files made from it: no other has the same, on any file system

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


@dataclass(frozen=True)
class Shot:
    """An image, or one frame of a video."""

    media: Media
    pixels: Pixels
    share: float = 1  # of its file
    frame: int | None = None
    seconds: float = 0
    fps: float = 0  # of the frames that are taken

    @property
    def stem(self) -> str:
        return self.media.stem if self.frame is None else f"{self.media.stem}.frame{self.frame:06}"

    @property
    def name(self) -> str:
        return self.media.name if self.frame is None else f"{self.stem}.jpg"


def as_text(path: str | Path) -> str:
    """A file's name need not be valid Unicode, as JSON's and XML's text must."""
    return str(path).encode(errors="replace").decode()


def find_media(sources: Sequence[Path], skip: Skip) -> list[Media]:
    """Each file once. Folders are searched to any depth, without hidden files and what `predict` wrote before."""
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
    top, paths = os.path.commonpath(folders), list(map(Path, dict.fromkeys(files)))
    names = [as_text(path.relative_to(top).as_posix()) for path in paths]
    return list(map(Media, paths, names, _unique_stems(names)))


def _files_in(folder: Path) -> list[str]:
    tree = Tree(folder)
    ours = {str(Path(inner, name)) for inner in tree.folders for name in read_journal(Path(inner))}
    return [file for file in tree.files("image", *FOREIGN_SUFFIXES, *sorted(VIDEO_SUFFIXES)) if file not in ours]


def _unique_stems(names: Sequence[str]) -> Iterator[str]:
    """`day/1.jpg` gives `day_1`. Where that is taken, also as our own readers compare names, it gives `day_1-2`."""
    taken, tries = set[str](), Counter[str]()
    for name in names:
        flat = "".join(char if char.isprintable() and char not in "/\\" else "_" for char in name)
        stem = first = Path(flat).stem.encode()[-LONGEST_STEM:].decode(errors="ignore").lstrip(". ") or "image"
        while (key := bare_name(stem)) in taken or NAMES_FILE.fullmatch(f"{stem}.txt"):
            tries[first] += 1
            stem = f"{first}-{tries[first] + 1}"
        taken.add(key)
        yield stem


def read_shots(media: Sequence[Media], frame_step: int, far_ahead: bool, skip: Skip) -> Iterator[Shot]:
    """All the images, and then the videos' frames."""
    images = [each for each in media if not each.is_video]
    for image, pixels in zip(images, read_ahead((each.path for each in images), far_ahead), strict=True):
        if isinstance(pixels, UserError):
            skip(image.path, str(pixels))
        else:
            yield Shot(image, pixels)
    for video in (each for each in media if each.is_video):
        reader = VideoReader(video.path)
        share = min(frame_step / reader.length, 1) if reader.length else 0
        try:
            for frame, seconds, pixels in reader.frames(frame_step):
                yield Shot(video, pixels, share, frame, seconds, reader.fps / frame_step)
        except UserError as error:
            skip(video.path, str(error))
