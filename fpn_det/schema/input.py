"""Settings of what the network is given: sizes, tiles, pixel values, and images that are mixed."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, Len, MinLen

from fpn_det.schema.section import Count, Fraction, Section

LARGEST_SIDE = 8192
SIDE_KEYS = "short_sides", "max_side", "test_side"  # what `auto_scale` scales

Side = Annotated[int, Ge(32), Le(LARGEST_SIDE)]
Factors = Annotated[list[Annotated[float, Ge(0.1), Le(10)]], Len(2, 2)]


@dataclass
class InputSettings(Section):
    short_sides: Annotated[list[Side], MinLen(1)] = field(default_factory=lambda: [640, 672, 704, 736, 768, 800])
    """The image size in training: each image is resized so that its short side is one of these, in pixels."""
    max_side: Side = 1333
    """The limit on the long side after resizing. An image that would exceed it is made smaller."""
    test_side: Side | None = None
    """The short side in evaluation and prediction. The default is the largest of `short_sides`."""
    auto_scale: Factors | None = None
    """Training scales the sides to suit its objects, by a factor between these two. Setting a side turns it off."""
    extra_test_sides: list[Side] = field(default_factory=list)
    """Multi-scale test-time augmentation: also detect at these short sides, and merge the results."""
    test_flip: bool = False
    """Test-time augmentation: also detect in the horizontally flipped image, and merge the results."""
    tile: Annotated[int, Ge(32)] | None = None
    """Cut large images into square tiles of this many original pixels. Each tile is then resized like an image."""
    tile_overlap: Annotated[float, Gt(0), Le(0.5)] = 0.2
    """The minimum overlap between neighbouring tiles, as a fraction of a tile's side."""
    rounding: Literal["down", "nearest", "torchvision"] = "down"
    """How a resized side is rounded to whole pixels at inference. Imported weights use their library's rule."""
    antialias: bool = False
    """Use antialiasing when an image is made smaller at inference, as detectron2 does."""
    bands: Annotated[list[Count], MinLen(1)] | None = None
    """The bands (channels) to read as R, G and B, counted from 1, or one for grey. The default is the first three."""
    pixel_range: Annotated[list[float], Len(2, 2)] | None = None
    """The values of black and white in images of more than 8 bits. By default they come from the training images."""

    def __post_init__(self) -> None:
        if self.auto_scale and not self.auto_scale[0] <= 1 <= self.auto_scale[1]:
            raise ValueError("auto_scale needs a factor of at most 1, and then one of at least 1")
        if self.bands and len(self.bands) not in (1, 3):
            raise ValueError("bands needs three numbers, for R, G and B, or one for grey")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("pixel_range needs the value of black first, and then a higher one for white")

    @property
    def inference_side(self) -> int:
        return self.test_side or max(self.short_sides)


@dataclass
class MixSettings(Section):
    mosaic: Fraction = 0.0
    """The chance that a training image is a mosaic of four. The group `augment=mosaic` turns it on."""
    copy_paste: Fraction = 0.0
    """The chance that objects of another image are pasted over it. Only a model that learns masks does this."""
    zoom: Factors = field(default_factory=lambda: [0.5, 1.5])
    """Each image of a mosaic, and each that is pasted from, is zoomed by a factor between these."""
    until: Fraction = 0.9
    """Mosaic and copy-paste stop at this fraction of the run, so that it ends on ordinary images."""

    def __post_init__(self) -> None:
        if self.zoom[0] > self.zoom[1]:
            raise ValueError("zoom needs the smaller factor first")
