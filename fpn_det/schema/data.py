"""Settings that say where the data is and how to read it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Gt, Lt

from fpn_det.schema.section import Natural, Section

SPLITS = ("train", "val", "test")  # the sections of `data` that take explicit paths
# Each is a module of data/formats.
FormatName = Literal["coco", "voc", "yolo", "labelme", "cvat", "label_studio", "csv", "png_masks"]


def joined_name(names: Sequence[str]) -> str:
    """A name for several data sets that is short enough for a folder's."""
    whole = "+".join(names).replace("/", "-")
    return whole if len(whole) <= 60 or len(names) == 1 else f"{whole[:40]}+{len(names)}-sets"


@dataclass
class SplitSettings(Section):
    annotations: str | None = None
    """The split's annotation file, folder of label files, or list of image names, if it is not found from `root`."""
    images: str | None = None
    """The folder of the split's images."""


@dataclass
class DataSettings(Section):
    root: str | list[str] | None = None
    """The data set's folder or zip file. Its format, splits and classes are detected. `[A,B]` joins several."""
    fully_labelled: bool = False
    """When joining data sets or files, assume that a class which one does not declare is absent from its images.

    Otherwise that class counts as unlabelled there.
    """
    format: FormatName | None = None
    """The annotation format to read, if the folder holds more than one. By default it is detected."""
    yolo_rows: Literal["boxes", "angles", "radians", "poses", "polygons"] | None = None
    """How to read YOLO rows with more than five numbers, if that cannot be detected from the data."""
    split: str = "val"
    """The split to evaluate on."""
    classes: list[str] | None = None
    """The classes to keep, in this order, by their names after `rename`. By default all are kept."""
    rename: dict[str, str] = field(default_factory=dict)
    """New names for classes, such as `{puppy: dog, Dog: dog}`. Classes that get the same name are merged."""
    one_class: bool = False
    """Merge all the classes that are kept into a single class, called `object`."""
    crowds_as_objects: bool = False
    """Treat annotations marked `iscrowd` as single objects. CVAT sets that mark on every mask painted with a brush."""
    val_fraction: Annotated[float, Gt(0), Lt(1)] = 0.2
    """The fraction of the training images that is held out for validation, if the data has no validation split."""
    group_by: str | None = None
    """A regular expression, such as `patient[0-9]+`. Images with the same match in their paths stay in one split."""
    rescale_boxes: bool = False
    """If an image's size differs from its annotated size, rescale its bounding boxes instead of stopping."""
    skip_bad_images: bool = False
    """Skip missing, corrupt and wrongly sized images instead of stopping. Each one is still reported."""
    workers: Natural | None = None
    """The number of data loader workers per training process. By default it depends on the device and the CPU cores."""
    generated: bool = False
    """Use generated images instead of `root`, as the `demo` preset does."""
    train: SplitSettings = field(default_factory=SplitSettings)
    val: SplitSettings = field(default_factory=SplitSettings)
    test: SplitSettings = field(default_factory=SplitSettings)

    @property
    def roots(self) -> list[str]:
        return self.root if isinstance(self.root, list) else list(filter(None, [self.root]))

    def __post_init__(self) -> None:
        if "" in self.roots:
            raise ValueError("root has an empty item. Write it like [cells,more_cells]")
        try:
            re.compile(self.group_by or "")
        except re.error as error:
            raise ValueError(f"group_by is not a regular expression: {error}. Write it like 'patient[0-9]+'") from None
