"""Images with more than 8 bits or many bands: find their pixel range, and check the `input` settings against them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.decoding.ranges import describe_lost_contrast, fit_range, span_of, suits
from fpn_det.data.decoding.raster import Unsuited, choose_bands
from fpn_det.data.verify.image_check import Facts
from fpn_det.data.verify.problems import Findings, Problem
from fpn_det.records import Bands, Split
from fpn_det.schema.input import InputSettings


def gather_bands(images: Sequence[Facts | None]) -> Bands | None:
    """None unless the images were opened."""
    known = [facts for facts in images if facts]
    if len(known) < len(images):
        return None
    deepest = max((len(facts.levels) for facts in known), default=0)
    levels = np.full((len(known), deepest, 2), np.nan)
    for row, facts in zip(levels, known, strict=True):
        if facts.levels:
            row[: len(facts.levels)] = facts.levels
    counts = np.array([facts.bands for facts in known], np.int64)
    return Bands(counts, levels, np.array([facts.white for facts in known], np.float64))


def with_range(
    settings: InputSettings, train: Split, continued: InputSettings | None, first_weights: InputSettings | None
) -> InputSettings:
    """Fill in `pixel_range` if it is unset.

    It comes from the resumed run, else from the initial weights if their range suits the training split, else from that
    split.
    """
    if settings.pixel_range:
        return settings
    if continued:  # also where it has none, as in release 0.1.0
        return replace(settings, pixel_range=continued.pixel_range)
    own = fit_range(_spans(train, settings))
    earlier = first_weights.pixel_range if first_weights else None
    if own and earlier:
        slack = (earlier[1] - earlier[0]) / 20
        own = earlier if suits(own, (earlier[0] - slack, earlier[1] + slack)) else own
    return replace(settings, pixel_range=own or earlier)


def describe_range(settings: InputSettings) -> str:
    if not settings.pixel_range:
        return ""
    black, white = settings.pixel_range
    return f"In images of more than 8 bits, {black:g} is black and {white:g} is white (input.pixel_range)."


def check_bands(split: Split, settings: InputSettings) -> list[Problem]:
    """Report the images that lack a chosen band or lose their contrast, and the bands that are not used."""
    if not split.bands:
        return []
    findings = Findings(split=split.name)
    counts = split.bands.counts
    for count in np.unique(counts).tolist():
        images = np.flatnonzero(counts == count).tolist()
        try:
            used = len(set(choose_bands(count, settings.bands)))
        except Unsuited as error:
            for image in images:
                findings.add("error", "missing_band", str(split[image].path), error.what, f"{error.cure}.")
            continue
        if used < count and not settings.bands:
            what = f"it has {count} bands, like {len(images):,} of the {len(split):,} images"
            action = "The first three bands are read as R, G and B." if used == 3 else "The first band is read as grey."
            findings.add(
                "note", "unused_bands", str(split[images[0]].path), what, f"{action} Set input.bands to choose others."
            )
    spans = _spans(split, settings)
    for image in np.flatnonzero(np.isfinite(spans).all(1)).tolist():
        white = split.bands.whites[image]
        pixel_range = settings.pixel_range or (white and (0, white))
        if pixel_range and (loss := describe_lost_contrast(spans[image], pixel_range)):
            action = (
                "The image is used unchanged. If it shows objects, set input.pixel_range, or rescale its values to "
                "match the other images."
            )
            findings.add("warning", "dark_image", str(split[image].path), loss, action)
    return findings.problems


def _spans(split: Split, settings: InputSettings) -> NDArray[np.float64]:
    """[I, 2] the lowest and highest value in each image's chosen bands. NaN where it has 8 bits, or lacks them."""
    spans = np.full((len(split), 2), np.nan)
    if split.bands:
        counts, levels = split.bands.counts, split.bands.levels
        for count in np.unique(counts[counts <= levels.shape[1]]).tolist():
            with suppress(Unsuited):
                spans[counts == count] = span_of(levels[counts == count][:, choose_bands(count, settings.bands)])
    return spans
