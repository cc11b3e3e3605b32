"""Box arithmetic for scoring, in float64."""

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.float64]


def to_xywh(boxes: Boxes) -> Boxes:
    """Corners to COCO's x y w h, giving back the widths that a file had.

    (x + w) - x is not always w, and that last bit decides a match whose IoU lies exactly on a threshold.
    """
    start, end = boxes[:, :2], boxes[:, 2:]
    decimal = (end - start).round(9)
    return np.hstack([start, np.where(start + decimal == end, decimal, end - start)])


def area(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def shared_area(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    """[..., 4] against [..., 4], broadcast."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    return sides[..., 0].clip(0) * sides[..., 1].clip(0)


def overlaps(found: Boxes, truth: Boxes, crowd: bool = False) -> NDArray[np.float64]:
    """IoU: [N, 4], [G, 4] -> [N, G]. Against a crowd, it is the share of the found box that lies inside."""
    shared = shared_area(found[:, None], truth)
    whole = area(found)[:, None] if crowd else area(found)[:, None] + area(truth) - shared
    return np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0)
