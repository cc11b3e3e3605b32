"""Labelled images, in the common form that every annotation format is converted to.

Boxes are x1 y1 x2 y2 in continuous pixels of the image itself. Labels index `Classes.names`.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Id = int | str

COCO_DETECTION_CAP = 100
LVIS_DETECTION_CAP = 300


def detection_cap(most_objects: int) -> int:
    """The limit on detections per image: COCO's 100 if that is enough, else 1.5 times the most objects."""
    return COCO_DETECTION_CAP if most_objects <= COCO_DETECTION_CAP else math.ceil(1.5 * most_objects / 100) * 100


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    ids: tuple[Id, ...]  # the annotation file's own category ids, which results files carry

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Rles:
    """A column of masks, each the `counts` of a compressed COCO RLE at its image's size, or b"" where there is none."""

    text: bytes  # of all the rows; a selection of rows shares it
    spans: NDArray[np.int64]  # [N, 2] the start and end of each row in `text`

    @staticmethod
    def of(rles: Iterable[bytes]) -> "Rles":
        rles = list(rles)
        edges = np.cumsum([0, *map(len, rles)])
        return Rles(b"".join(rles), np.column_stack([edges[:-1], edges[1:]]))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: slice | NDArray[np.bool_] | NDArray[np.int64]) -> "Rles":
        return Rles(self.text, self.spans[rows])

    def __iter__(self) -> Iterator[bytes]:
        return (self.text[start:end] for start, end in self.spans.tolist())

    @property
    def given(self) -> NDArray[np.bool_]:
        return self.spans[:, 0] < self.spans[:, 1]

    def tobytes(self) -> bytes:
        return b" ".join(self)


