"""Read HEIC and AVIF, whose container stores the image's rotation."""

import io
from typing import BinaryIO

import numpy as np
from PIL import Image

from fpn_det.data.decoding.raster import DAMAGED, MAX_PIXELS, ORIENTATION_TAG, TOO_LARGE, Raster, Unsuited, turn

TURNED_BACK = {6: 8, 8: 6}  # every other orientation undoes itself


def read_heic(data: bytes, ignore_exif: bool) -> Raster:
    try:
        import pillow_heif
    except ImportError:
        cure = "Run `pip install '.[heic]'` in the project's folder"
        raise Unsuited("reading HEIC needs the extra fpn-det[heic], which installs pillow-heif", cure) from None
    try:
        image = pillow_heif.open_heif(io.BytesIO(data))
        too_large = image.size[0] * image.size[1] > MAX_PIXELS
        upright = None if too_large else np.array(image.to_pillow().convert("RGB"))
    except (ValueError, EOFError, SyntaxError, RuntimeError, OSError):
        raise ValueError(DAMAGED) from None
    if upright is None:
        raise ValueError(f"the image is {TOO_LARGE}")
    orientation = (pillow_heif.set_orientation(image.info) or 1) if ignore_exif else 1
    return Raster(turn(upright, TURNED_BACK.get(orientation, orientation)), pages=len(image))


def count_heic(file: BinaryIO) -> int:
    import pillow_heif

    return len(pillow_heif.open_heif(file))


def avif_orientation(data: bytes) -> int:
    """Read the rotation from the container. OpenCV reads only EXIF, which encoders clear after moving it there."""
    try:
        with Image.open(io.BytesIO(data), formats=["AVIF"]) as image:
            return int(image.getexif().get(ORIENTATION_TAG, 1))
    except (OSError, Image.DecompressionBombError):
        return 1  # decoding will report any error
