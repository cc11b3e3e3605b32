"""Decoding images, alike for every command."""

from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.errors import UserError

JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".jp2"}
IMAGE_SUFFIXES = JPEG_SUFFIXES | {".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif", ".ppm", ".pgm"}
MAX_PIXELS = 2**30  # OpenCV refuses more from the header alone


def read_image(path: str | Path, ignore_exif: bool = False) -> NDArray[np.uint8]:
    """Any image as RGB [H, W, 3], upright unless `ignore_exif`."""
    try:
        return decode(Path(path).read_bytes(), cv2.IMREAD_COLOR_RGB, ignore_exif)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}. Replace or remove the file.") from None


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
