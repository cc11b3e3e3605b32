"""Formats that are recognised but not read, so that a message can name the export to choose."""

import re
from pathlib import Path
from typing import NamedTuple

from fpn_det.data.read.parsing import Unreadable, peek
from fpn_det.data.read.tree import Tree

GLIMPSE = 16384  # bytes of each end of a file
FILES_TRIED = 200  # of each suffix


class Unread(NamedTuple):
    what: str
    suffixes: tuple[str, ...]
    signs: tuple[bytes, ...]  # patterns that must all be found
    cure: str


UNREAD = [
    Unread("an empty file", (".json", ".xml", ".csv"), (rb"\A\Z",), "Export it again."),
    Unread("a TFRecord file", (".tfrecord", ".tfrecords", ".record"), (), "Export as COCO or as TensorFlow's CSV."),
    Unread("CreateML's JSON", (".json",), (rb"\A\[", rb'"annotations?"', rb'"coordinates"'), "Export as COCO."),
    Unread("VIA's JSON", (".json",), (rb'"shape_attributes"|"_via_',), "In VIA, export the annotations as COCO."),
    Unread("VIA's CSV", (".csv",), (rb"region_shape_attributes",), "In VIA, export the annotations as COCO."),
    Unread("Supervisely's JSON", (".json",), (rb'"classTitle"',), "In Supervisely, run the app Export to COCO."),
    Unread("Datumaro's JSON", (".json",), (rb'"items"\s*:\s*\[', rb'"label_id"'), "In CVAT, export as COCO."),
    Unread("VoTT's JSON", (".json",), (rb'"asset"', rb'"regions"'), "In VoTT, export as Pascal VOC."),
    Unread("Darwin's JSON", (".json",), (rb"darwin", rb'"bounding_box"'), "In V7, export as COCO."),
    Unread("Labelbox's JSON", (".ndjson", ".json"), (rb'"data_row"',), "Convert it to COCO."),
    Unread("labelme's JSON for one image", (".json",), (rb'"imagePath"',), "Give its folder."),
    Unread("Label Studio's CSV", (".csv", ".tsv"), (rb"annotation_id", rb"lead_time"), "Export as JSON."),
    Unread(
        "a CSV file without a header",
        (".csv",),
        (rb"(?i)\A[^,\n]{1,300}\.(jpe?g|png|tiff?)(,[\d.]+){4},",),
        "If those are its columns, add the first line filename,xmin,ymin,xmax,ymax,class.",
    ),
    Unread(
        "a table without columns for the corners of the boxes",
        (".csv", ".tsv"),
        (),
        "Boxes need a header with filename, class, xmin, ymin, xmax and ymax.",
    ),
    Unread("text that does not start as JSON", (".json",), (rb"\A[^\[{]",), "Remove what comes before the JSON."),
    Unread("a spreadsheet", (".xlsx", ".xls", ".ods"), (), "Save it as CSV UTF-8."),
    Unread("an archive", (".zip",), (), "Set data.root to that file itself."),
    Unread("an archive", (".tar", ".gz", ".tgz", ".7z", ".rar", ".xz", ".bz2"), (), "Unpack it, and give the folder."),
]


def explain_file(file: str) -> Unreadable | None:
    """What a file is and what to do about it, if it is of a format that is not read."""
    return next(filter(None, (_explain(file, format) for format in UNREAD)), None)


def explain_folder(tree: Tree) -> Unreadable | None:
    for format in UNREAD:
        for file in tree.files(*format.suffixes)[:FILES_TRIED]:
            if explanation := _explain(file, format):
                return explanation
    return None


def _explain(file: str, format: Unread) -> Unreadable | None:
    if Path(file).suffix.lower() not in format.suffixes:
        return None
    glimpse = peek(file, GLIMPSE)
    if not all(re.search(sign, glimpse) for sign in format.signs):
        return None
    return Unreadable(file, f"it is {format.what}, which is not supported", format.cure)
