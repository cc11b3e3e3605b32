"""Check the parsed labels against their images, the boxes against the image sizes, and what is left after that."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.decoding.jpeg import CUT_SHORT
from fpn_det.data.read.draft import Draft, Entry
from fpn_det.data.verify.image_check import inspect_images
from fpn_det.data.verify.problems import Findings
from fpn_det.records import Split
from fpn_det.schema.data import SPLITS, DataSettings

ROUNDING = 0.5  # pixels by which a box may cross the image's edge without a note
UNBOUNDED = 2**24  # the side assumed for an image of unknown size; no coordinate is larger
MANY = 5  # with fewer bad boxes than this, no systematic error is suspected
MANY_CROWDS = 0.2  # the share of a class's boxes; in COCO, crowds are about 1% of all


def check_images(draft: Draft, settings: DataSettings, findings: Findings) -> Draft:
    """Decode every image and settle its size. Return the draft without those that cannot be used."""
    usable = np.ones(len(draft.entries), np.bool_)

    def refuse(index: int, kind: str, file: str, what: str, cure: str) -> None:
        usable[index] = False
        record = "" if file == draft.entries[index].path else f"image {draft.entries[index].name}"
        if settings.skip_bad_images:
            findings.add(
                "warning", kind, file, what, "These images are left out, because data.skip_bad_images is set.", record
            )
        else:
            findings.add(
                "error", kind, file, what, f"{cure}, or skip these images with data.skip_bad_images=true.", record
            )

    _inspect([entry for entry in draft.entries if entry.path], findings.split)
    scales = np.ones((len(draft.entries), 2))
    for index, entry in enumerate(draft.entries):
        facts = entry.facts
        if not (entry.path and facts):
            key = findings.split if findings.split in SPLITS else "val"
            cure = f"Restore the images, set their folder with data.{key}.images=FOLDER"
            refuse(index, "missing_image", entry.file, f"not found in {', '.join(entry.tried[:3])}", cure)
            continue
        if facts.fault:
            refuse(index, "unreadable_image", entry.path, facts.fault, facts.cure or "Replace the files")
            continue
        if facts.cut:
            refuse(index, "truncated_image", entry.path, CUT_SHORT, "Replace the files")
            usable[index] = not settings.skip_bad_images  # a run of 0.1.0 may have begun with it
        if facts.pages > 1:
            action = (
                "Only the first page is used, with all the labels. To use the others, save each page as its own file."
            )
            findings.add("warning", "several_pages", entry.path, f"it has {facts.pages:,} pages", action)
        if draft.relative:
            scales[index] = facts.width, facts.height
            entry.drawn_on = 1, 1
        elif entry.height and entry.width and (entry.height, entry.width) != (facts.height, facts.width):
            what = f"the image is {facts.width}×{facts.height}, but {entry.file} says {entry.width}×{entry.height}"
            if settings.rescale_boxes:
                scales[index] = facts.width / entry.width, facts.height / entry.height
                entry.drawn_on = entry.height, entry.width
                findings.add("note", "size_mismatch", entry.path, what, "Its boxes are rescaled to fit.")
            else:
                cure = "Correct the size, rescale the boxes with data.rescale_boxes=true"
                refuse(index, "size_mismatch", entry.path, what, cure)
        if entry.ignore_exif:
            what = "its annotated size matches the image as stored, not the image after its EXIF rotation"
            findings.add(
                "note", "exif_ignored", entry.path, what, "The EXIF rotation is ignored, so that the boxes fit."
            )
        entry.height = facts.height
        entry.width = facts.width
    with np.errstate(all="ignore"):
        draft.objects.boxes[:] *= np.tile(scales, 2)[draft.owners]
        draft.objects.areas[:] *= scales.prod(1)[draft.owners]
    draft.drop_objects(~usable[draft.owners], "on images that cannot be used")
    return draft.select(usable)


def _inspect(entries: Sequence[Entry], split: str | None) -> None:
    """Images are upright, unless the annotated size shows that the boxes were drawn on the stored frame."""
    description = f"Checking {split} images"
    turned = []
    for entry, facts in zip(entries, inspect_images([str(e.path) for e in entries], description), strict=True):
        entry.facts = facts
        if entry.height != entry.width and (entry.width, entry.height) == (facts.height, facts.width):
            turned.append(entry)
    for entry, stored in zip(turned, inspect_images([str(e.path) for e in turned], description, True), strict=True):
        entry.ignore_exif = (entry.height, entry.width) == (stored.height, stored.width)
        if entry.ignore_exif and entry.facts:  # the upright thumbnail stays, to compare with other images
            entry.facts = msgspec.structs.replace(entry.facts, height=stored.height, width=stored.width)


def check_boxes(draft: Draft, findings: Findings) -> None:
    """Report the boxes that cannot be trained on as they are, and drop those that are invalid."""
    for entry in draft.entries:
        if not (entry.height and entry.width):
            entry.height = entry.width = UNBOUNDED
    boxes = draft.objects.boxes
    limits = draft.sizes[draft.owners, ::-1]
    with np.errstate(all="ignore"):
        sides = boxes[:, 2:] - boxes[:, :2]
        areas = draft.objects.areas
        areas[:] = np.where((areas > 0) & np.isfinite(areas), areas, sides.prod(1))
    numeric = np.asarray((abs(boxes) <= UNBOUNDED).all(1))
    inverted = numeric & (sides < 0).any(1)
    flat = numeric & ~inverted & (sides == 0).any(1)
    proper = numeric & (sides > 0).all(1)
    outside = proper & ((boxes[:, :2] >= limits) | (boxes[:, 2:] <= 0)).any(1)
    overhang = np.maximum(-boxes[:, :2], boxes[:, 2:] - limits)
    clipped = proper & ~outside & (overhang > ROUNDING).any(1)

    def show(row: int) -> str:
        corners = ", ".join(f"{value:g}" for value in boxes[row])
        return f"corners ({corners}) in an image of {limits[row, 0]}×{limits[row, 1]}"

    unlearnable = "These boxes are left out of training, but count as missed objects in evaluation. Fix or remove them."
    for rows, kind, action in [
        (~numeric, "box_not_four_numbers", "These boxes are left out of training and evaluation."),
        (inverted, "box_of_negative_size", "These boxes are left out of training and evaluation."),
        (flat, "box_without_area", unlearnable),
        (outside, "box_outside_image", unlearnable),
    ]:
        draft.report(findings, rows, "warning", kind, show, action)
    draft.report(
        findings,
        clipped,
        "note",
        "box_past_edge",
        show,
        "These boxes are clipped to the image for training, and used unchanged in evaluation.",
    )
    draft.report(
        findings, _repeated(draft) & proper, "warning", "repeated_box", show, "Both boxes are kept. Remove the copy."
    )
    far = proper & (overhang > 0.05 * limits).any(1)
    _suspect_convention(draft, sides, limits, ~proper | far, ~proper | outside, findings)
    draft.drop_objects(~numeric | inverted, "with missing numbers or a negative size")


def check_convention(pool: Draft, findings: Findings) -> None:
    """Check a small data set as a whole, since neither of its splits may have enough boxes to show a pattern."""
    whole = Findings(split=findings.split)
    check_boxes(pool.select(np.ones(len(pool.entries), np.bool_)), whole)
    findings.problems.extend(p for p in whole.problems if p.kind == "box_convention" and p.severity == "error")


def _repeated(draft: Draft) -> NDArray[np.bool_]:
    """Flag the objects that repeat an earlier one: the same box and class on the same image."""
    columns = [*draft.objects.boxes.T, draft.objects.labels, draft.owners]
    with np.errstate(all="ignore"):
        # Duplicates are neighbours when sorted by any mix of their columns, and one sort is cheaper than six.
        mix = sum(column * weight for column, weight in zip(columns, np.sqrt([2, 3, 5, 7, 11, 1e13]), strict=True))
    order = np.argsort(mix, kind="stable")
    repeated = np.zeros(len(order), np.bool_)
    repeated[order[1:]] = np.all([column[order[1:]] == column[order[:-1]] for column in columns], axis=0)
    return repeated


def _suspect_convention(
    draft: Draft,
    sides: NDArray[np.float64],
    limits: NDArray[np.int64],
    odd: NDArray[np.bool_],
    lost: NDArray[np.bool_],
    findings: Findings,
) -> None:
    """Boxes written in another convention are wrong even where they happen to fit, so that stops the run."""
    boxes = draft.objects.boxes
    count = len(odd)
    many = odd.sum() >= min(MANY, count) and odd.sum() > count / 4
    if count and not draft.relative and (sides > 0).any() and np.nanmax(sides) <= 1.01 and np.nanmax(boxes) <= 2:
        certain = True
        what = "every box lies within two pixels of the corner: they look normalised to 0–1"
    elif many:
        what = f"{odd.sum():,} of {count:,} boxes are empty or far outside their images"
        if draft.relative:
            certain = int(lost.sum()) > count / 2
            what = f"{what}: YOLO expects coordinates normalised to 0–1, not pixels"
        elif ((sides > boxes[:, :2]) & (sides <= limits + 1)).all(1).mean() > 0.95:
            certain = True
            what = f"{what}, but they fit if read as xyxy (x1 y1 x2 y2) in place of x y w h"
        else:
            certain = int(lost.sum()) > count / 2
            what = f"{what}: they may be xyxy, centred or normalised coordinates"
        certain = certain and int(odd.sum()) >= MANY
    else:
        return
    action = "Convert the boxes to the coordinates that this format expects."
    findings.add("error" if certain else "warning", "box_convention", draft.source, what, action)


def check_counts(split: Split, draft: Draft, findings: Findings) -> None:
    usable = split.usable
    crowd = split.objects.crowd
    labels = split.objects.labels[usable & ~crowd]
    if not len(labels):
        removed = {**draft.removed, "without area in their images": (~usable).sum(), "crowds": (usable & crowd).sum()}
        tally = ", ".join(f"{count:,} {reason}" for reason, count in removed.items() if count)
        what = f"{split.name} has {len(split):,} images and no usable box" + (f"; left out: {tally}" if tally else "")
        # A split with only background images can still be evaluated, though its metrics are n/a.
        fatal = split.name == "train" or tally or not len(split)
        findings.add(
            "error" if fatal else "warning", "nothing_left", draft.source, what, "Add labels, or fix the existing ones."
        )
    elif split.name == "train":
        absent = np.flatnonzero(np.bincount(labels, minlength=len(split.classes)) == 0)
        for label in absent.tolist():
            what = f"{split.classes.names[label]!r} has no boxes in train"
            findings.add(
                "warning",
                "class_without_boxes",
                draft.source,
                what,
                "The class is kept, but the model cannot learn it without examples.",
            )


def check_validated(train: Split, val: Split, draft: Draft, findings: Findings) -> None:
    """Report the classes that are missing from a validation split that was held out automatically."""
    action = (
        "AP, the choice of best.pt and the thresholds ignore this class. "
        "Add images of it that are unrelated to the existing ones."
    )
    for label in np.setdiff1d(train.objects.labels, val.objects.labels).tolist():
        what = (
            f"{train.classes.names[label]!r} appears in too few groups of related images to be in the validation "
            "split too"
        )
        findings.add("warning", "class_not_validated", draft.source, what, action)


def check_crowds(split: Split, draft: Draft, findings: Findings) -> None:
    """CVAT marks every object that was drawn as a mask as a crowd."""
    labels = split.objects.labels
    size = len(split.classes)
    crowds = np.bincount(labels[split.objects.crowd], minlength=size)
    totals = np.bincount(labels, minlength=size)
    action = (
        "Crowd regions are neither trained on nor evaluated. "
        "If these are single objects, add data.crowds_as_objects=true."
    )
    for label in np.flatnonzero((crowds >= MANY) & (crowds > MANY_CROWDS * totals)).tolist():
        what = f"{crowds[label]:,} of the {totals[label]:,} boxes of {split.classes.names[label]!r} have iscrowd 1"
        findings.add("warning", "many_crowds", draft.source, what, action)
