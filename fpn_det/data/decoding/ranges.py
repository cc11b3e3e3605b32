"""The values that become black and white in images of more than 8 bits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))  # of the usual encodings, whose black is 0
ODD_IMAGES = 0.1  # the share at either end that may widen the range by only half
NEARLY_FLAT = 1 / 16  # of the range, as 12 bits are of 16


def span_of(levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """The lowest and highest over bands: [..., bands, 2] -> [..., 2]. NaN stands for no value."""
    return np.stack([np.fmin.reduce(levels[..., 0], -1), np.fmax.reduce(levels[..., 1], -1)], -1)


def fit_range(spans: NDArray[np.float64]) -> list[float] | None:
    """One range for images that have these [N, 2] lowest and highest values, or None if none has any."""
    lows, highs = spans[np.isfinite(spans).all(1)].T
    if not len(lows):
        return None
    usual_low = np.quantile(lows, ODD_IMAGES, method="lower")
    usual_high = np.quantile(highs, 1 - ODD_IMAGES, method="higher")
    margin = (usual_high - usual_low) / 2 or np.inf
    low = float(max(lows.min(), usual_low - margin))
    high = float(min(highs.max(), usual_high + margin))
    # Values that make good use of an encoding keep their colours.
    for white in WHITES:
        if suits((low, high), (0, white)):
            return [0.0, float(white)]
    if low == high:
        return sorted([0.0, 2 * high or 1.0])
    return [low, high]


def suits(span: Sequence[float], pixel_range: Sequence[float]) -> bool:
    """Whether the span lies in the range, and fills half of it."""
    (low, high), (black, white) = span, pixel_range
    return black <= low and high <= white and 2 * (high - low) >= white - black


def describe_lost_contrast(span: NDArray[np.float64], pixel_range: Sequence[float]) -> str | None:
    """Describe the loss of contrast, if the pixel range hides most of an image with this lowest and highest value."""
    (low, high), (black, white) = span, pixel_range
    shown = min(high, white) - max(low, black)
    if 2 * shown < high - low:
        fate = "mostly clipped to black or white"
    elif black != 0 or shown >= NEARLY_FLAT * white:  # in a range that was fitted, a flat image is an empty scene
        return None
    elif 0 < high <= NEARLY_FLAT * white:
        fate = "nearly black"
    elif low < high:
        fate = "almost without contrast"
    else:
        return None
    return f"its values range from {low:g} to {high:g}, so it is {fate} in the range {black:g} to {white:g}"
