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
    """For a layout that is not recognised: an annotation file, a folder of label files, or a list of image names."""
    images: str | None = None
    """The folder of the split's images."""


@dataclass
class DataSettings(Section):
    root: str | list[str] | None = None
    """The data set's folder or zip, in which its format, splits and classes are found. `[A,B]` joins several."""
    fully_labelled: bool = False
    """Take a class that one of several roots or files does not declare to be absent from its images, not unlabelled."""
    format: FormatName | None = None
    """Which annotations to read, where the folder holds more than one kind."""
    yolo_rows: Literal["boxes", "angles", "radians", "poses", "polygons"] | None = None
    """How YOLO rows of more than five numbers are read, where the data leaves that open."""
    split: str = "val"
    """The split to evaluate on."""
    classes: list[str] | None = None
    """The classes to keep, in this order, by their names after `rename`. Unset: all."""
    rename: dict[str, str] = field(default_factory=dict)
    """New names for classes, as `{puppy: dog, Dog: dog}`. Classes given one name are merged."""
    one_class: bool = False
    """Take all the classes that are kept as one, called `object`."""
    crowds_as_objects: bool = False
    """Take what is marked `iscrowd` as single objects. CVAT marks so every mask that was painted with a brush."""
    val_fraction: Annotated[float, Gt(0), Lt(1)] = 0.2
    """The share of the training images held out when there is no validation split."""
    group_by: str | None = None
    """A regular expression, such as `patient[0-9]+`. Images in whose paths it finds the same text stay on one side."""
    rescale_boxes: bool = False
    """Where an image's size differs from the annotated one, scale its boxes to fit instead of stopping."""
    skip_bad_images: bool = False
    """Leave out missing, damaged and wrongly sized images instead of stopping. Each is still named."""
    workers: Natural | None = None
    """Loader processes for each training process. Unset: chosen from the device and the cores."""
    generated: bool = False
    """Use generated images, as `demo` does, in place of `root`."""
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
