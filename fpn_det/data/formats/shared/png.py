"""PNG files whose pixels are numbers of objects or classes. Invalid input raises ValueError."""

import re
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.formats.shared.shapes import check_mask_size
from fpn_det.data.read.draft import clean_name
from fpn_det.data.read.parsing import MAX_NAMES_BYTES, read_lines
from fpn_det.data.read.tree import Tree
from fpn_det.masks.rle import Patch

VOID = 255  # in a palette, VOC's mark for the band around each object
MAX_OVERLAP = 100  # how many times the objects' boxes may cover the image; each costs its area in time


class Numbers(NamedTuple):
    values: NDArray[Any]  # [H, W]; a colour is the number 0xRRGGBB
    has_palette: bool = False
    are_colours: bool = False


def read_png(file: str | IO[bytes]) -> Numbers:
    from PIL.PngImagePlugin import PngImageFile  # OpenCV would give a palette's colours in place of its indices

    try:
        with PngImageFile(file) as image:
            check_mask_size((image.height, image.width))
            if len(image.getbands()) == 1:
                return Numbers(np.asarray(image), image.mode == "P")
            red, green, blue = np.asarray(image.convert("RGB"), np.uint32).transpose(2, 0, 1)
            return Numbers(red << 16 | green << 8 | blue, are_colours=True)
    except (OSError, SyntaxError) as error:
        raise ValueError(f"the mask is not a valid PNG file ({error})") from None


def split_objects(mask: Numbers) -> dict[int, Patch]:
    """The pixels of each value. 0 is the background."""
    from scipy.ndimage import find_objects  # slow to import

    values = np.union1d(mask.values, [0])
    ranks = np.searchsorted(values, mask.values)
    windows = find_objects(ranks)
    if sum(ranks[window].size for window in windows) > MAX_OVERLAP * ranks.size:
        raise ValueError(f"its {len(values):,} values are scattered, as in a photograph or a mask that was smoothed")
    patches = {
        int(values[rank]): Patch((ranks[rows, columns] == rank).astype(np.uint8), columns.start, rows.start)
        for rank, (rows, columns) in enumerate(windows, 1)
    }
    if mask.has_palette and len(patches) > 1:
        patches.pop(VOID, None)
    return patches


def read_labelmap(tree: Tree) -> dict[str, int | None]:
    """The classes in `labelmap.txt`, whose lines are `name:red,green,blue:parts:actions`, with their colours."""
    classes = {}
    for file in tree.files(".txt"):
        if Path(file).name.casefold() == "labelmap.txt":
            for line in read_lines(file, MAX_NAMES_BYTES):
                if line.count(":") >= 3 and not line.startswith("#"):
                    name, colour, _, _ = line.rsplit(":", 3)
                    classes[clean_name(name)] = _as_number(colour)
    return classes


def _as_number(colour: str) -> int | None:
    if not (match := re.fullmatch(r"(\d{1,3}),(\d{1,3}),(\d{1,3})", colour.replace(" ", ""))):
        return None
    red, green, blue = map(int, match.groups())
    return red << 16 | green << 8 | blue
