"""How large images and their objects are once they are resized for the network."""

import math
import shlex
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fpn_det.ops.resize import COARSEST_STRIDE, padded_shape, resized_shape
from fpn_det.records import Split
from fpn_det.schema.changes import overrides_between
from fpn_det.schema.input import LARGEST_SIDE, InputSettings

SLIP = 2  # pixels a side, in its own file, below which a box is taken for a slip of the mouse
MOST_PIXELS = 4 * 800 * 1333  # four times the paper's input; past this, tiles are the way
WORTHWHILE = 0.05  # the share of the objects that a change must help
COMFORTABLE_SIDE = 32
WORTH_SHRINKING = 0.75  # a factor nearer to 1 saves too little time


@dataclass(frozen=True)
class Resized:
    """A split's objects to train on, at the inference size."""

    images: NDArray[np.int64]  # [N] indices into the split
    boxes: NDArray[np.float32]  # [N, 4] in the network's pixels
    shapes: NDArray[np.int64]  # [N, 2] height and width of each one's resized image or tile
    sides: NDArray[np.float64]  # [N] square roots of the areas
    scales: NDArray[np.float64]  # [N] by how much each was enlarged
    tiny_side: int  # two cells of the pyramid's finest level

    @property
    def tiny(self) -> NDArray[np.bool_]:
        return self.sides < self.tiny_side

    @property
    def meant(self) -> NDArray[np.bool_]:
        """Which are not slips of the mouse."""
        return self.sides / self.scales >= SLIP

    @property
    def enlargement(self) -> float:
        return float(np.median(self.scales))


def resize_objects(split: Split, settings: InputSettings, first_level: int = 2) -> Resized:
    seen = split.sizes.clip(max=settings.tile) if settings.tile else split.sizes
    sizes, kinds = np.unique(seen, axis=0, return_inverse=True)
    targets = [resized_shape(h, w, settings.inference_side, settings.max_side) for h, w in sizes.tolist()]
    keep = split.is_target
    images = split.owners[keep]
    before = seen[images]
    after = np.array(targets, np.int64).reshape(-1, 2)[kinds.ravel()[images]]
    scales = (after / before)[:, [1, 0, 1, 0]]
    limits = split.sizes[images, ::-1]
    boxes = split.objects.boxes[keep].clip(0, np.tile(limits, 2))
    if settings.tile:  # each object once, in a tile that holds it or as much of it as can be, and not in slivers
        corners = np.minimum(boxes[:, :2] - boxes[:, :2] % (settings.tile // 4), limits - before[:, ::-1])
        boxes = (boxes - np.tile(corners, 2)).clip(max=settings.tile)
    boxes = boxes * scales
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    return Resized(
        images, boxes.astype(np.float32), after, sides, np.sqrt(scales[:, 0] * scales[:, 1]), 2 * 2**first_level
    )


def largest_input(split: Split, settings: InputSettings) -> int:
    """The pixels of the largest training image."""
    side = min(max(settings.short_sides), settings.max_side)
    ratio = (split.sizes.max(1) / split.sizes.min(1)).max()
    return side * min(round(side * float(ratio)), settings.max_side)


def count_shapes(split: Split, settings: InputSettings) -> int:
    """How many padded shapes the training images take."""
    sizes = np.unique(split.sizes, axis=0).tolist()
    longest = settings.max_side
    return len({padded_shape(*resized_shape(h, w, side, longest)) for h, w in sizes for side in settings.short_sides})


def tiny_objects(split: Split, settings: InputSettings, first_level: int = 2) -> str | None:
    """A warning, when one object in a hundred or more is too small to be learnt."""
    resized = resize_objects(split, settings, first_level)
    count = int(resized.tiny.sum())
    total = len(resized.sides)
    if not count or count * 100 < total:
        return None
    smallest = resized.sides.argmin()
    return (
        f"{count:,} of {total:,} objects in {split.name} are under {resized.tiny_side} px across after resizing, "
        f"down to {resized.sides[smallest]:.1f} px in {split[resized.images[smallest]].path}. "
        + cure_for_tiny(resized, settings)
    )


def cure_for_tiny(resized: Resized, settings: InputSettings) -> str:
    larger = input_for_tiny(resized, settings)
    if larger is None:
        return "They are kept, but they are this small in the original images too. Check that their boxes are correct."
    overrides = overrides_between("input", settings, larger)
    return f"They are kept, but are rarely detected. To make 90% of them large enough, use {shlex.join(overrides)}"


def input_for_tiny(resized: Resized, settings: InputSettings) -> InputSettings | None:
    """A larger input or else smaller tiles, to save nine in ten of the tiny objects, slips of the mouse aside."""
    real = resized.tiny & resized.meant
    if not real.any():
        return None
    factor = resized.tiny_side / float(np.quantile(resized.sides[real], 0.1, method="lower"))
    if not settings.tile and (larger := scale_input(resized, settings, factor)):
        return larger
    own_side = np.quantile((resized.sides / resized.scales)[real], 0.1, method="lower")
    tile = min(settings.inference_side, settings.max_side) * own_side / resized.tiny_side
    return replace(settings, tile=max(int(tile // COARSEST_STRIDE), 1) * COARSEST_STRIDE)


def shrinking_factor(resized: Resized) -> float:
    """What undoes an enlargement of the images, as far as nearly all objects stay large. 1 where that is little."""
    factor = max(0.99 / resized.enlargement, COMFORTABLE_SIDE / float(np.quantile(resized.sides, WORTHWHILE)))
    return factor if factor <= WORTH_SHRINKING else 1.0


def scale_input(resized: Resized, settings: InputSettings, factor: float) -> InputSettings | None:
    """The input scaled by at least this factor, or None where that would be too large to train."""

    def scaled(side: int) -> int:
        return min(math.ceil(side * factor / COARSEST_STRIDE) * COARSEST_STRIDE, LARGEST_SIDE)

    if factor > 1 and resized.shapes.prod(1).max() * factor**2 > MOST_PIXELS:
        return None
    shorts = sorted({scaled(side) for side in settings.short_sides})
    test_side = settings.test_side and scaled(settings.test_side)
    return replace(settings, short_sides=shorts, max_side=scaled(settings.max_side), test_side=test_side)
