"""Decoding images, alike for every command."""

import logging
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.errors import UserError

log = logging.getLogger(__name__)

JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".jp2"}
IMAGE_SUFFIXES = JPEG_SUFFIXES | {".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif", ".ppm", ".pgm"}
DARK = "it has 16 bits but uses at most the lowest 12, and so reads as nearly black"
MAX_PIXELS = 2**30  # OpenCV refuses more from the header alone


def read_image(path: str | Path, ignore_exif: bool = False, checked: bool = True) -> NDArray[np.uint8]:
    """Any image as RGB [H, W, 3], upright unless `ignore_exif`. A data set's images are `checked` when it is opened."""
    try:
        data = Path(path).read_bytes()
        image = decode(data, cv2.IMREAD_COLOR_RGB, ignore_exif)
        if not checked and is_dark(data, image):
            log.warning(f"{path}: {DARK}. Scale it to the full range.")
        return image
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}. Replace or remove the file.") from None


def is_dark(data: bytes, decoded: NDArray[np.uint8]) -> bool:
    """Whether a file that was decoded to 8 bits has 16, of which it uses only the lowest 12."""
    if decoded.max() > 16:
        return False
    deep = decode(data, cv2.IMREAD_ANYDEPTH)
    return bool(deep.dtype == np.uint16 and deep.any())


def decode(data: bytes, mode: int, ignore_exif: bool = False) -> NDArray[Any]:
    """Decode from memory, where a truncated file fails; `cv2.imread` would fill the rest with grey."""
    if not data:
        raise ValueError("the image file is empty")
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), mode | ignore_exif * cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error:
        raise ValueError(f"the image is damaged, or too large (the limit is {MAX_PIXELS:,} pixels)") from None
    if image is None:
        raise ValueError("the file is truncated, damaged or not an image")
    return cast(NDArray[Any], image)
