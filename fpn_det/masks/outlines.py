"""From a mask to polygons with few enough corners to edit. Fill them by the even-odd rule, as COCO's tools do."""

from collections import defaultdict
from functools import reduce

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.masks.rle import Patch

Polygon = NDArray[np.int64]  # [K, 2] x and y in continuous pixels of the image

TOLERANCE = 0.9  # pixels: enough to straighten the stairs of a slanted edge, and too little to flatten a thin line


def outlines(patch: Patch) -> list[Polygon]:
    """A polygon for each connected part. It reaches the part's holes by cuts of no width."""
    if not patch.pixels.any():
        return []
    # Contours run through the centres of pixels. At twice the size, each such centre names a corner of a true pixel.
    doubled = cv2.resize(patch.pixels, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, [family] = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts = defaultdict(list)
    for index, (contour, parent) in enumerate(zip(contours, family[:, 3].tolist(), strict=True)):
        corners = (contour + 1) // 2
        fewer = cv2.approxPolyDP(corners, TOLERANCE, closed=True)
        ring = (fewer if len(fewer) >= 4 else corners)[:, 0] + np.array([patch.left, patch.top])
        parts[index if parent < 0 else parent].append(ring)
    return list(map(as_one, parts.values()))


def as_one(polygons: list[Polygon]) -> Polygon:
    """One polygon that walks to each further one at their nearest corners, around it, and back the same way."""

    def visit(ours: Polygon, theirs: Polygon) -> Polygon:
        i, j = divmod(int(np.square(ours[:, None] - theirs).sum(2).argmin()), len(theirs))
        return np.concatenate([ours[: i + 1], theirs[j:], theirs[: j + 1], ours[i:]])

    return reduce(visit, polygons)
