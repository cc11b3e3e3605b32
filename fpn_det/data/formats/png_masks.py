"""A PNG file for each image, in which each object has a value of its own: Penn-Fudan, VOC's SegmentationObject."""

import re
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from fpn_det.data.formats.shared import shapes
from fpn_det.data.formats.shared.labelled import LabelledImage, make_draft
from fpn_det.data.formats.shared.pairing import Pair, Pairs, paired_format
from fpn_det.data.formats.shared.png import Numbers, read_labelmap, read_png, split_objects
from fpn_det.data.read.draft import ONE_CLASS, Draft
from fpn_det.data.read.file_index import FileIndex
from fpn_det.data.read.format import Precedence, Source
from fpn_det.data.read.parsing import MAX_NAMES_BYTES, read_lines
from fpn_det.data.read.split_names import plain_split
from fpn_det.data.read.tree import Tree, by_folder
from fpn_det.data.verify.problems import Findings, Severity
from fpn_det.masks.rle import Patch
from fpn_det.progress import track

_FOLDER = re.compile(r".*masks?|instances?|segmentationobject", re.IGNORECASE)
_ENDING = re.compile(r"[_\-.](masks?|instances?)(?=\.png$)", re.IGNORECASE)
_NO_PHOTOGRAPHS = re.compile(r"segmentation(class|object).*", re.IGNORECASE)


def find_files(source: Source) -> list[str]:
    """The masks, if any of them has an image."""
    masks = _masks_in(source)
    return masks if masks and any(map(_photographs(source).has, map(_image_name, masks))) else []


def _masks_in(source: Source) -> list[str]:
    """The PNG files named like `x_mask.png`, or else those in a folder such as `masks` or `masks/train`."""
    files = [file for file in source.tree.files("image") if file.lower().endswith(".png")]
    if named := list(filter(_ENDING.search, files)):
        return named
    if source.request.settings.format and source.folder != source.dataset_folder:  # the user chose this very folder
        return files

    def holds_masks(folder: Path) -> bool:
        return bool(_FOLDER.fullmatch(folder.parent.name if plain_split(folder.name) else folder.name))

    return [file for folder, members in by_folder(files).items() if holds_masks(Path(folder)) for file in members]


def _image_name(mask: str) -> str:
    return _ENDING.sub("", Path(mask).name)


def _photographs(source: Source) -> FileIndex:
    masks = set(_masks_in(source))
    tree = source.images.tree
    files = [file for file in tree.files("image") if file not in masks]
    files = [file for file in files if not _NO_PHOTOGRAPHS.fullmatch(Path(file).parent.name)]
    return FileIndex(tree, files, source.stands_for)


def pair_up(source: Source, files: list[str]) -> Pairs:
    return Pairs(source.tree, files, _photographs(source), _image_name, task="segmentation")


def read(source: Source, pairs: Sequence[Pair], findings: Findings) -> Draft:
    names = _class_names(source.dataset_tree)
    images = []
    in_pieces = []
    for pair in track(pairs, "Reading masks"):
        image = LabelledImage(pair.name, pair.source, path=pair.image, tried=pair.tried)
        images.append(image)
        if not pair.label:
            image.leave_out("it has no mask")
            continue
        with image.reading("the mask"):
            mask = read_png(pair.label)
            image.height, image.width = mask.values.shape
            classes = _class_mask(Path(pair.label), image.size)
            for value, patch in split_objects(mask).items():
                name = _class_of(patch, classes, names) if classes else ONE_CLASS
                image.add(value, name, shapes.bitmap(patch, image.size))
                if cv2.connectedComponents(patch.pixels)[0] > 2:  # the background is one
                    in_pieces.append((image, value))
    _report_pieces(in_pieces, images, source.request.settings.format is not None)
    return make_draft(source.tree.top, images, (), "value", source.request.masks, findings)


def _class_mask(objects: Path, size: tuple[int, int]) -> Numbers | None:
    folder = objects.parents[1] / "SegmentationClass"
    if not folder.is_dir():
        return None
    classes = read_png(str(folder / objects.name))
    if classes.values.shape != size:
        raise ValueError(f"{folder / objects.name} has a different size")
    return classes


def _class_of(patch: Patch, classes: Numbers, names: tuple[dict[int, str], dict[int, str]]) -> str:
    x1, y1, x2, y2 = patch.window
    values, counts = np.unique(classes.values[y1:y2, x1:x2][patch.pixels > 0], return_counts=True)
    value = int(values[counts.argmax()])
    by_index, by_colour = names
    return (by_colour if classes.are_colours else by_index).get(value, str(value))


def _class_names(tree: Tree) -> tuple[dict[int, str], dict[int, str]]:
    """The class names by value in `SegmentationClass`, as labelme lists them, and by colour, as CVAT does."""
    labelmap = read_labelmap(tree)
    files = [file for file in tree.files(".txt") if Path(file).name.casefold() == "class_names.txt"]
    listed = read_lines(files[0], MAX_NAMES_BYTES) if files else list(labelmap)
    return dict(enumerate(listed)), {colour: name for name, colour in labelmap.items() if colour is not None}


def _report_pieces(in_pieces: list[tuple[LabelledImage, int]], images: list[LabelledImage], chosen: bool) -> None:
    """Report values that cover separate regions, which suggests a semantic mask and not an instance mask."""
    counts = [len(image.instances) for image in images]
    severity: Severity = "note"
    action = "The regions are treated as one object."
    if not chosen and (max(counts, default=0) == 1 or len(in_pieces) > sum(counts) / 2):
        severity = "error"
        action = (
            "These masks seem to mark classes (semantic segmentation), not single objects. "
            "Give each object its own value. If each already has one, add data.format=png_masks."
        )
    for image, value in in_pieces:
        image.report(severity, "mask_in_pieces", "it covers separate regions", action, f"value {value}")


FORMAT = paired_format("PNG mask", find_files, pair_up, read, Precedence.BY_NAME)
