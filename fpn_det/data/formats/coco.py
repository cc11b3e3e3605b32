"""COCO: a JSON file for each split, or several. This finds the files, and `coco_json` reads one."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from fpn_det.data.formats import coco_json
from fpn_det.data.formats.unread import explain_file
from fpn_det.data.read.draft import Draft, Reader
from fpn_det.data.read.format import Format, Source
from fpn_det.data.read.join import join_drafts
from fpn_det.data.read.parsing import GLIMPSE, Unreadable, peek
from fpn_det.data.read.split_names import named_split
from fpn_det.data.verify.problems import Findings

_RECORDS = re.compile(rb'"(images|annotations)"\s*:\s*\[|"image_id"')
_LISTS = re.compile(rb'"(images|categories)"')
_LABELS = re.compile(rb'"bbox"|"segmentation"')
_OTHER_TASKS = re.compile(rb'"segments_info"|"keypoints"\s*:\s*\[\s*\w')


def find_files(source: Source) -> list[str]:
    """The JSON files that look like COCO, or that belong to a split and are truncated."""

    def is_coco(file: str) -> bool:
        glimpse = peek(file, GLIMPSE)
        if glimpse.startswith(b"["):  # results, not annotations
            return False
        if _RECORDS.search(glimpse):
            return True
        cut_short = not glimpse.rstrip().endswith(b"}")
        # One that is named after an image holds that image's labels, in another format.
        return bool(cut_short and source.tree.split_of(file) and not source.images.has(file))

    return list(filter(is_coco, source.tree.files(".json")))


def is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json" or peek(str(file), 64).startswith(b"{")


def find_splits(source: Source, candidates: list[str]) -> dict[str, Reader]:
    files = defaultdict(list)
    for file in candidates:
        files[source.tree.split_of(file)].append(file)
    unnamed = files.pop(None, [])
    if "train" in files or "trainval" in files:
        for file in filter(_has_labels, unnamed):
            files[Path(file).stem].append(file)
            action = "It is not read, unless you set data.split to its name without `.json`."
            source.request.findings.add(
                "note", "unused_annotations", file, "its name does not identify a split", action
            )
    elif unnamed:
        files["train"] = unnamed
    if not any(map(_has_labels, files.get("test", []))):
        files.pop("test", None)  # test sets are often published without their labels
    return {split: partial(_read_split, source, files[split], split) for split in files if split}


def open_split(source: Source, files: list[str], file: Path, split: str) -> Reader:
    return partial(_read, source, str(file), named_split(file.stem) or named_split(file.parent.name))


def _read_split(source: Source, files: list[str], split: str, findings: Findings) -> Draft:
    for is_better in (_has_lists, _has_labels, _is_for_detection):
        if len(files) > 1:
            files = list(filter(is_better, files)) or files
    if len(files) == 1:
        return _read(source, files[0], source.tree.split_of(files[0]), findings)
    # Only the images' paths show whether two files label the same images.
    source = replace(source, request=replace(source.request, need_images=True))
    return join_drafts([_read(source, file, source.tree.split_of(file), findings) for file in files], split, findings)


def _read(source: Source, file: str, split: str | None, findings: Findings) -> Draft:
    request = source.request
    try:
        return coco_json.read(file, source if request.need_images else None, split, request.masks, findings)
    except Unreadable:  # other formats have `annotations` too
        if peek(file, 64).startswith((b"{", b"[")) and (explanation := explain_file(file)):
            raise explanation from None
        raise


def _has_lists(file: str) -> bool:
    return bool(_LISTS.search(peek(file, GLIMPSE)))


def _has_labels(file: str) -> bool:
    return bool(_LABELS.search(peek(file, GLIMPSE)))


def _is_for_detection(file: str) -> bool:
    return not (Path(file).name.startswith("stuff") or _OTHER_TASKS.search(peek(file, GLIMPSE)))


FORMAT = Format("COCO", find_files, find_splits, open_split, holds_split=is_json, has_class_ids=True)
