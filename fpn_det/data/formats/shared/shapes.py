"""Convert the shapes of labelling tools to boxes and masks. Invalid input raises ValueError."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import hotcoco
import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from fpn_det.masks.rle import Patch, encode
from fpn_det.masks.segmentation import Size, to_rle

Points = NDArray[np.float64]  # [N, 2]

ELLIPSE_POINTS = 64
MAX_MASK_PIXELS = 2**28


class Shape(NamedTuple):
    box: tuple[float, ...]  # x1 y1 x2 y2
    polygons: tuple[Points, ...] = ()
    rle: bytes = b""  # at the image's size
    degrees: float = 0  # by which the rectangle inside `box` is rotated

    @property
    def has_mask(self) -> bool:
        return bool(self.polygons or self.rle)

    def scaled(self, x: float, y: float) -> "Shape":
        x1, y1, x2, y2 = self.box
        polygons = tuple(points * (x, y) for points in self.polygons)
        return self._replace(box=(x1 * x, y1 * y, x2 * x, y2 * y), polygons=polygons)

    def segmentation(self, size: Size) -> bytes:
        """The shape as the JSON of COCO's `segmentation` field."""
        if self.rle:
            return msgspec.json.encode({"size": size, "counts": self.rle.decode()})
        return msgspec.json.encode([points.ravel().tolist() for points in self.polygons])


def as_points(values: ArrayLike, at_least: int) -> Points:
    try:
        points = np.asarray(values, np.float64)
    except (ValueError, TypeError):
        points = np.zeros(0)
    if points.ndim != 2 or points.shape[1] != 2 or len(points) < at_least or not np.isfinite(points).all():
        raise ValueError(f"it needs {at_least} or more points, each of two numbers")
    return points


def around(points: Points) -> Shape:
    return Shape((*points.min(0).tolist(), *points.max(0).tolist()))


def rectangle(x1: float, y1: float, x2: float, y2: float, degrees: float = 0, pivot: ArrayLike | None = None) -> Shape:
    """A rectangle, rotated clockwise about `pivot`, which is its centre by default."""
    if not math.isfinite(x1 + y1 + x2 + y2 + degrees):
        raise ValueError("it lacks a coordinate")
    if not degrees:
        return Shape((x1, y1, x2, y2))
    corners = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], np.float64)
    pivot = corners.mean(0) if pivot is None else np.asarray(pivot)
    return around((_turn(corners - pivot, degrees) + pivot).round(9))._replace(degrees=degrees)


def polygon(values: ArrayLike) -> Shape:
    points = as_points(values, 3)
    return Shape(around(points).box, (points,))


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Shape:
    if not math.isfinite(x + y + radius_x + radius_y + degrees):
        raise ValueError("it lacks its centre or a radius")
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_POINTS, endpoint=False)
    outline = _turn(np.column_stack([radius_x * np.cos(angles), radius_y * np.sin(angles)]), degrees)
    half_width, half_height = np.hypot(*_turn(np.diag([radius_x, radius_y]), degrees)).tolist()
    return Shape((x - half_width, y - half_height, x + half_width, y + half_height), (np.add(outline, (x, y)),))


def bitmap(patch: Patch, size: Size) -> Shape:
    height, width = size
    check_mask_size(size)
    if max(abs(patch.left), abs(patch.top)) > MAX_MASK_PIXELS:
        raise ValueError("its mask lies far outside the image")
    rle = encode(patch.cut(0, 0, width, height), height, width)
    x, y, box_width, box_height = hotcoco.mask.toBbox({"size": list(size), "counts": rle}).tolist()
    return Shape((x, y, x + box_width, y + box_height), rle=rle)


def check_mask_size(size: Size) -> None:
    """Check a mask's size before it is unpacked, since a few bytes can claim any size."""
    if min(size) < 1 or size[0] * size[1] > MAX_MASK_PIXELS:
        raise ValueError(f"a mask needs a width and a height, and may have at most {MAX_MASK_PIXELS:,} pixels")


def union(parts: Sequence[Shape], size: Size) -> Shape:
    """One object that was drawn in several parts."""
    box = around(np.reshape([part.box for part in parts], (-1, 2))).box
    if not any(part.rle for part in parts):
        return Shape(box, tuple(points for part in parts for points in part.polygons))
    masks = [{"size": list(size), "counts": to_rle(part.segmentation(size), size)} for part in parts if part.has_mask]
    return Shape(box, rle=bytes(hotcoco.mask.merge(masks)["counts"]))


def _turn(points: Points, degrees: float) -> Points:
    """Rotate points clockwise on the screen, where y points down."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return points @ np.array([[cos, sin], [-sin, cos]])
