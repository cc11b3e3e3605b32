"""What the numbers in a YOLO row mean. No file says so, and tools add to `class x y w h` in several ways.

A row of `values` is what follows its class. One reading is chosen for a whole data set, from a sample of its rows.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.read.draft import FULL_TURN
from fpn_det.data.read.parsing import MAX_LABEL_BYTES, Unreadable, read_lines, to_number
from fpn_det.data.verify.checks import MANY
from fpn_det.errors import UserError

Table = NDArray[np.float64]  # [rows, values]
Flags = NDArray[np.bool_]

MAX_CLASSES = 100_000
SAMPLE = 2000  # rows that hold more than a box
BOX_MARGIN = 0.05  # the fraction of the image by which a box may cross its edge
POINT_MARGIN = 0.25  # the same for a polygon's point
POINTS_TRACED = 24  # of an outline, in looking for edges that cross

MEANINGS = {
    "boxes": "a box, then a score or a track id",
    "angles": "a box, then its angle in degrees",
    "radians": "a box, then its angle in radians",
    "poses": "a box, then keypoints",
    "polygons": "a polygon",
}


class SampledLine(NamedTuple):
    file: str
    line: int
    values: list[float]


class Geometry(NamedTuple):
    box: tuple[float, ...]  # x1 y1 x2 y2, before it is rotated
    polygon: Sequence[float] = ()
    degrees: float = 0


class RowLayout(NamedTuple):
    kind: str  # among MEANINGS
    angle_column: int = 4
    scored: bool = False  # a polygon may be followed by one more value, a score or a track id
    tracked: bool = False  # a polygon is followed by both, even where the id is 0 or 1

    def shape(self, values: list[float]) -> Geometry:
        if self.kind == "polygons":
            values = self.outline(values)
            if len(values) > 4:
                points = np.reshape(values, (-1, 2))
                return Geometry((*points.min(0), *points.max(0)), values)
        x, y, width, height = values[:4]
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        if self.kind not in ("angles", "radians") or len(values) <= self.angle_column:
            return Geometry(box)
        angle = values[self.angle_column]
        if not math.isfinite(angle):
            raise ValueError(f"its angle is {angle}")
        return Geometry(box, degrees=math.degrees(angle) if self.kind == "radians" else angle)

    def outline(self, values: list[float]) -> list[float]:
        """A polygon's or a box's values, without the score and the track id that a detector wrote after them."""
        last = values[-1]
        if len(values) % 2 == 0:
            ends_in_id = _ends_in_id(values) or (self.tracked and last.is_integer())
            return values[:-2] if len(values) > 4 and ends_in_id else values
        if (self.scored or len(values) == 5) and (0 <= last <= 1 or last.is_integer()):
            return values[:-1]
        raise ValueError(f"{len(values) + 1} values are neither `class x y w h` nor a polygon")


class RowReader:
    """Reads the rows of all splits with one layout. Rows are sampled only if some have more than a plain box."""

    def __init__(self, chosen: str | None) -> None:
        self.chosen = chosen  # by data.yolo_rows
        self._files: set[str] = set()
        self._pose_lengths: set[int] = set()

    def include(self, files: Iterable[str], keypoint_shapes: Iterable[object]) -> None:
        """Make label files, and the `kpt_shape` of their YAML files, part of the data set."""
        self._files.update(files)
        for shape in keypoint_shapes:
            if isinstance(shape, list) and all(isinstance(size, str) and size.isdecimal() for size in shape):
                length = 4 + math.prod(map(int, shape))
                self._pose_lengths.update(range(length, length + 3))  # a score and a track id may follow

    def read(self, line: str) -> tuple[int, Geometry]:
        index, values = _parse(line)
        return index, (self.layout if len(values) > 4 else RowLayout("boxes")).shape(values)

    @property
    def guessed_poses(self) -> bool:
        return not (self.chosen or self._pose_lengths) and "layout" in vars(self) and self.layout.kind == "poses"

    @cached_property
    def layout(self) -> RowLayout:
        rows = self._sample()
        declared = self._pose_lengths and all(len(row.values) in self._pose_lengths for row in rows)
        if self.chosen:
            kinds = [self.chosen]
        elif declared:
            kinds = ["poses"]
        else:
            kinds = possible_kinds(rows)
        if len(kinds) > 1:
            example = max(rows, key=lambda row: (len(row.values), abs(row.values[-1])))
            shown = " ".join(f"{value:g}" for value in example.values[:12]) + (" ..." if example.values[12:] else "")
            choices = " or ".join(f"data.yolo_rows={kind} ({MEANINGS[kind]})" for kind in kinds)
            raise UserError(
                f"{example.file}, line {example.line}: rows with values such as `{shown}` after the class can be read "
                f"in more than one way. Choose with {choices}."
            )
        if kinds == ["polygons"]:
            return _polygon_layout(rows)
        # The angle may come after a score.
        angle_is_second = _are_scores(_column(rows, 4)) and not _are_scores(_column(rows, 5))
        return RowLayout(kinds[0], 5 if angle_is_second and not _are_whole(_column(rows, 5)) else 4)

    def _sample(self) -> list[SampledLine]:
        files = sorted(self._files)
        random.Random(0).shuffle(files)
        rows: list[SampledLine] = []
        for file in files:
            with suppress(Unreadable):  # this and a bad row are reported when their split is read
                for number, line in label_lines(file):
                    with suppress(ValueError):
                        values = _parse(line)[1]
                        if len(values) > 4 and all(map(math.isfinite, values)):
                            rows.append(SampledLine(file, number, values))
            if len(rows) >= SAMPLE:
                break
        return sorted(rows)


def label_lines(file: str) -> Iterator[tuple[int, str]]:
    lines = read_lines(file, MAX_LABEL_BYTES)
    return ((number, line) for number, line in enumerate(lines, 1) if line and not line.startswith("#"))


def _parse(line: str) -> tuple[int, list[float]]:
    index, *values = map(to_number, line.split())
    if not (index.is_integer() and 0 <= index < MAX_CLASSES):
        raise ValueError(f"the class must be a whole number from 0 to {MAX_CLASSES - 1:,}, not {index:g}")
    if len(values) < 4:
        raise ValueError(f"{len(values) + 1} values are neither `class x y w h` nor a polygon")
    return int(index), values


def possible_kinds(rows: Sequence[SampledLine]) -> list[str]:
    """The kinds of row that are consistent with the sample."""
    longest = max((len(row.values) for row in rows), default=0)
    if longest > 6:
        return _poses_or_polygons(rows)
    extras = [_column(rows, 4), _column(rows, 5)]
    if longest == 6 and all(map(_are_coordinates, extras)):
        sixes = np.array([row.values for row in rows if len(row.values) == 6])
        fitting = _boxes_fit(sixes).mean()
        ids = _are_whole(sixes[:, 5])
        if not fitting or (fitting < 0.75 and not ids):
            return ["polygons"]
        return ["boxes"] if ids and fitting >= 0.75 and len(sixes) >= MANY else ["boxes", "polygons"]
    for column, values in enumerate(extras, 4):
        # Trackers write their id after the score, and nobody writes an angle there in whole degrees.
        after_score = column == 5 and _are_whole(values) and values.min(initial=0) >= -1
        if not (_are_scores(values) or after_score or _are_track_ids(rows, column)):
            return _kinds_of_angle(values)
    return ["boxes"]


def _kinds_of_angle(values: Table) -> list[str]:
    could_be_ids = _are_whole(values) and values.min() >= -1
    could_be_percents = values.min() >= 0 and values.max() <= 100
    kinds = ["boxes", "angles"] if could_be_ids or could_be_percents or abs(values).max() > 360 else ["angles"]
    return [*kinds, "radians"] if abs(values).max() <= FULL_TURN and not _are_whole(values) else kinds


def _are_track_ids(rows: Sequence[SampledLine], column: int) -> bool:
    """Whether a column holds track ids: they differ within an image, and count up or exceed any angle.

    -1 means none.
    """
    values = _column(rows, column)
    ids = [(row.file, row.values[column]) for row in rows if len(row.values) > column and row.values[column] != -1]
    if not _are_whole(values) or values.min() < -1:
        return False
    counted = values.max() < min(45, 2 * len(set(values)) + 1) and len(set(ids)) == len(ids)
    return bool(counted or values.max() > 360)


def _poses_or_polygons(rows: Sequence[SampledLine]) -> list[str]:
    """Decide between poses and polygons. All poses have the same length, so each row length is judged separately."""
    by_length = defaultdict(list)
    for row in rows:
        if len(row.values) > 6:
            by_length[len(row.values)].append(row.values)
    polygons = _polygon_layout(rows)
    votes: Counter[str | None] = Counter()
    for group in by_length.values():
        votes[_pose_or_polygon(np.unique(group, axis=0), polygons)] += len(
            group
        )  # a repeated row is no further evidence
    if votes["poses"] > votes.total() / 10:
        return ["poses", "polygons"] if votes["polygons"] else ["poses"]
    varied = max(by_length) - min(by_length) > 2
    return ["polygons"] if varied or votes["polygons"] >= votes[None] else ["poses", "polygons"]


def _pose_or_polygon(table: Table, polygons: RowLayout) -> str | None:
    """Whether rows of one length are poses or polygons. None if both readings, or neither, make sense of them."""
    many = len(table) >= MANY
    fitting = np.zeros(len(table), np.bool_)
    for keypoints in _keypoint_layouts(table):
        visibility = keypoints[..., 2:]
        # A polygon on the image's edge has zeros and ones too, but no twos.
        if np.isin(visibility, (0, 1, 2)).all() and (visibility == 2).any():
            if keypoints.shape[1] > 1 or _in_boxes(keypoints, table).all():  # one alone may be a triangle's track id
                return "poses"
        elif _are_scores(visibility):
            unseen = (keypoints[..., :2] == 0).all(2) | (visibility < 0.5).any(2)
            fits = _boxes_fit(table) & ((_in_boxes(keypoints, table) | unseen).mean(1) > 0.6)
            fitting = max(fitting, fits, key=np.sum)

    tail = table.shape[1] % 2 or (2 if polygons.tracked else 0)
    points = table[:, : table.shape[1] - tail].reshape(len(table), -1, 2)
    # Read as a pose, a polygon's first two points give a box that holds all its points, or fails to hold its keypoints.
    scattered = (fitting & ~_in_boxes(points, table).all(1)).mean()
    self_crossing = _cross_themselves(np.hstack([points, points[:, :1]])[:, :POINTS_TRACED]).mean()
    no_outlines = points.shape[1] >= 6 and self_crossing > 0.5
    if many and fitting.mean() >= 0.9 and (no_outlines or (scattered > 0.5 and self_crossing > 0.1)):
        return "poses"
    if no_outlines:
        return None
    if fitting.mean() < 0.75 if many else not fitting.any():
        return "polygons"
    if points.shape[1] == 4 and np.allclose(points[:, 0] + points[:, 2], points[:, 1] + points[:, 3], atol=2e-3):
        return "polygons"  # oriented boxes
    # Any three points make an outline, and a few more may by chance.
    spare = points.shape[1] - 3
    convex = spare > 1 and all(cv2.isContourConvex(outline) for outline in points.astype(np.float32))
    by_design = convex or (not self_crossing and spare * len(table) >= 4 * MANY)
    return "polygons" if by_design and scattered < 0.2 else None


def _keypoint_layouts(table: Table) -> Iterator[Table]:
    """[rows, keypoints, 2 or 3], for each way to divide the values between the box and a score and a track id."""
    for tail in range(3):
        values = table[:, 4 : table.shape[1] - tail]
        if tail < 2 or _are_whole(table[:, -1]):
            yield from (values.reshape(len(table), -1, size) for size in (2, 3) if values.shape[1] % size == 0)


def _polygon_layout(rows: Sequence[SampledLine]) -> RowLayout:
    """Find the layout of polygon rows.

    If most have an odd length they end in a score, and if few do, those are damaged.
    """
    even = [row.values for row in rows if len(row.values) % 2 == 0]
    tracked = bool(even) and all(values[-1].is_integer() for values in even)
    # With ids of 0 and 1 alone, each outline would end in its only point on the image's edge.
    alone_on_edge = len(even) >= MANY and all(values[-1] not in values[1:-2:2] for values in even)
    tracked = tracked and (alone_on_edge or any(map(_ends_in_id, even)))
    odd = sum(len(row.values) % 2 for row in rows if len(row.values) > 5)
    return RowLayout("polygons", scored=tracked or odd > max(len(even), 1), tracked=tracked)


def _ends_in_id(values: list[float]) -> bool:
    """Whether the row ends in a whole number that cannot be a coordinate, given that the others are normalised."""
    return values[-1].is_integer() and values[-1] not in (0, 1) and max(values[:-1]) <= 1 + POINT_MARGIN


def _column(rows: Sequence[SampledLine], index: int) -> Table:
    return np.array([row.values[index] for row in rows if len(row.values) > index])


def _are_scores(values: Table) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_whole(values: Table) -> bool:
    return bool((values % 1 == 0).all())


def _are_coordinates(values: Table) -> bool:
    return bool((abs(values - 0.5) <= 0.5 + POINT_MARGIN).all())


def _boxes_fit(table: Table) -> Flags:
    centres = table[:, :2]
    sides = table[:, 2:4]
    return np.asarray(((sides > 0) & (abs(centres - 0.5) + sides / 2 <= 0.5 + BOX_MARGIN)).all(1))


def _in_boxes(points: Table, table: Table) -> Flags:
    """[rows, points]: in or near the box that begins each row."""
    return np.asarray((abs(points[..., :2] - table[:, None, :2]) <= 0.6 * table[:, None, 2:4]).all(2))


def _cross_themselves(points: Table) -> Flags:
    """[rows]: whether two edges of the line through the points cross."""
    starts = points[:, :-1, None]
    edges = np.diff(points, axis=1)[:, :, None]
    offsets = points[:, None] - starts
    sides = edges[..., 0] * offsets[..., 1] - edges[..., 1] * offsets[..., 0]  # of each point, from each edge
    straddles = sides[..., :-1] * sides[..., 1:] < -1e-18
    return np.asarray((straddles & straddles.swapaxes(1, 2)).any((1, 2)))
