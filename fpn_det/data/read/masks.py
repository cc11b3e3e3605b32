"""A draft's segmentations become masks, and are checked against their boxes."""

from dataclasses import replace

import hotcoco
import numpy as np

from fpn_det.data.read.draft import Draft
from fpn_det.data.verify.checks import MANY
from fpn_det.data.verify.problems import Findings
from fpn_det.masks.segmentation import to_rle
from fpn_det.masks.warp import reach
from fpn_det.progress import track
from fpn_det.records import Rles


def draw_masks(draft: Draft, required: bool, findings: Findings) -> None:
    """Give the objects their masks, if any has one. The images' sizes must be settled."""
    rles = [b""] * len(draft.objects)
    extents = np.zeros((len(draft.objects), 4))
    faults = {}
    for row, text in enumerate(track([] if draft.segmentations is None else draft.segmentations, "Reading masks")):
        entry = draft.entries[draft.owners[row]]
        size = entry.height, entry.width
        try:
            if rle := to_rle(text, size, entry.drawn_on, draft.objects.areas[row]):
                rles[row] = rle
                extents[row] = hotcoco.mask.toBbox({"size": list(size), "counts": rle})
        except ValueError as error:
            faults[row] = str(error)
    masks = Rles.of(rles)
    draft.segmentations = None
    faulty = np.isin(np.arange(len(masks)), list(faults))
    draft.report(findings, faulty, "error", "bad_mask", faults.__getitem__, "Fix the mask, or export the data again.")

    single = ~draft.objects.crowd & ~faulty
    drawn = extents[:, 2] > 0
    if not (drawn & single).any():
        if required and single.any():
            _refuse_boxes_alone(draft, int((masks.given & single).sum()), int(single.sum()), findings)
        return
    draft.objects = replace(draft.objects, masks=masks)
    action = "Only its bounding box is trained on. Mask AP ignores the object, and the detections inside its box."
    what = "it has no RLE mask, and no polygon of three or more points"
    draft.report(findings, single & ~masks.given, "warning", "object_without_mask", lambda _: what, action)
    action = "Only its bounding box is trained on. It counts as a missed object in mask AP, so fix or remove it."
    empty = single & masks.given & ~drawn
    draft.report(findings, empty, "warning", "empty_mask", lambda _: "its mask covers no pixel of the image", action)

    boxes = draft.objects.boxes
    extents[:, 2:] += extents[:, :2]
    overhang = np.maximum(boxes[:, :2] - extents[:, :2], extents[:, 2:] - boxes[:, 2:])
    astray = single & drawn & (overhang > reach(boxes[:, 2:] - boxes[:, :2])).any(1)

    def show(row: int) -> str:
        mask, box = (", ".join(f"{value:g}" for value in corners[row]) for corners in (extents, boxes))
        return f"the mask spans ({mask}), but the box is ({box})"

    # If most masks are outside their boxes, the two use different coordinates.
    if astray.sum() >= MANY and astray.sum() > (single & drawn).sum() / 2:
        draft.report(
            findings,
            astray,
            "error",
            "mask_outside_box",
            show,
            "Give both the masks and the boxes in pixels of the image.",
        )
    else:
        draft.report(
            findings,
            astray,
            "warning",
            "mask_outside_box",
            show,
            "The mask is kept, but training may crop it to the box. Fix the mask or the box.",
        )


def _refuse_boxes_alone(draft: Draft, empty: int, objects: int, findings: Findings) -> None:
    what = f"instance segmentation needs masks, but none of the {objects:,} objects in train has one"
    if empty:
        what += f" ({empty:,} have one that covers no pixel: are the polygons in pixels?)"
    action = (
        "Export the data with masks (COCO polygons, COCO RLE or YOLO polygons), or train only bounding boxes with a "
        "preset such as `laptop`."
    )
    findings.add("error", "no_masks", draft.source, what, action)
