"""CSV with a header, and a row for each box: TensorFlow's, Roboflow's, DeepForest's and Open Images'."""

import math
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fpn_det.data.formats.shared import shapes
from fpn_det.data.formats.shared.labelled import LabelledImage
from fpn_det.data.formats.shared.single_file import Labels, SingleFile
from fpn_det.data.read.format import Source
from fpn_det.data.read.parsing import Unreadable, peek, read_table, to_flag, to_number, to_side
from fpn_det.data.read.split_names import plain_split

CORNERS = ("xmin", "ymin", "xmax", "ymax")
# The titles of each column, best first, without case, spaces or underscores.
TITLES = {
    "image": ("filename", "imagepath", "filepath", "imagename", "image", "path", "file", "imageid"),
    "class": ("class", "classname", "label", "labelname", "category"),
    "width": ("width", "imagewidth"),
    "height": ("height", "imageheight"),
    "split": ("split", "subset"),
    "crowd": ("isgroupof", "iscrowd"),
} | {corner: (corner,) for corner in CORNERS}
LINES_ABOVE_HEADER = 20
_CLASS_DESCRIPTIONS = re.compile(r".*class-descriptions.*\.csv|classes\.csv", re.IGNORECASE)


class _Header(NamedTuple):
    cells: list[str]
    columns: dict[str, int]
    is_open_images: bool  # its coordinates are normalised, and its classes are codes


def recognises(file: str) -> bool:
    return _find_separator(file) is not None


def _find_separator(file: str) -> str | None:
    """Find the separator that splits one of the first lines into the titles of the box columns."""
    lines = peek(file, 16384).decode("ascii", "ignore").splitlines()[: LINES_ABOVE_HEADER + 1]
    return next((sign for line in lines for sign in ",;\t|" if _names_corners(line.split(sign))), None)


def _plain(title: str) -> str:
    return re.sub(r"[^a-z0-9]", "", title.casefold())


def _names_corners(cells: Iterable[str]) -> bool:
    return set(map(_plain, cells)) >= set(CORNERS)


def parse(file: str, source: Source) -> Labels:
    rows = read_table(file, _find_separator(file) or ",")
    top = (cells for _, cells in islice(rows, LINES_ABOVE_HEADER + 1))
    header = _read_header(file, next(filter(_names_corners, top), []))
    class_names = _class_descriptions(source) if header.is_open_images else {}
    images: dict[str, LabelledImage] = {}
    for line, cells in rows:
        if cells == header.cells:  # tables that were pasted together
            continue
        row = {name: cells[index] for name, index in header.columns.items() if index < len(cells)}
        if not (name := row.get("image")):
            raise Unreadable(file, f"line {line} has no image name")
        if name not in images:
            images[name] = LabelledImage(name, file, to_side(row.get("height")), to_side(row.get("width")))
            images[name].relative = header.is_open_images
            images[name].split = plain_split(row.get("split", ""))
        with images[name].reading(f"line {line}"):
            if any(cells[len(header.cells) :]):
                raise ValueError(f"it has {len(cells)} cells, but the header has {len(header.cells)}")
            _add_box(images[name], line, row, class_names)
    return Labels(list(images.values()))


def _read_header(file: str, cells: list[str]) -> _Header:
    titles = list(map(_plain, cells))
    columns = {}
    for name, choices in TITLES.items():
        if title := next((choice for choice in choices if choice in titles), None):
            if titles.count(title) > 1:
                raise Unreadable(file, f"two of its columns are called {title}")
            columns[name] = titles.index(title)
        elif name in ("image", "class", *CORNERS):
            raise Unreadable(file, f"its header has no column called {' or '.join(choices[:3])}")
    return _Header(cells, columns, {"imageid", "labelname"} <= set(titles))


def _add_box(image: LabelledImage, line: int, row: dict[str, str], class_names: dict[str, str]) -> None:
    x1, y1, x2, y2 = corners = [to_number(row.get(corner)) for corner in CORNERS]
    name = row.get("class", "")
    # An image without objects has a row of empty cells or, in DeepForest, of zeros.
    if not any(corners) or (not name and all(map(math.isnan, corners))):
        return
    image.add(line, class_names.get(name, name), shapes.rectangle(x1, y1, x2, y2), crowd=to_flag(row.get("crowd")))


def _class_descriptions(source: Source) -> dict[str, str]:
    """Open Images' names for codes such as /m/01g317."""
    files = [file for file in source.dataset_tree.files(".csv") if _CLASS_DESCRIPTIONS.fullmatch(Path(file).name)]
    return {cells[0]: cells[1] for file in files for _, cells in read_table(file, ",") if len(cells) > 1}


FORMAT = SingleFile("CSV", (".csv", ".tsv"), "line", recognises, parse).as_format()
