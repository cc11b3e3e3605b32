"""The part of `eval` that writes the images with likely label errors, for people to correct in their own tool."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fpn_det.data.images import to_pixels
from fpn_det.data.read.tree import common_folder
from fpn_det.evaluation.analysis.examples import Example, add_pictures, describe
from fpn_det.evaluation.analysis.mistakes import NONE, Outcome
from fpn_det.evaluation.analysis.report import Report
from fpn_det.geometry.boxes import to_xywh
from fpn_det.inference.instances import Labels
from fpn_det.inference.media.listing import as_text
from fpn_det.inference.sources import MediaFrame, name_media
from fpn_det.inference.writers import image_name
from fpn_det.labelling.corrections import labelled_classes, labels_of
from fpn_det.labelling.drafts import MOST_PICTURES, PAGE, Drafts
from fpn_det.labelling.suspects import KINDS, rank_suspects
from fpn_det.outputs import Job, OutputFolder, claim_output
from fpn_det.progress import show
from fpn_det.reports.pages import render
from fpn_det.schema import Settings

log = logging.getLogger(__name__)

LIST = "suggestions.json"


def write_corrections(report: Report, settings: Settings, parent: OutputFolder) -> None:
    """Write into a new folder each time, which no later evaluation replaces or clears."""
    mistakes = report.mistakes
    split = report.split
    rows = rank_suspects(mistakes)[: settings.eval.corrections]
    if not len(rows):
        show("The model found no likely label errors, so there are no corrections to write.")
        return
    owners = mistakes.matches.found.images[mistakes.detections[rows]]
    images = list(dict.fromkeys(owners.tolist()))
    paths = [os.path.abspath(split[image].path) for image in images]  # noqa: PTH100
    media = name_media(list(map(Path, paths)), common_folder(paths))
    classes, places = labelled_classes(split)
    applies = settings.eval.apply_corrections
    names = {}

    def labelled() -> Iterator[tuple[MediaFrame, Labels]]:
        for image, file in zip(images, media, strict=True):
            frame = MediaFrame(to_pixels(split[image], report.reading), file.path, media=file)
            names[image] = image_name(frame)
            labels = labels_of(mistakes, image, rows[owners == image] if applies else rows[:0])
            yield frame, replace(labels, labels=places[labels.labels], class_names=classes.names)

    drafts = Drafts(classes, replace(settings.predict, masks="rle"))  # polygons would move every mask's edge
    job = Job("eval", parent.job.subject, [*drafts.names, LIST])
    with claim_output(job, None, parent.path / "corrections") as folder:
        drafts.write(folder, labelled())
        suggestions = [_as_json(report, row, image, names[image]) for row, image in zip(rows, owners, strict=True)]
        folder.write(LIST, json.dumps(suggestions, indent=1).encode())
        examples = [_example(report, row, image) for row, image in zip(rows[:MOST_PICTURES], owners, strict=False)]
        add_pictures(examples, report.reading)
        for rank, (example, image) in enumerate(zip(examples, owners, strict=False), 1):
            example.title = f"{rank}. {example.title}"
            example.record = replace(example.record, path=Path(names[image]))
        values = {"count": len(rows), "images": len(images), "applied": applies, "listing": LIST}
        page = render("reports/corrections_page.html", report=report, examples=examples, **values)
        folder.write(PAGE, page.encode(errors="backslashreplace"))
    if applies:
        log.warning(
            "The exported labels include the model's suggestions. "
            "Review each one, or the model's mistakes will become your labels."
        )
    show(as_text(f"Likely label errors: {len(rows):,} in {len(images):,} images. Open {folder.path / PAGE}"))


def _example(report: Report, row: int, image: int) -> Example:
    example = describe(report, row, image)
    example.title = f"{KINDS[Outcome(report.mistakes.outcomes[row])]}: {example.title}"
    return example


def _as_json(report: Report, row: int, image: int, name: str) -> dict[str, Any]:
    mistakes = report.mistakes
    split = report.split
    found = mistakes.matches.found
    detection = mistakes.detections[row]
    target = mistakes.objects[row]

    def described(boxes: np.ndarray, labels: np.ndarray, index: int) -> dict[str, Any]:
        return {"class": split.classes.names[labels[index]], "bbox": to_xywh(boxes[[index]])[0].tolist()}

    return {
        "kind": KINDS[Outcome(mistakes.outcomes[row])].lower(),
        "file": name,
        "source": as_text(split[image].path),
        "label": None if target == NONE else described(split.objects.boxes, split.objects.labels, target),
        "suggestion": described(found.boxes, found.labels, detection) | {"score": float(found.scores[detection])},
    }
