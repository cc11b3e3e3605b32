"""Reading what a detector is given, one frame after another: images, folders, videos and cameras."""

import logging
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import cv2
import numpy as np
from PIL import Image

from fpn_det.data.images import UNSET, ImageLike, Pixels, count_pages, to_pixels, to_rgb
from fpn_det.data.read.file_index import bare_name
from fpn_det.errors import UserError
from fpn_det.files import user_path
from fpn_det.inference.media.listing import Skip, as_text, list_files, media_kind
from fpn_det.inference.media.video import VideoReader, camera_frames
from fpn_det.records import Record
from fpn_det.schema.input import InputSettings

log = logging.getLogger(__name__)

Source = ImageLike | Iterable[ImageLike] | Iterable["Frame"] | int

MOST_THREADS = 4
MOST_AHEAD = 32
BYTES_AHEAD = 2**28
ANIMATED_SUFFIXES = (".gif", ".webp", ".png", ".apng", ".avif")
LONGEST_STEM = 200  # bytes, which leaves room for our suffixes within a file system's 255


@dataclass(frozen=True, slots=True)
class Media:
    """An image's or a video's file, with the names that its results get."""

    path: Path  # absolute
    name: str  # its path within the folder that all the sources share
    stem: str  # for the files made from it: no other has the same, on any file system
    is_video: bool


@dataclass(frozen=True)
class Frame:
    """A decoded image, or one frame of a video or a camera."""

    pixels: Pixels
    source: Path | int | None = None
    number: int | None = None  # None for a still image
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class MediaFrame(Frame):
    """A frame of one of the files that `find_media` has listed and named."""

    media: Media
    share: float = 1  # of its file
    fps: float = 0  # of the frames that are taken

    @property
    def stem(self) -> str:
        return self.media.stem if self.number is None else f"{self.media.stem}.frame{self.number:06}"

    @property
    def name(self) -> str:
        return self.media.name if self.number is None else f"{self.stem}.jpg"


def is_camera(source: object) -> TypeGuard[int]:
    return isinstance(source, int | np.integer) and not isinstance(source, bool)


def read_source(source: Source, far_ahead: bool, settings: InputSettings) -> Iterator[Frame]:
    """The frames of anything that `Detector.stream` takes."""
    if is_camera(source):
        return _read_camera(int(source), settings)
    if isinstance(source, str | os.PathLike):
        path = user_path(Path(source))
        if os.path.isdir(path):  # noqa: PTH112
            return read_frames(find_media([path], _warn), 1, far_ahead, _warn, settings)
        if media_kind(str(path)) == "video":
            return read_frames(find_media([path], _refuse), 1, far_ahead, _refuse, settings)
    images: Any = [source] if _is_one_image(source) else source
    return map(_frame_or_raise, read_ahead(images, far_ahead, settings))


def find_media(sources: Sequence[Path], skip: Skip) -> list[Media]:
    """The given files, and those in the given folders."""
    return name_media(*list_files(sources, skip))


def name_media(paths: Sequence[Path], top: str) -> list[Media]:
    """`top` is a folder that holds them all."""
    names = [as_text(path.relative_to(top).as_posix()) for path in paths]
    are_videos = (media_kind(str(path)) == "video" for path in paths)
    return list(map(Media, paths, names, _unique_stems(names), are_videos))


def read_frames(
    media: Sequence[Media], frame_step: int, far_ahead: bool, skip: Skip, settings: InputSettings
) -> Iterator[MediaFrame]:
    """All the images, and then the videos' frames."""
    images = [each for each in media if not each.is_video]
    decoded = read_ahead((each.path for each in images), far_ahead, settings)
    for image, frame in zip(images, decoded, strict=True):
        if isinstance(frame, UserError):
            skip(image.path, str(frame))
            continue
        yield MediaFrame(frame.pixels, image.path, media=image)
        if (pages := count_pages(image.path)) > 1:
            cure = "Save each page as a file."
            skip(image.path, f"{image.path}: only the first of its {pages:,} pages was processed. {cure}")
        elif (frames := _count_frames(image.path)) > 1:
            cure = "Convert it to a video, or save each frame as a picture."
            skip(image.path, f"{image.path}: only the first of its {frames:,} frames was processed. {cure}")
    for video in (each for each in media if each.is_video):
        reader = VideoReader(video.path)
        share = min(frame_step / reader.length, 1) if reader.length else 0
        try:
            for number, seconds, pixels in reader.frames(frame_step):
                pixels = to_rgb(pixels, settings, str(video.path))
                yield MediaFrame(
                    pixels, video.path, number, seconds, media=video, share=share, fps=reader.fps / frame_step
                )
        except UserError as error:
            skip(video.path, str(error))


