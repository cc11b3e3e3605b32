"""Choose images one at a time, by their uncertainty (`doubt`) weighted by their distance from earlier ones.

A class counts by the square root of its total uncertainty over the chosen images, so a common class cannot dominate.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.split.appearance import Thumbnails, find_copies
from fpn_det.data.split.groups import equal_links
from fpn_det.data.split.history import Mask, Pictures, Seen
from fpn_det.labelling.pool import Pool

LAYOUT_SIDE = 4  # cells of mean grey, by which pictures are compared
FARTHEST = 255.0  # grey levels
LEAST_GAIN = 0.01  # so that variety still orders the images in which the model finds nothing
SHORTLIST = 64  # images that are checked for copies at a time


class Choice(NamedTuple):
    image: int  # in the pool
    doubt: float  # of all its detections
    label: int | None  # the class that counted most, if it has any detection
    distance: float | None  # in grey levels, to the nearest image that is labelled or was chosen before
    nearest: int | None  # that image's place among the choices, if it is one of them


def find_labelled(pool: Pool, labelled: Pictures) -> Mask:
    """The pool's images that are labelled already: as the same file, a copy or a version."""
    return Seen(labelled, labelled[np.zeros(len(labelled), np.bool_)]).recognise(pool.pictures)[0]


def choose(pool: Pool, count: int, labelled: Pictures, excluded: Mask) -> list[Choice]:
    """Choose `count` images, or fewer if all the rest are `excluded` or are copies of chosen images."""
    pictures = pool.pictures
    doubts = pool.doubts
    size = len(pictures)
    files = equal_links(pictures.digests)[1]
    versions = equal_links(pictures.sources)[1]
    layouts = _layouts(pictures.thumbnails)
    distances = _distances(layouts, labelled)
    nearest = np.full(size, -1)
    covered = np.zeros(doubts.labels.max(initial=0) + 1)
    free = ~excluded
    choices: list[Choice] = []
    while len(choices) < count and free.any():
        gains = np.sqrt(covered[doubts.labels] + doubts.amounts) - np.sqrt(covered)[doubts.labels]
        worth = (np.bincount(doubts.images, gains, size) + LEAST_GAIN) * distances
        image = _best_original(worth, free, pictures.thumbnails, [choice.image for choice in choices])
        if image is None:
            break
        rows = slice(*doubts.images.searchsorted([image, image + 1]))
        labels = doubts.labels[rows]
        choices.append(
            Choice(
                image,
                float(doubts.amounts[rows].sum()),
                int(labels[gains[rows].argmax()]) if len(labels) else None,
                float(distances[image]) if distances[image] < FARTHEST else None,
                int(nearest[image]) if nearest[image] >= 0 else None,
            )
        )
        covered[labels] += doubts.amounts[rows]
        free &= (files != files[image]) & (versions != versions[image])
        to_chosen = np.linalg.norm(layouts - layouts[image], axis=1)
        nearest[to_chosen < distances] = len(choices) - 1
        distances = np.minimum(distances, to_chosen)
    return choices


def _best_original(worth: NDArray[np.floating], free: Mask, thumbnails: Thumbnails, chosen: list[int]) -> int | None:
    """The best free image that is not a copy of a chosen one. Copies found on the way are removed from `free`."""
    while len(rows := np.flatnonzero(free)):
        if len(rows) > SHORTLIST:
            cut = np.partition(worth[rows], -SHORTLIST)[-SHORTLIST]
            rows = np.r_[rows[worth[rows] > cut], rows[worth[rows] == cut][:SHORTLIST]]  # ties go by the pool's order
        if chosen:
            free[rows[find_copies(thumbnails[rows], thumbnails[chosen])[0]]] = False
        if len(rows := rows[free[rows]]):
            return int(rows[worth[rows].argmax()])
    return None


def _layouts(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Scaled so that the distance between two is the root mean square of their cells' differences."""
    cell = thumbnails.shape[1] // LAYOUT_SIDE
    cells = thumbnails.reshape(-1, LAYOUT_SIDE, cell, LAYOUT_SIDE, cell).mean((2, 4), np.float32)
    return np.asarray(cells.reshape(-1, LAYOUT_SIDE**2) / LAYOUT_SIDE, np.float32)


def _distances(layouts: NDArray[np.float32], labelled: Pictures) -> NDArray[np.float64]:
    from scipy.spatial import KDTree

    # A blank thumbnail stands for one that is not available.
    known = labelled.thumbnails[labelled.thumbnails.any((1, 2))]
    # With `eps` the search stays quick among very many, and the distance is at most that share too long.
    return np.minimum(KDTree(_layouts(known)).query(layouts, eps=0.5)[0], FARTHEST)
