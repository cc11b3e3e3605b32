"""The things that a detector accepts as an image."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fpn_det.data.images import read_image
from fpn_det.errors import UserError
from fpn_det.files import user_path
from fpn_det.records import Record

Pixels = NDArray[np.uint8]
Source = str | os.PathLike[str] | Pixels | Image.Image | Record

MOST_THREADS, MOST_AHEAD = 4, 32
BYTES_AHEAD = 2**28


def read_pixels(source: Source) -> Pixels:
    """RGB uint8 [H, W, 3]."""
    if isinstance(source, Record):
        return read_image(source.path, source.ignore_exif)
    if isinstance(source, str | os.PathLike):
        return read_image(user_path(Path(source)), checked=False)
    if isinstance(source, Image.Image):
        source = _from_pillow(source)
    if not isinstance(source, np.ndarray):
        raise UserError(f"Got a {type(source).__name__} for an image. Pass a path, a PIL image or a NumPy array.")
    if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
        raise UserError(
            f"Got a {source.dtype} array of shape {source.shape} for an image. "
            "Pass uint8 RGB values from 0 to 255, of shape (height, width, 3)."
        )
    return source


def read_ahead(sources: Iterable[Source], far: bool) -> Iterator[Pixels | UserError]:
    """Each source's pixels in order, or the reason why it has none. Files are decoded on other threads.

    Unless `far`, they are only one file each ahead: they then work while the consumer gathers a batch, and do not
    take cores from a model that is running.
    """
    threads = min(cv2.getNumberOfCPUs(), MOST_THREADS)
    pending: deque[Future[Pixels | UserError]] = deque()
    depth = 0  # until the first image shows how large they are
    pool = ThreadPoolExecutor(threads)
    try:
        for source in sources:
            on_disk = isinstance(source, str | os.PathLike | Record)
            if on_disk:
                pending.append(pool.submit(_attempt, source))
            while len(pending) > depth * on_disk:
                pixels = pending.popleft().result()
                if not isinstance(pixels, UserError):
                    depth = min(MOST_AHEAD if far else threads, BYTES_AHEAD // pixels.nbytes)
                yield pixels
            if not on_disk:  # a camera may fill this buffer again, or a PIL image be closed, once the next is taken
                yield _attempt(source)
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _attempt(source: Source) -> Pixels | UserError:
    try:
        return read_pixels(source)
    except UserError as error:
        return error


def _from_pillow(image: Image.Image) -> Pixels:
    """The pixels that reading the same file by its path would give."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise UserError(f"A PIL image of mode {image.mode} has no fixed range. Scale it to 8-bit RGB first.")
    return np.array(image.convert("RGB"))
