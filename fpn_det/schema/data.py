"""Settings that say where the data is and how to read it."""

from dataclasses import dataclass, field

from fpn_det.schema.section import Natural, Section


@dataclass
class SplitSettings(Section):
    annotations: str | None = None
    """The split's annotations, for a layout that is not recognised."""
    images: str | None = None
    """The folder of the split's images."""


@dataclass
class DataSettings(Section):
    root: str | None = None
    """The data set's folder. Its format, splits and classes are found from there."""
    split: str = "val"
    """The split to evaluate on."""
    workers: Natural | None = None
    """Loader processes for each training process. Unset: chosen from the device and the cores."""
    generated: bool = False
    """Use generated images, as `demo` does, in place of `root`."""
    train: SplitSettings = field(default_factory=SplitSettings)
    val: SplitSettings = field(default_factory=SplitSettings)
    test: SplitSettings = field(default_factory=SplitSettings)
