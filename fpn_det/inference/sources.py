"""The things that a detector accepts as an image."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fpn_det.data.images import read_image
from fpn_det.errors import UserError
from fpn_det.records import Record

Pixels = NDArray[np.uint8]
Source = str | os.PathLike[str] | Pixels | Image.Image | Record


def read_pixels(source: Source) -> Pixels:
    """RGB uint8 [H, W, 3], in memory that torch can share."""
    if isinstance(source, Record):
        return read_image(source.path, source.ignore_exif)
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source).expanduser())
    if isinstance(source, Image.Image):
        source = _from_pillow(source)
    if not isinstance(source, np.ndarray):
        raise UserError(f"Got a {type(source).__name__} for an image. Pass a path, a PIL image or a NumPy array.")
    if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
        raise UserError(
            f"Got a {source.dtype} array of shape {source.shape} for an image. "
            "Pass uint8 RGB values from 0 to 255, of shape (height, width, 3)."
        )
    return np.require(source, requirements=["C_CONTIGUOUS", "WRITEABLE"])


def read_ahead(sources: Iterable[Source], depth: int) -> Iterator[Pixels]:
    """Decode on other threads, in order, at most `depth` images ahead of the consumer."""
    with ThreadPoolExecutor(max_workers=4) as pool:
        pending: deque[Future[Pixels]] = deque()
        for source in sources:
            # An array may be a buffer that a camera fills again, and a PIL image may be closed by then: take them now.
            on_disk = isinstance(source, str | os.PathLike | Record)
            pending.append(pool.submit(read_pixels, source if on_disk else read_pixels(source).copy()))
            if len(pending) > depth:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _from_pillow(image: Image.Image) -> Pixels:
    """The pixels that reading the same file by its path would give."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise UserError(f"A PIL image of mode {image.mode} has no fixed range. Scale it to 8-bit RGB first.")
    return np.array(image.convert("RGB"))