@dataclass(frozen=True)
class Objects:
    """Annotated objects, one to a row, as the file gives them: not clipped, crowds included."""

    boxes: NDArray[np.float64]  # [N, 4]
    labels: NDArray[np.int64]
    areas: NDArray[np.float64]  # these decide COCO's small, medium and large
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    masks: Rles | None = None  # only if they were asked for, and the split has any

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | NDArray[np.bool_] | NDArray[np.int64]) -> "Objects":
        return Objects(**{name: column[rows] for name, column in vars(self).items() if column is not None})

    @staticmethod
    def concatenate(parts: Sequence["Objects"]) -> "Objects":
        names = "boxes", "labels", "areas", "crowd", "difficult"
        columns: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        if all(part.masks is None for part in parts):
            return Objects(**columns)
        return Objects(**columns, masks=Rles.of(rle for part in parts for rle in part.masks or [b""] * len(part)))

    def clipped(self, height: int, width: int) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The boxes clipped to an image, and which of them then have some area."""
        boxes = self.boxes.clip(0, [width, height] * 2).astype(np.float32)
        return boxes, np.asarray((boxes[:, 2:] > boxes[:, :2]).all(1))


@dataclass(frozen=True)
class Record:
    """One image and its objects."""

    id: Id
    path: Path
    height: int
    width: int
    ignore_exif: bool  # the boxes were drawn on the image as stored, before its EXIF rotation
    objects: Objects
    read: Callable[[], NDArray[np.uint8]] | None = None  # gives the pixels, where `path` is only a name

    def targets(self) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The boxes and labels to train on: clipped to the image, without crowds or boxes of no area."""
        boxes, keep = self._clipped()
        return boxes[keep], self.objects.labels[keep]

    def target_masks(self) -> Rles | None:
        return None if self.objects.masks is None else self.objects.masks[self._clipped()[1]]

    def _clipped(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        boxes, has_area = self.objects.clipped(self.height, self.width)
        return boxes, has_area & ~self.objects.crowd


@dataclass(frozen=True)
class Federated:
    """The classes that are fully labelled in each image, where that is not all of them, as in LVIS and joined sets.

    It goes by the images' ids, so that it holds for any selection of them.
    """

    ids: NDArray[np.str_]  # [I] the images that it covers, sorted
    lists: NDArray[np.int64]  # [I] the number of each one's list of classes; the images of a set share one
    exhaustive: NDArray[np.int64]  # [P, 2] a list's number and a label on it, sorted
    is_lvis: bool  # LVIS's cap on detections holds too

    def lists_of(self, ids: NDArray[np.int64] | NDArray[np.str_]) -> NDArray[np.int64]:
        """The number of each image's list of classes, or -1 for an image in which every class is labelled."""
        own = ids.astype(str)
        places = self.ids.searchsorted(own).clip(max=len(self.ids) - 1)
        return np.where(self.ids[places] == own, self.lists[places], -1)

    def unlabelled(self, ids: NDArray[np.int64] | NDArray[np.str_], classes: int) -> NDArray[np.bool_]:
        """[images, classes]: which classes may have objects without a label there."""
        unlabelled = np.zeros((len(ids), classes), np.bool_)
        for row, number in zip(unlabelled, self.lists_of(ids).tolist(), strict=True):
            if number >= 0:
                start, end = self.exhaustive[:, 0].searchsorted([number, number + 1])
                row[:] = True
                row[self.exhaustive[start:end, 1]] = False
        return unlabelled


@dataclass(frozen=True)
class Bands:
    """The bands and value ranges of a split's image files, before they are converted to 8-bit RGB."""

    counts: NDArray[np.int64]  # [I]
    levels: NDArray[np.float64]  # [I, B, 2] each band's lowest and highest value; NaN in an image of 8 bits
    whites: NDArray[np.float64]  # [I] the value of white for a model without a range; 0 where there is none


class ImageSource(Protocol):
    """Where a split's images come from when they are not files."""

    @property
    def repeats(self) -> bool:
        """Whether the same seed always gives the same image."""

    def pixels(self, image: int) -> NDArray[np.uint8]:
        """The image that the record of this index describes."""


@dataclass(frozen=True)
class Split:
    """A sequence of records, held in columns: forked loader workers share arrays but would copy Python objects."""

    name: str
    classes: Classes
    ids: NDArray[np.int64] | NDArray[np.str_]  # [I] the file's own image ids
    paths: NDArray[np.bytes_]  # [I] as os.fsencode gives them
    sizes: NDArray[np.int64]  # [I, 2] height and width
    ignore_exif: NDArray[np.bool_]  # [I]
    starts: NDArray[np.int64]  # [I + 1]: image i owns objects[starts[i] : starts[i + 1]]
    objects: Objects
    # The label of each category that the files have, by its id as text. -1: it is not among the classes.
    category_labels: dict[str, int] = field(default_factory=dict)
    federated: Federated | None = None
    bands: Bands | None = None  # if the images were opened
    source: ImageSource | None = None
    sets: dict[str, NDArray[np.int64]] = field(default_factory=dict)  # of joined data: the images of each, by its name

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Record:
        height, width = self.sizes[index].tolist()
        objects = self.objects[self.starts[index] : self.starts[index + 1]]
        path = Path(os.fsdecode(self.paths[index]))
        read = partial(self.source.pixels, index) if self.source else None
        return Record(self.ids[index].item(), path, height, width, bool(self.ignore_exif[index]), objects, read)

    def __iter__(self) -> Iterator[Record]:
        return (self[index] for index in range(len(self)))

    def select(self, images: NDArray[np.int64]) -> "Split":
        """The labels of some images, in this order, for scoring and counting."""
        counts = self.starts[images + 1] - self.starts[images]
        starts = np.append(0, counts.cumsum())
        rows = np.arange(starts[-1]) + np.repeat(self.starts[images] - starts[:-1], counts)
        columns = self.ids[images], self.paths[images], self.sizes[images], self.ignore_exif[images]
        return Split(
            self.name, self.classes, *columns, starts, self.objects[rows], self.category_labels, self.federated
        )

    @property
    def is_lvis(self) -> bool:
        return self.federated is not None and self.federated.is_lvis

    @cached_property
    def owners(self) -> NDArray[np.int64]:
        """The index of each object's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    @property
    def usable(self) -> NDArray[np.bool_]:
        """Which objects have some area inside their image."""
        boxes = self.objects.boxes
        limits = np.repeat(self.sizes[:, ::-1], np.diff(self.starts), axis=0)
        return np.asarray((np.minimum(boxes[:, 2:], limits) > boxes[:, :2].clip(0)).all(1))

    @property
    def is_target(self) -> NDArray[np.bool_]:
        return self.usable & ~self.objects.crowd

    @property
    def mask_count(self) -> int:
        return 0 if self.objects.masks is None else int((self.objects.masks.given & self.usable).sum())

    @property
    def detection_cap(self) -> int:
        if self.is_lvis:
            return LVIS_DETECTION_CAP
        return detection_cap(int(np.diff(self.starts).max(initial=0)))
