"""From files, bytes, arrays and tensors to RGB pixels, alike for every command."""

import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fpn_det.data.decoding import jpeg
from fpn_det.data.decoding.heif import avif_orientation, count_heic, read_heic
from fpn_det.data.decoding.ranges import describe_lost_contrast, fit_range, span_of
from fpn_det.data.decoding.raster import DAMAGED, OVERSHOOT, TOO_LARGE, Raster, Unsuited, choose_bands, turn
from fpn_det.errors import UserError
from fpn_det.files import user_path
from fpn_det.records import Record
from fpn_det.schema.input import InputSettings

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

Pixels = NDArray[np.uint8]  # [H, W, 3] RGB
ImageLike = Union[str, os.PathLike[str], bytes, bytearray, Image.Image, NDArray[Any], "Tensor", Record]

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
USUAL_BANDS = 4  # at most: RGBA. More need `input.bands`
ROUNDING_ERROR = 1e-3  # by which a resized float tensor may pass 0 or 1


def to_pixels(image: ImageLike, settings: InputSettings = UNSET) -> Pixels:
    """Any image as RGB uint8 [H, W, 3], by the bands and the range in `settings`.

    Args:
        image: A path; a file's bytes; a PIL image; an array of [H, W] or [H, W, bands]; or a tensor of [bands, H, W],
            in uint8 or in floats from 0 to 1. Deeper arrays and tensors need `settings.pixel_range`.

    The result may share its memory with an array or a tensor.
    """
    if isinstance(image, Record):
        return image.read() if image.read else read_image(image.path, image.ignore_exif, settings=settings)
    if isinstance(image, str | os.PathLike):
        return read_image(user_path(Path(image)), checked=False, settings=settings)
    if isinstance(image, bytes | bytearray):
        return _decode_file(bytes(image), "An image given as bytes", settings)
    if isinstance(image, Image.Image):
        return to_rgb(_from_pillow(image, settings), settings, "A PIL image")
    if isinstance(image, np.ndarray):
        return _from_array(image, settings)
    if "torch" in sys.modules and isinstance(image, sys.modules["torch"].Tensor):
        return _from_tensor(image, settings)
    raise UserError(
        f"Got a {type(image).__name__} for an image. "
        "Pass a path, a file's bytes, a PIL image, a NumPy array or a torch tensor."
    )


def to_rgb(values: NDArray[Any], settings: InputSettings, name: str) -> Pixels:
    """[H, W] or [H, W, bands], as a file with these values would be read."""
    try:
        return Raster(np.atleast_3d(values)).to_rgb(settings.bands, settings.pixel_range)
    except Unsuited as error:
        raise UserError(f"{name}: {error}") from None


def _from_pillow(image: Image.Image, settings: InputSettings) -> NDArray[Any]:
    """The values that reading the same file by its path would give."""
    image = ImageOps.exif_transpose(image)
    # Pillow's own conversion clips at 255.
    if image.mode.startswith("I;16") or (image.mode in ("I", "F") and settings.pixel_range):
        return np.asarray(image)
    if image.mode in ("I", "F"):
        raise UserError(f"A PIL image of mode {image.mode} has no fixed range. Scale it to 8-bit RGB first.")
    return np.array(image if image.mode == "RGBA" else image.convert("RGB"))


def _from_array(array: NDArray[Any], settings: InputSettings) -> Pixels:
    if array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size:
        return array
    if not (_has_bands_last(array, settings) and _has_known_range(array, settings)):
        raise UserError(
            f"Got a {array.dtype} array of shape {array.shape} for an image. Pass uint8 values from 0 to 255, of shape "
            "(height, width, 3) for RGB or (height, width) for grey. Other values need a model with input.pixel_range."
        )
    return to_rgb(array, settings, f"An array of shape {array.shape}")


def _from_tensor(tensor: "Tensor", settings: InputSettings) -> Pixels:
    name = f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
    tensor = tensor.detach().cpu()
    values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if values.ndim == 3:
        values = values.transpose(1, 2, 0)
    if not _has_bands_last(values, settings):
        raise UserError(f"Got {name} for an image. Pass (3, height, width) for RGB or (1, height, width) for grey.")
    if values.dtype.kind == "f":
        low = values.min()
        high = values.max()
        is_scaled = low >= -ROUNDING_ERROR and high <= 1 + ROUNDING_ERROR
        if not settings.pixel_range:
            if not is_scaled:
                raise UserError(
                    f"Got {name} with values from {low:.3g} to {high:.3g} for an image. "
                    "Pass uint8, or floats from 0 to 1. Do not normalise them: the model does that."
                )
            values = np.rint(values * 255).astype(np.uint8)
        elif is_scaled and high > 0 and settings.pixel_range[1] > OVERSHOOT:
            raise UserError(
                f"Got {name} with values from 0 to 1 for an image, and input.pixel_range is "
                f"{list(settings.pixel_range)}. Pass the values as the image's file holds them, without scaling."
            )
    if not _has_known_range(values, settings):
        raise UserError(f"Got {name} for an image. Pass uint8, or floats from 0 to 1, or set input.pixel_range.")
    return to_rgb(values, settings, f"Got {name}")


def _has_bands_last(values: NDArray[Any], settings: InputSettings) -> bool:
    if not values.size or values.ndim not in (2, 3):
        return False
    height, _, bands = np.atleast_3d(values).shape
    return bands <= USUAL_BANDS or (bool(settings.bands) and bands <= height)


def _has_known_range(values: NDArray[Any], settings: InputSettings) -> bool:
    """Only a model that was trained on deeper values knows what they mean."""
    return values.dtype == np.uint8 or (bool(settings.pixel_range) and values.dtype.kind in "uif")


def read_image(
    path: str | Path, ignore_exif: bool = False, checked: bool = True, settings: InputSettings = UNSET
) -> NDArray[np.uint8]:
    """Any image as RGB [H, W, 3], by the bands and the range in `settings`, and upright unless `ignore_exif`.

    `checked` says that the file has already passed a data set's check, and need not be searched for damage again.
    """
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
    except ValueError as error:  # a path that no file can have
        raise UserError(f"{path}: {error}. Check the path.") from None
    return _decode_file(data, str(path), settings, ignore_exif, checked)


def _decode_file(
    data: bytes, name: str, settings: InputSettings, ignore_exif: bool = False, checked: bool = False
) -> Pixels:
    try:
        # Without a range, OpenCV makes 8 bits of the formats that it reads well.
        needs_values = settings.pixel_range or TIFF.match(data) or HEIC.match(data)
        raster = read_raster(data, ignore_exif) if needs_values or not checked else None
        if raster and not checked:
            _warn_of_lost_contrast(raster, name, settings)
            if raster.pages > 1:
                log.warning(f"{name}: only the first of its {raster.pages:,} pages is read. Save each as a file.")
        if not (raster and needs_values):
            raster = Raster(decode(data, cv2.IMREAD_COLOR_RGB, ignore_exif, checked))
        return raster.to_rgb(settings.bands, settings.pixel_range)
    except Unsuited as error:
        raise UserError(f"{name}: {error}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{name}: {error}. Replace or remove the file.") from None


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


def _warn_of_lost_contrast(raster: Raster, name: str, settings: InputSettings) -> None:
    if raster.is_deep:
        levels = raster.levels(sorted(set(choose_bands(raster.values.shape[2], settings.bands))))
        pixel_range = settings.pixel_range or raster.nominal_range(levels)
        if what := describe_lost_contrast(span_of(levels), pixel_range):
            log.warning(f"{name}: {what}. Set input.pixel_range to suit it, or train on such images.")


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