def read_ahead(
    images: Iterable[ImageLike | Frame], far: bool, settings: InputSettings = UNSET
) -> Iterator[Frame | UserError]:
    """Each image's frame in order, or the reason why it has none. Files are decoded on other threads.

    Unless `far`, they are only one file each ahead: they then work while the consumer gathers a batch, and do not
    take cores from a model that is running.
    """
    threads = min(cv2.getNumberOfCPUs(), MOST_THREADS)
    pending: deque[Future[Frame | UserError]] = deque()
    depth = 0  # until the first image shows how large they are
    pool = ThreadPoolExecutor(threads)
    try:
        for image in images:
            on_disk = isinstance(image, str | os.PathLike | Record)
            if on_disk:
                pending.append(pool.submit(_decode, image, settings))
            while len(pending) > (depth if on_disk else 0):
                frame = pending.popleft().result()
                if not isinstance(frame, UserError):
                    depth = min(MOST_AHEAD if far else threads, BYTES_AHEAD // frame.pixels.nbytes)
                yield frame
            if not on_disk:  # a camera may fill this buffer again, or a PIL image be closed, once the next is taken
                yield _decode(image, settings)
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _unique_stems(names: Sequence[str]) -> Iterator[str]:
    """`day/1.jpg` gives `day_1`. Where that is taken, also as our own readers compare names, it gives `day_1-2`."""
    from fpn_det.data.formats.yolo_names import NAMES_FILE  # with the parsers, which a single image does without

    taken = set[str]()
    tries = Counter[str]()
    for name in names:
        flat = "".join(char if char.isprintable() and char not in "/\\" else "_" for char in name)
        stem = first = Path(flat).stem.encode()[-LONGEST_STEM:].decode(errors="ignore").lstrip(". ") or "image"
        while (key := bare_name(stem)) in taken or NAMES_FILE.fullmatch(f"{stem}.txt"):
            tries[first] += 1
            stem = f"{first}-{tries[first] + 1}"
        taken.add(key)
        yield stem


def _decode(image: ImageLike | Frame, settings: InputSettings) -> Frame | UserError:
    if isinstance(image, Frame):
        return image
    try:
        return Frame(to_pixels(image, settings), Path(image) if isinstance(image, str | os.PathLike) else None)
    except UserError as error:
        return error


def _read_camera(camera: int, settings: InputSettings) -> Iterator[Frame]:
    for number, seconds, pixels in camera_frames(camera):
        yield Frame(to_rgb(pixels, settings, f"Camera {camera}"), camera, number, seconds)


def _is_one_image(source: object) -> bool:
    """An array or a tensor of four dimensions is a batch."""
    if isinstance(source, str | bytes | bytearray) or not isinstance(source, Iterable):
        return True
    return hasattr(source, "ndim") and source.ndim < 4


def _count_frames(path: Path) -> int:
    """Of an animated picture. One that Pillow will not open has been decoded all the same, and counts as a still."""
    if path.suffix.lower() in ANIMATED_SUFFIXES:
        with suppress(OSError, ValueError, EOFError, Image.DecompressionBombError), Image.open(path) as image:
            return getattr(image, "n_frames", 1)
    return 1


def _frame_or_raise(frame: Frame | UserError) -> Frame:
    if isinstance(frame, UserError):
        raise frame
    return frame


def _warn(path: Path, message: str) -> None:
    log.warning(as_text(message))


def _refuse(path: Path, message: str) -> None:
    raise UserError(message)
