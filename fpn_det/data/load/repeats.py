"""Repeat-factor sampling, which shows the images of rare classes more often (LVIS: Gupta et al., 2019)."""

import numpy as np
from numpy.typing import NDArray

from fpn_det.records import Split


def repeat_factors(split: Split, threshold: float) -> NDArray[np.float64]:
    """How often an epoch shows each image: sqrt(threshold / the share of images with its rarest class), or once."""
    keep = split.is_target
    classes = len(split.classes)
    images, labels = np.divmod(np.unique(split.owners[keep] * classes + split.objects.labels[keep]), classes)
    shares = np.bincount(labels)[labels] / len(split)
    factors = np.ones(len(split))
    np.maximum.at(factors, images, np.sqrt(threshold / shares))
    return factors


def round_repeats(factors: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.int64]:
    """Each factor rounded up or down, so that it is right on average, and the total is always within one of theirs."""
    order = rng.permutation(len(factors))
    counts = factors.astype(np.int64)
    # The fractions lie end to end, and a comb with a tooth at every whole number picks among them.
    teeth = np.floor((factors - counts)[order].cumsum() + rng.random()).astype(np.int64)
    counts[order] += np.diff(teeth, prepend=0)
    return counts
