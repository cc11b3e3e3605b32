"""An image's values as its file holds them, and how they become 8-bit RGB."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

MAX_PIXELS = 2**30  # OpenCV refuses more from the header alone
TOO_LARGE = f"too large (the limit is {MAX_PIXELS:,} pixels)"
DAMAGED = "the file is truncated, damaged or not an image"
ORIENTATION_TAG = 274
CUSTOMARY_FILL = (-9999, -32767, -32768, -99999)  # and the lowest values of the wider types
OVERSHOOT = 2  # floats that are meant to lie from 0 to 1 may pass 1 a little, as reflectances do
VALUES_AT_ONCE = 2**20


class Unsuited(ValueError):
    """The file is valid, but cannot be read with the `input` settings or the installed packages."""

    def __init__(self, what: str, cure: str) -> None:
        super().__init__(f"{what}. {cure}.")
        self.what = what
        self.cure = cure


@dataclass(frozen=True)
class Raster:
    values: NDArray[Any]  # [H, W, bands]
    no_data: float | None = None
    pages: int = 1  # in the file, of which this is the first
    bits: int = 16  # that integers fill, for a model without a range
    rounds: bool = False  # without a range, 16 bits are rounded to 8 and not cut, as libtiff does for RGB

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    def to_rgb(self, bands: Sequence[int] | None, pixel_range: Sequence[float] | None) -> NDArray[np.uint8]:
        chosen = choose_bands(self.values.shape[2], bands)
        if not self.is_deep:
            is_rgb = chosen == list(range(self.values.shape[2]))
            return np.ascontiguousarray(self.values if is_rgb else self.values[..., chosen])
        distinct = chosen[:1] if len(set(chosen)) == 1 else chosen
        low, high = pixel_range or self.nominal_range(self.levels(distinct) if self.values.dtype.kind == "f" else None)
        pixels = np.empty((*self.values.shape[:2], 3), np.uint8)
        rows = max(VALUES_AT_ONCE // pixels.shape[1], 1)
        for top in range(0, len(pixels), rows):  # in strips, as doubles are many times the image's size
            strip = self.values[top : top + rows, :, distinct]
            with np.errstate(all="ignore"):
                shares = (strip.astype(np.float64) - low) / (high - low)
                scaled = shares * 255 + 0.5 if self.rounds and not pixel_range else shares * 256
                pixels[top : top + rows] = np.where(self._is_missing(strip), 0, scaled.clip(0, 255))
        return pixels

    def nominal_range(self, levels: NDArray[np.float64] | None) -> tuple[float, float]:
        """The range that the data type implies. For floats it is inferred from their `levels`."""
        kind = self.values.dtype
        if kind.kind in "iu" and kind.itemsize <= 2:
            return 0, 2 ** min(self.bits, 8 * kind.itemsize) - 1
        if levels is not None and not (abs(levels) > OVERSHOOT).any():
            return 0, 1
        raise Unsuited(
            f"its {kind} values have no fixed range, and the model has no input.pixel_range",
            "Give the values of black and white, as in input.pixel_range=[0,4095]",
        )

    def levels(self, bands: Sequence[int] | None = None) -> NDArray[np.float64]:
        """[bands, 2] the lowest and highest value, without lone pixels and fill. NaN for a band without any."""
        unfilled = ~self._fill()
        chosen = range(self.values.shape[2]) if bands is None else bands
        return np.array([self._band_levels(self.values[..., band], unfilled) for band in chosen], np.float64)

    def _band_levels(self, band: NDArray[Any], unfilled: NDArray[np.bool_]) -> tuple[float, float]:
        present = ~self._is_missing(band)
        if not present.any():
            return np.nan, np.nan
        inner = present & unfilled
        if inner.any():
            # A median removes dead and hot pixels. Unlike a percentile, it keeps a small object in a large image.
            with np.errstate(over="ignore"):
                smooth = cv2.medianBlur(np.where(inner, band, band.flat[inner.argmax()]).astype(np.float32), 3)
            low, high = cv2.minMaxLoc(smooth, inner.view(np.uint8))[:2]
            if low < high:
                return low, high
        return band[present].min(), band[present].max()

    def _is_missing(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        missing = ~np.isfinite(values)
        return missing if self.no_data is None else missing | (values == self.no_data)

    def _fill(self) -> NDArray[np.bool_]:
        """Find a mosaic's no-data margin, which files often do not declare.

        Zeros over most of an image are background.
        """
        zeros = np.asarray(~self.values.any(2))
        fill = zeros if zeros.mean() < 0.5 else np.zeros_like(zeros)
        first = self.values[..., 0]
        if first.dtype.kind == "u":
            return np.asarray(fill | (self.values == np.iinfo(first.dtype).max).all(2))
        lowest = float(first.min(initial=0, where=np.isfinite(first)))
        is_customary = lowest in CUSTOMARY_FILL or lowest <= 1 - 2**31
        return np.asarray(fill | (first == lowest)) if is_customary else fill


def choose_bands(count: int, bands: Sequence[int] | None) -> list[int]:
    """The indices of R, G and B among `count` bands. `bands` count from 1, and a grey image is its own R, G and B."""
    if not bands:
        return [0, 1, 2] if count >= 3 else [0, 0, 0]
    if count == 1 and max(bands) <= 3:
        return [0, 0, 0]
    if max(bands) > count:
        raise Unsuited(
            f"it has {count} band{'s' if count > 1 else ''}, and input.bands asks for band {max(bands)}",
            "Use images that have that band, or change input.bands",
        )
    return [band - 1 for band in bands] * (3 // len(bands))


def turn(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Rotate and flip the stored image to be upright, given its EXIF or TIFF orientation number."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values
