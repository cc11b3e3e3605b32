"""A draft: a split as a format's reader parsed it. It keeps its file references, so that checks can name a record."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fpn_det.data.verify.image_check import Facts
from fpn_det.data.verify.problems import Findings, Severity
from fpn_det.records import Id, Objects

ONE_CLASS = "object"  # the name of the class, where there is no other
FULL_TURN = 6.29  # in radians, rounded up; a larger angle is in degrees
# In characters. A split holds its images' names and ids in columns as wide as the longest.
MAX_NAME = 4096
MAX_ID = 255


def clean_name(name: str) -> str:
    """`dog` and `dog ` are one class, as are the two Unicode forms of `café`."""
    return unicodedata.normalize("NFC", name).strip()


class Category(NamedTuple):
    name: str
    id: Id | None  # VOC has none
    parent: str = ""


@dataclass(slots=True)
class Entry:
    """An annotated image."""

    id: Id
    name: str
    file: str  # the file that holds its objects, or else lists it
    path: str | None
    tried: Sequence[str] = ()
    height: int = 0  # 0 until known
    width: int = 0
    ignore_exif: bool = False
    drawn_on: tuple[int, int] | None = None  # the size that its labels refer to, where that is not its own
    facts: Facts | None = None
    only_listed: bool = False  # a list names it, and neither its image nor its labels are there
    exhaustive: tuple[str, ...] | None = None  # the ids of the only categories that are fully labelled, as in LVIS
    declared: frozenset[str] | None = None  # the classes that its file or set labels, where others may label more


@dataclass
class Draft:
    source: str  # the file or folder that messages about the whole split name
    entries: list[Entry]
    categories: list[Category]
    objects: Objects  # labels index `categories`; an area that is not positive is yet to be worked out
    owners: NDArray[np.int64]  # each object's entry
    marks: NDArray[Any]  # each object's id or number in its file, for messages
    unit: str  # what a mark counts: "annotation", "object" or "line"
    relative: bool = False  # boxes are in normalised coordinates
    lists_categories: bool = True  # if not, they are only those that happen to have boxes here
    removed: Counter[str] = field(default_factory=Counter)  # boxes, by reason
    segmentations: NDArray[np.object_] | None = None  # each object's, as COCO's JSON, if masks are wanted

    def report(
        self,
        findings: Findings,
        rows: NDArray[np.bool_],
        severity: Severity,
        kind: str,
        what: Callable[[int], str],
        action: str,
    ) -> None:
        """Add a problem for each chosen object."""
        for row in np.flatnonzero(rows).tolist():
            entry = self.entries[self.owners[row]]
            findings.add(severity, kind, entry.file, what(row), action, f"{self.unit} {self.marks[row]} ({entry.name})")

    def drop_objects(self, rows: NDArray[np.bool_], reason: str) -> None:
        if rows.any():
            self.removed[reason] += int(rows.sum())
            self.objects = self.objects[~rows]
            self.owners = self.owners[~rows]
            self.marks = self.marks[~rows]
            self.segmentations = None if self.segmentations is None else self.segmentations[~rows]

    def select(self, images: NDArray[np.bool_]) -> "Draft":
        rows = images[self.owners]
        return replace(
            self,
            entries=list(compress(self.entries, images)),
            objects=self.objects[rows],
            owners=(np.cumsum(images) - 1)[self.owners[rows]],
            marks=self.marks[rows],
            removed=self.removed.copy(),
            segmentations=None if self.segmentations is None else self.segmentations[rows],
        )

    @property
    def digests(self) -> list[str]:
        return [entry.facts.digest if entry.facts else "" for entry in self.entries]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.array([(entry.height, entry.width) for entry in self.entries], np.int64).reshape(-1, 2)


Reader = Callable[[Findings], Draft]


def make_objects(
    boxes: ArrayLike, labels: ArrayLike, areas: ArrayLike = 0, crowd: ArrayLike = False, difficult: ArrayLike = False
) -> Objects:
    labels = np.asarray(labels, np.int64)
    return Objects(
        np.asarray(boxes, np.float64).reshape(-1, 4),
        labels,
        np.full(len(labels), areas, np.float64),
        np.full(len(labels), crowd, np.bool_),
        np.full(len(labels), difficult, np.bool_),
    )


@np.errstate(all="ignore")
def enclose_rotated(draft: Draft, degrees: NDArray[np.float64], findings: Findings) -> None:
    """Replace each box that is rotated about its centre by the axis-aligned box around it."""
    turned = np.nan_to_num(degrees, posinf=0, neginf=0) % 180 != 0
    boxes = draft.objects.boxes[turned]
    angles = np.radians(degrees[turned, None])
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    sides = boxes[:, 2:] - boxes[:, :2]
    halves = (sides * abs(np.cos(angles)) + sides[:, ::-1] * abs(np.sin(angles))) / 2
    draft.objects.boxes[turned] = np.hstack([centres - halves, centres + halves]).round(9)
    report_rotated(draft, np.where(turned, degrees, 0), findings)


def report_rotated(draft: Draft, degrees: NDArray[np.float64], findings: Findings) -> None:
    turned = degrees % 180 != 0
    action = "The axis-aligned bounding box around it is used."
    draft.report(findings, turned, "note", "rotated_box", lambda row: f"rotated by {degrees[row]:g}°", action)
