"""VOC's `SegmentationObject`, which some images have. The value n marks the nth object of the XML file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.formats.shared import shapes
from fpn_det.data.formats.shared.png import VOID, read_png, split_objects
from fpn_det.data.read.draft import Draft
from fpn_det.data.verify.problems import Findings
from fpn_det.geometry.boxes import overlaps
from fpn_det.progress import track


def read_masks(draft: Draft, findings: Findings) -> NDArray[np.object_]:
    """Each object's segmentation, which is empty where it has none."""
    segmentations = np.full(len(draft.objects), b"", object)
    starts = np.searchsorted(draft.owners, np.arange(len(draft.entries) + 1))
    for owner, entry in enumerate(track(draft.entries, "Reading masks")):
        label = Path(entry.file)
        file = label.parent.parent / "SegmentationObject" / f"{label.stem}.png"
        if not file.is_file():
            continue
        rows = slice(starts[owner], starts[owner + 1])
        try:
            segmentations[rows] = _read_file(file, draft.marks[rows].tolist(), draft.objects.boxes[rows])
        except ValueError as error:
            action = "Its objects get no masks. To read the masks without the XML files, add data.format=png_masks."
            findings.add("warning", "unused_mask", file, str(error), action)
    return segmentations


def _read_file(file: Path, numbers: list[int], boxes: NDArray[np.float64]) -> list[bytes]:
    mask = read_png(str(file))
    height, width = mask.values.shape
    patches = split_objects(mask)
    patches.pop(VOID, None)
    places = {number: place for place, number in enumerate(numbers)}
    segmentations = [b""] * len(numbers)
    for number, patch in patches.items():
        if number not in places or not _fits(patch.window, boxes, places[number]):
            raise ValueError(f"its value {number} does not match the object with that number in the XML file")
        segmentations[places[number]] = shapes.bitmap(patch, (height, width)).segmentation((height, width))
    return segmentations


def _fits(window: tuple[int, ...], boxes: NDArray[np.float64], own: int) -> bool:
    """Whether a mask lies on its own box. If not, another tool has numbered the masks in a different order."""
    iou = overlaps(np.array([window], np.float64), boxes)[0]
    return bool(iou[own] >= 0.5 or 0 < iou[own] == np.nanmax(iou))
