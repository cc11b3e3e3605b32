"""Decoding images, alike for every command."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.decoding import jpeg
from fpn_det.data.decoding.heif import avif_orientation, count_heic, read_heic
from fpn_det.data.decoding.ranges import describe_lost_contrast, fit_range, span_of
from fpn_det.data.decoding.raster import DAMAGED, TOO_LARGE, Raster, Unsuited, choose_bands, turn
from fpn_det.errors import UserError
from fpn_det.schema.model import InputSettings

log = logging.getLogger(__name__)

JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".jp2"}
HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".gif", ".ppm", ".pgm"}
IMAGE_SUFFIXES |= JPEG_SUFFIXES | HEIC_SUFFIXES

# A file's first bytes say what it is, and its name often does not.
HEADER = 64  # bytes
TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
AVIF = re.compile(rb"....ftyp(.{4}){0,8}avi[fs]", re.DOTALL)
HEIC = re.compile(rb"....ftyp(hei[cmsx]|hev[cmsx]|m[is]f1)", re.DOTALL)
DEEP_PNG = re.compile(rb"\x89PNG.{20}\x10", re.DOTALL)
DEEP_JPEG_2000 = re.compile(rb"\0\0\0\x0cjP  .{,256}?ihdr.{10}[\x08-\x0f]", re.DOTALL)
PORTABLE_MAP = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d{1,9})){3}")  # its third number is the value of white

LUMA = np.array([4899, 9617, 1868], np.int32)  # of 2**14, as OpenCV's file readers weigh R, G and B
UNSET = InputSettings()


def read_image(
    path: str | Path, ignore_exif: bool = False, checked: bool = True, settings: InputSettings = UNSET
) -> NDArray[np.uint8]:
    """Any image as RGB [H, W, 3], by the bands and the range in `settings`, and upright unless `ignore_exif`.

    A data set's images are `checked` when it is opened.
    """
    try:
        data = Path(path).read_bytes()
        # Without a range, OpenCV makes 8 bits of the formats that it reads well.
        needs_values = settings.pixel_range or TIFF.match(data) or HEIC.match(data)
        raster = read_raster(data, ignore_exif) if needs_values or not checked else None
        if raster and not checked:
            _warn_of_lost_contrast(raster, path, settings)
            if raster.pages > 1:
                log.warning(f"{path}: only the first of its {raster.pages:,} pages is read. Save each as a file.")
        if not (raster and needs_values):
            raster = Raster(decode(data, cv2.IMREAD_COLOR_RGB, ignore_exif, checked))
        return raster.to_rgb(settings.bands, settings.pixel_range)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    except Unsuited as error:
        raise UserError(f"{path}: {error}") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}. Replace or remove the file.") from None


def count_pages(path: Path) -> int:
    """The pictures in a TIFF or HEIC file that has been read. Any other has one."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        start = file.read(HEADER)
        file.seek(0)
        if TIFF.match(start):
            from fpn_det.data.decoding import tiff

            return tiff.count_pages(file)
        if HEIC.match(start) and not AVIF.match(start):
            return count_heic(file)
    return 1


def _warn_of_lost_contrast(raster: Raster, path: str | Path, settings: InputSettings) -> None:
    if raster.is_deep:
        levels = raster.levels(sorted(set(choose_bands(raster.values.shape[2], settings.bands))))
        pixel_range = settings.pixel_range or raster.nominal_range(levels)
        if what := describe_lost_contrast(span_of(levels), pixel_range):
            log.warning(f"{path}: {what}. Set input.pixel_range to suit it, or train on such images.")


def read_raster(data: bytes, ignore_exif: bool = False) -> Raster | None:
    """The values of a file that OpenCV would not give in full as 8-bit RGB. None for any other."""
    if TIFF.match(data):
        from fpn_det.data.decoding.tiff import read_tiff  # tifffile is slow to import

        return read_tiff(data, ignore_exif)
    if HEIC.match(data) and not AVIF.match(data):
        return read_heic(data, ignore_exif)
    portable = PORTABLE_MAP.match(data)
    if DEEP_PNG.match(data) or DEEP_JPEG_2000.match(data) or (portable and int(portable[1]) > 255):
        values = np.atleast_3d(decode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR, ignore_exif))
        return Raster(values[..., 2::-1])
    return None


def to_grey(raster: Raster, levels: NDArray[np.float64] | None) -> NDArray[np.uint8]:
    """What the picture shows, whatever the settings. A deep one goes by its own `levels`."""
    own = None if levels is None else fit_range(span_of(levels[choose_bands(len(levels), None)])[None])
    pixels = raster.to_rgb(None, own or (0, 1))
    return np.array([(row @ LUMA + 2**13) >> 14 for row in pixels], np.uint8)


def decode(data: bytes, mode: int, ignore_exif: bool = False, checked: bool = True) -> NDArray[Any]:
    """Decode from memory, where a truncated file fails; `cv2.imread` would fill the rest with grey."""
    if not data:
        raise ValueError("the image file is empty")
    if AVIF.match(data) and not ignore_exif and (orientation := avif_orientation(data)) != 1:
        return np.ascontiguousarray(turn(decode(data, mode, ignore_exif=True), orientation))
    image = _imdecode(data, mode, ignore_exif)
    if data.startswith(jpeg.START):
        # Only the check of a data set decodes to grey. It is done once, and can take its time.
        thorough = mode == cv2.IMREAD_GRAYSCALE
        if not checked and (image is None or jpeg.may_be_cut(data, image, thorough)) and jpeg.is_cut(data):
            raise jpeg.CutShort(image)
        if image is None and not (checked and jpeg.is_cut(data)):
            image = _imdecode(data + jpeg.END, mode, ignore_exif)
    if image is None:
        raise ValueError(DAMAGED)
    return image


def _imdecode(data: bytes, mode: int, ignore_exif: bool) -> NDArray[Any] | None:
    flags = mode | cv2.IMREAD_IGNORE_ORIENTATION if ignore_exif else mode
    try:
        return cast(NDArray[Any] | None, cv2.imdecode(np.frombuffer(data, np.uint8), flags))
    except cv2.error:
        raise ValueError(f"the image is damaged, or {TOO_LARGE}") from None
