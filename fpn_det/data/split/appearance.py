"""Compare images by their thumbnails, to find copies that were saved again or mirrored, and views of one scene."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

THUMBNAIL_SIDE = 16
# Two thumbnails show one picture if no cell differs by more than this many grey levels, nor by more than this share
# of their contrast: flat pictures are told apart by small details.
TOLERANCE = 6
SHARE_OF_CONTRAST = 1 / 8
SIMILAR = 0.5  # the cosine between two pictures' edges, below which they are never related
SAME_SCENE = 9  # standard deviations above chance: many, since a large set has many pairs
EDGE = 8  # grey levels between two cells. Larger steps count no more, so that one object cannot outweigh the scene.
NEIGHBOURS = 4
PAIRS_AT_ONCE = 2**14

Thumbnails = NDArray[np.uint8]  # [N, side, side], grey
Links = NDArray[np.int64]  # [2, N] pairs of indices


def _orientations(squares: NDArray[Any]) -> list[NDArray[Any]]:
    """The eight ways to rotate and mirror [..., side, side]."""
    return [np.rot90(face, turns, (-2, -1)) for face in (squares, squares[..., ::-1]) for turns in range(4)]


def _pattern() -> NDArray[np.float64]:
    """Random weights that are the same in all orientations. Changing them would change every user's split."""
    noise = np.random.RandomState(0).normal(size=(THUMBNAIL_SIDE, THUMBNAIL_SIDE))  # NumPy never changes this stream
    weights = np.sum(_orientations(noise), axis=0)
    return np.asarray(weights / np.linalg.norm(weights))


_PATTERN = _pattern()
# More would let compression move a picture's key. Fewer would give all pictures of a fixed camera the same one.
_KEY_CYCLES = 6


def summarise(grey: NDArray[np.uint8]) -> tuple[bytes, float | None]:
    """A picture's thumbnail, and its key, which a blank one lacks.

    Keys spread evenly from 0 to 1, as hashes do. But saving again, resizing or mirroring hardly changes them.
    """
    height, width = np.minimum(grey.shape, 8 * THUMBNAIL_SIDE).tolist()
    small = cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA).astype(np.float64)
    cells = np.asarray(cv2.resize(small, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA), np.float64)
    thumbnail = cells.round().astype(np.uint8).tobytes()
    if cells.std() < 1:
        return thumbnail, None
    return thumbnail, float(((cells - cells.mean()) / cells.std() * _PATTERN).sum() * _KEY_CYCLES % 1)


def find_copies(wanted: Thumbnails, among: Thumbnails) -> Links:
    """Link each of `wanted` to those of `among` that show the same picture, in any orientation, the closest first."""
    from scipy.spatial import KDTree  # slow to import, and scoring a results file does without

    ranked = np.sort(wanted.reshape(-1, THUMBNAIL_SIDE**2), axis=1, kind="stable")
    tolerances = np.minimum((ranked[:, -THUMBNAIL_SIDE] - ranked[:, THUMBNAIL_SIDE]) * SHARE_OF_CONTRAST, TOLERANCE)
    lively = np.flatnonzero(tolerances >= 2)
    # A tree over 4×4 means finds the candidates without comparing all pairs.
    tree = KDTree(_coarse(among).reshape(-1, 16))
    links, errors = [], []
    for turned, coarse in zip(_orientations(wanted), _orientations(_coarse(wanted[lively])), strict=True):
        _, nearest = tree.query(coarse.reshape(-1, 16), NEIGHBOURS, p=np.inf, distance_upper_bound=TOLERANCE / 3)
        rows, ranks = np.nonzero(nearest < len(among))
        pairs = np.stack([lively[rows], nearest[rows, ranks]])
        difference = abs(turned[pairs[0]].astype(np.int16) - among[pairs[1]])
        close = difference.max((1, 2)) <= tolerances[pairs[0]]
        links.append(pairs[:, close])
        errors.append(difference[close].sum((1, 2)))
    return np.hstack(links)[:, np.hstack(errors).argsort(kind="stable")]


def find_scenes(thumbnails: Thumbnails) -> Links:
    """Link the pictures that have most of their edges in the same places."""
    from scipy.spatial import KDTree

    # Two objects on a plain background may well coincide, so only pictures with detail all over are judged.
    detailed = np.flatnonzero((abs(_edges(thumbnails)) >= 2).mean(1) > 0.5)
    coarse = _coarse(thumbnails[detailed]).reshape(-1, 16)
    coarse -= coarse.mean(1, keepdims=True)
    coarse /= np.linalg.norm(coarse, axis=1, keepdims=True).clip(1)
    _, nearest = KDTree(coarse).query(coarse, 2 * NEIGHBOURS, eps=1, distance_upper_bound=0.5)
    rows, ranks = np.nonzero(nearest < len(detailed))
    pairs = detailed[np.stack([rows, nearest[rows, ranks]])]
    return pairs[:, resemblance(thumbnails, pairs) >= SAME_SCENE]


def resemblance(thumbnails: Thumbnails, pairs: Links) -> NDArray[np.float64]:
    """How far the edges of each pair agree, in standard deviations above what unrelated pictures do by chance."""
    chunks = np.array_split(pairs, pairs.shape[1] // PAIRS_AT_ONCE + 1, axis=1)
    return np.hstack([_resemblance(thumbnails[first], thumbnails[second]) for first, second in chunks])


def _resemblance(first: Thumbnails, second: Thumbnails) -> NDArray[np.float64]:
    edges = np.stack([_edges(first), _edges(second)]).astype(np.float32)
    edges /= np.linalg.norm(edges, axis=2, keepdims=True).clip(1)
    cosines = (edges[0] * edges[1]).sum(1)
    similar = cosines >= SIMILAR
    # Smooth pictures agree by chance more often. Bartlett's formula gives the variance from their power spectra.
    maps = edges[:, similar].reshape(2, -1, 2, THUMBNAIL_SIDE - 1, THUMBNAIL_SIDE)
    power = abs(np.fft.fft2(maps, norm="ortho")) ** 2
    deviations = np.sqrt((power[0] * power[1]).sum((1, 2, 3)))
    scores = np.zeros(len(cosines))
    scores[similar] = np.arctanh(cosines[similar].clip(max=0.999)) / deviations
    return scores


def _edges(thumbnails: Thumbnails) -> NDArray[np.int16]:
    count = THUMBNAIL_SIDE * (THUMBNAIL_SIDE - 1)
    cells = thumbnails.astype(np.int16)
    steps = [np.diff(rows, axis=1).reshape(-1, count) for rows in (cells, cells.transpose(0, 2, 1))]
    return np.hstack(steps).clip(-EDGE, EDGE)


def _coarse(thumbnails: Thumbnails) -> NDArray[np.float64]:
    cell = THUMBNAIL_SIDE // 4
    return np.asarray(thumbnails.reshape(-1, 4, cell, 4, cell).mean((2, 4)))
