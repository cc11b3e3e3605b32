"""The things that a detector accepts as an image."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fpn_det.data.decoding.raster import Raster, Unsuited
from fpn_det.data.images import UNSET, read_image
from fpn_det.errors import UserError
from fpn_det.files import user_path
from fpn_det.records import Record
from fpn_det.schema.model import InputSettings

Pixels = NDArray[np.uint8]
Source = str | os.PathLike[str] | NDArray[Any] | Image.Image | Record

MOST_THREADS, MOST_AHEAD = 4, 32
BYTES_AHEAD = 2**28


def read_pixels(source: Source, settings: InputSettings = UNSET) -> Pixels:
    """RGB uint8 [H, W, 3], by the bands and the range in `settings`. An array of that form is taken as it is."""
    if isinstance(source, Record):
        return read_image(source.path, source.ignore_exif, settings=settings)
    if isinstance(source, str | os.PathLike):
        return read_image(user_path(Path(source)), checked=False, settings=settings)
    if isinstance(source, Image.Image):
        return to_rgb(_from_pillow(source, settings), settings, "A PIL image")
    if not isinstance(source, np.ndarray):
        raise UserError(f"Got a {type(source).__name__} for an image. Pass a path, a PIL image or a NumPy array.")
    if source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size:
        return source
    # Only a model that was trained on such values knows what they mean.
    is_known = settings.bands if source.dtype == np.uint8 else settings.pixel_range and source.dtype.kind in "uif"
    if not (is_known and source.size and source.ndim in (2, 3) and _has_bands_last(source)):
        raise UserError(
            f"Got a {source.dtype} array of shape {source.shape} for an image. "
            "Pass uint8 RGB values from 0 to 255, of shape (height, width, 3)."
        )
    return to_rgb(source, settings, f"An array of shape {source.shape}")


def to_rgb(values: NDArray[Any], settings: InputSettings, name: str) -> Pixels:
    """[H, W] or [H, W, bands], as a file with these values would be read."""
    try:
        return Raster(np.atleast_3d(values)).to_rgb(settings.bands, settings.pixel_range)
    except Unsuited as error:
        raise UserError(f"{name}: {error}") from None


def read_ahead(sources: Iterable[Source], far: bool, settings: InputSettings = UNSET) -> Iterator[Pixels | UserError]:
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
                pending.append(pool.submit(_attempt, source, settings))
            while len(pending) > depth * on_disk:
                pixels = pending.popleft().result()
                if not isinstance(pixels, UserError):
                    depth = min(MOST_AHEAD if far else threads, BYTES_AHEAD // pixels.nbytes)
                yield pixels
            if not on_disk:  # a camera may fill this buffer again, or a PIL image be closed, once the next is taken
                yield _attempt(source, settings)
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _attempt(source: Source, settings: InputSettings) -> Pixels | UserError:
    try:
        return read_pixels(source, settings)
    except UserError as error:
        return error


def _has_bands_last(array: NDArray[Any]) -> bool:
    return array.ndim == 2 or array.shape[2] <= array.shape[0]


def _from_pillow(image: Image.Image, settings: InputSettings) -> NDArray[Any]:
    """The values that reading the same file by its path would give."""
    image = ImageOps.exif_transpose(image)
    # Pillow's own conversion clips at 255.
    if image.mode.startswith("I;16") or (image.mode in ("I", "F") and settings.pixel_range):
        return np.asarray(image)
    if image.mode in ("I", "F"):
        raise UserError(f"A PIL image of mode {image.mode} has no fixed range. Scale it to 8-bit RGB first.")
    return np.array(image if image.mode == "RGBA" else image.convert("RGB"))
