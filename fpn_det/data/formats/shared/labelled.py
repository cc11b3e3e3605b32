"""A simple way to write a reader: fill in one `LabelledImage` for each image, and call `make_draft`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from fpn_det.data.formats.shared.shapes import Shape, union
from fpn_det.data.read.draft import MAX_NAME, Category, Draft, Entry, clean_name, make_objects, report_rotated
from fpn_det.data.read.parsing import Unreadable
from fpn_det.data.verify.problems import Findings, Problem, Severity


class Instance(NamedTuple):
    mark: int | str  # its number or id in the file
    name: str  # of its class
    shape: Shape
    group: Hashable = None
    crowd: bool = False


@dataclass(slots=True)
class LabelledImage:
    name: str
    file: str  # that holds its labels
    height: int = 0  # 0 where the file does not say
    width: int = 0
    path: str | None = None
    tried: Sequence[str] = ()
    split: str | None = None  # where the file says so
    relative: bool = False  # its shapes are in normalised coordinates
    left_out: bool = False
    instances: list[Instance] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)  # kept here until the image's split is known

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def add(self, mark: int | str, name: str, shape: Shape, group: Hashable = None, crowd: bool = False) -> None:
        if not (name := clean_name(name)):
            raise ValueError("it has no class")
        self.instances.append(Instance(mark, name, shape, group, crowd))

    def report(self, severity: Severity, kind: str, what: str, action: str, record: str = "") -> None:
        record = f"{record} ({self.name})" if record else f"image {self.name}"
        self.problems.append(Problem(kind, severity, None, self.file, record, what, action))

    @contextmanager
    def reading(self, record: str) -> Iterator[None]:
        """Record a ValueError as a problem of this record, so that the reader can go on to the next."""
        try:
            yield
        except ValueError as error:
            self.report("error", "bad_record", str(error), Unreadable.cure, record)

    def pass_over(self, record: str, kind: str) -> None:
        action = "These shapes are left out. Draw objects as boxes, polygons, ellipses or masks."
        self.report("warning", "unused_shape", f"its kind, {kind[:40]}, does not outline an object", action, record)

    def leave_out(self, why: str) -> None:
        """Leave out an image that nobody has labelled, so that it is not trained on as background."""
        self.left_out = True
        action = "These images are left out. To use one as a background image, save or submit it without objects."
        self.report("warning", "unlabelled_image", why, action)

    def join_groups(self) -> None:
        """Merge shapes of one class and group into one object.

        Boxes are not merged, since people group those freely.
        """
        groups = defaultdict(list)
        for index, instance in enumerate(self.instances):
            groups[index if instance.group is None else (instance.name, instance.group)].append(instance)
        self.instances = []
        for members in groups.values():
            shapes = [member.shape for member in members]
            if len(shapes) == 1 or sum(not shape.has_mask for shape in shapes) > 1:
                self.instances += members
                continue
            with self.reading(f"group {members[0].group}"):
                self.instances.append(members[0]._replace(shape=union(shapes, self.size)))


def make_draft(
    source: str, images: Sequence[LabelledImage], classes: Sequence[str], unit: str, masks: bool, findings: Findings
) -> Draft:
    """`classes` are those that the files declare, and `unit` is what they call an object's record."""
    for image in images:
        if len(image.name) > MAX_NAME:
            raise Unreadable(image.file, f"the name {image.name[:40]} exceeds the limit of {MAX_NAME:,} characters")
        for problem in image.problems:
            findings.add(problem.severity, problem.kind, problem.file, problem.what, problem.action, problem.record)
    images = [image for image in images if not image.left_out]
    owners = np.repeat(np.arange(len(images)), np.array([len(image.instances) for image in images], np.int64))
    instances = [instance for image in images for instance in image.instances]
    shapes = [instance.shape for instance in instances]
    relative = any(image.relative for image in images)
    if relative:
        shapes = [_in_shares(shape, images[owner]) for shape, owner in zip(shapes, owners, strict=True)]

    names = dict.fromkeys([*classes, *sorted({instance.name for instance in instances})])
    label_of = {name: label for label, name in enumerate(names)}
    objects = make_objects(
        [shape.box for shape in shapes],
        [label_of[instance.name] for instance in instances],
        crowd=[instance.crowd for instance in instances],
    )
    categories = [Category(name, None) for name in names]
    marks = np.array([instance.mark for instance in instances], object)
    draft = Draft(source, _entries(images), categories, objects, owners, marks, unit, relative, lists_categories=False)
    if masks:
        texts = [shape.segmentation(images[owner].size) for shape, owner in zip(shapes, owners, strict=True)]
        draft.segmentations = np.array(texts, object)
    report_rotated(draft, np.array([shape.degrees for shape in shapes], np.float64), findings)
    return draft


def _in_shares(shape: Shape, image: LabelledImage) -> Shape:
    if image.relative:
        return shape
    if not (image.width and image.height):
        raise Unreadable(image.file, f"{image.name} is labelled in pixels, but other images in normalised coordinates")
    return shape.scaled(1 / image.width, 1 / image.height)


def _entries(images: Sequence[LabelledImage]) -> list[Entry]:
    """Make the images' entries. An image's id is its name's stem, with its position added if stems repeat."""
    stems = [PurePosixPath(image.name.replace("\\", "/")).stem for image in images]
    repeats = Counter(stems)
    ids = [stem if repeats[stem] == 1 else f"{stem}#{place}" for place, stem in enumerate(stems, 1)]
    return [
        Entry(id, image.name, image.file, image.path, image.tried, image.height, image.width)
        for id, image in zip(ids, images, strict=True)
    ]
