"""TIFF of any depth and number of bands. libtiff would drop the bands that GDAL tags as extras, or blend by them."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile, TiffPage

from fpn_det.data.decoding.raster import DAMAGED, MAX_PIXELS, ORIENTATION_TAG, TOO_LARGE, Raster, turn

NO_DATA_TAG = 42113  # GDAL's
MAX_BYTES = 8 * MAX_PIXELS
NARROWEST_PAGE = 16

# tifffile warns about tags that we do not use, without naming the file. Only our own calls are silenced.
_reading = ContextVar("reading", default=False)
logging.getLogger(tifffile.__name__).addFilter(lambda _: not _reading.get())


class _Refused(ValueError):
    pass


@contextmanager
def _opened(file: Any) -> Iterator[TiffFile]:
    token = _reading.set(True)
    try:
        with TiffFile(file) as tiff:
            yield tiff
    except (_Refused, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own
        raise ValueError(f"{DAMAGED} ({error})") from None
    finally:
        _reading.reset(token)


def count_pages(file: Any) -> int:
    with _opened(file) as tiff:
        return _count_pages(tiff)


def read_tiff(data: bytes, ignore_exif: bool) -> Raster | None:
    """The first page, or None if it is in a colour space that only libtiff converts."""
    with _opened(io.BytesIO(data)) as tiff:
        page = tiff.pages.first
        pages = _count_pages(tiff)
        if not _is_understood(page):
            return None
        orientation = 1 if ignore_exif else page.tags.valueof(ORIENTATION_TAG, 1)
        no_data = page.tags.valueof(NO_DATA_TAG)
        return Raster(
            turn(_as_light(_read_bands(tiff), page), orientation),
            float(no_data.replace(",", ".")) if no_data else None,
            pages,
            page.bitspersample,
            page.photometric == PHOTOMETRIC.RGB,
        )


def _is_understood(page: TiffPage) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression == COMPRESSION.JPEG  # whose decoder gives RGB
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return page.bitspersample == 8 and page.samplesperpixel >= 4
    return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)


def _count_pages(tiff: TiffFile) -> int:
    """Count the pages, without overviews and masks."""
    if _band_axis(tiff) is not None:
        return 1
    pages = (page.aspage() for page in tiff.pages)
    count = sum(not (page.is_reduced or page.is_mask) for page in pages)
    return max(count, (tiff.imagej_metadata or {}).get("images", 1))  # ImageJ may list only the first


def _band_axis(tiff: TiffFile) -> int | None:
    """Where one image's bands lie across pages, as ImageJ and OME store channels, and tifffile an array [H, W, 5]."""
    if not (tiff.is_imagej or tiff.is_ome or tiff.is_shaped) or len(tiff.series) != 1:
        return None
    series = tiff.series[0]
    if series.axes == "CYX":
        return 0
    return 2 if series.axes == "QYX" and series.shape[2] < min(NARROWEST_PAGE, *series.shape[:2]) else None


def _read_bands(tiff: TiffFile) -> NDArray[Any]:
    page = tiff.pages.first
    axis = _band_axis(tiff)
    source = page if axis is None else tiff.series[0]
    if page.imagelength * page.imagewidth > MAX_PIXELS or source.nbytes > MAX_BYTES:
        raise _Refused(f"the image is {TOO_LARGE[:-1]} and {MAX_BYTES >> 30} GB)")
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > tiff.filehandle.size or not math.prod(source.shape):
        raise _Refused(DAMAGED)
    if source.dtype is None or source.dtype.kind not in "buif" or page.imagedepth > 1:
        raise _Refused("it holds complex numbers or a 3D volume, not a 2D image")
    if axis is not None:
        return np.moveaxis(source.asarray(maxworkers=1), axis, 2)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, samples], of which one is 1
    return np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)


def _as_light(values: NDArray[Any], page: TiffPage) -> NDArray[Any]:
    """Convert palette indices and ink values to colours, with libtiff's arithmetic."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        assert page.colormap is not None
        colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return colours.astype(np.uint8).take(values[..., 0], axis=0)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        light = 255 - values.astype(np.uint16)
        return (light[..., :3] * light[..., 3:4] // 255).astype(np.uint8)
    if values.dtype.kind not in "bu":
        return values
    white = 2**page.bitspersample - 1
    if white < 255:
        values = values.astype(np.uint16) * 255 // white
        white = 255
        values = values.astype(np.uint8)
    return white - values if page.photometric == PHOTOMETRIC.MINISWHITE else values
