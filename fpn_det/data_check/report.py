"""Examine a data set in one pass, and give the result as JSON and as text."""

import logging
import shlex
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fpn_det.data.auto_scale import with_input_size
from fpn_det.data.dataset import ERRORS_SHOWN, Dataset, open_dataset
from fpn_det.data.sizes import Resized, cure_for_tiny, resize_objects
from fpn_det.data.verify.depth import describe_range, with_range
from fpn_det.data.verify.problems import Problem, describe_problems
from fpn_det.data_check.fit import COVERED_IOU, Fit, measure_fit
from fpn_det.data_check.samples import Picture, draw_samples
from fpn_det.data_check.sets import SetSummary, summarise_sets
from fpn_det.data_check.suggestions import Suggestion, suggest
from fpn_det.errors import UserError
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.schema.input import InputSettings
from fpn_det.weights.checkpoint import Checkpoint, read_checkpoint

log = logging.getLogger(__name__)

WARNINGS_SHOWN = 20  # of each kind


@dataclass
class Report:
    """The result of `fpn_det.check`.

    Attributes:
        trainable: Whether training can start, which is so when no problem is an error.
        problems: Every error, warning and note. Each has `severity`, `kind`, `file`, `what` and `action`.
        suggestions: Settings that would suit the data better. Each has `overrides` and `reason`.
        command: The training command with all suggestions applied.
    """

    dataset: Dataset
    settings: Settings
    arguments: list[str]  # the config and overrides that were checked
    problems: list[Problem]
    fit: Fit | None = None  # None when there is nothing to train on
    suggestions: list[Suggestion] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)

    @cached_property
    def sets(self) -> dict[str, SetSummary]:
        return summarise_sets(self.dataset)

    @property
    def errors(self) -> int:
        return sum(problem.severity == "error" for problem in self.problems)

    @property
    def trainable(self) -> bool:
        return not self.errors

    @property
    def verdict(self) -> str:
        if self.trainable:
            return "This data can be trained on."
        noun = "errors" if self.errors > 1 else "error"
        return f"This data cannot be trained on yet: fix the {self.errors:,} {noun} first."

    @property
    def command(self) -> str:
        """The training command with every suggestion, quoted for a shell."""
        suggested = [override for suggestion in self.suggestions for override in suggestion.overrides]
        return shlex.join(["fpn-det", "train", *self.arguments, *suggested])

    def as_json(self) -> dict[str, Any]:
        """Return the content of `check.json` as a dict."""
        splits = {}
        for name, split in self.dataset.splits.items():
            splits[name] = {"images": len(split), "boxes": int(split.usable.sum())}
            if self.settings.model.has_masks:
                splits[name]["masks"] = split.mask_count
        return {
            "format": self.dataset.format,
            "trainable": self.trainable,
            "classes": list(self.dataset.classes.names),
            "splits": splits,
            **({"sets": {name: asdict(summary) for name, summary in self.sets.items()}} if self.sets else {}),
            "val_images": [str(record.path) for record in self.dataset.splits["val"]] if self.dataset.held_out else [],
            "pixel_range": self.settings.input.pixel_range,
            "fit": self.fit and self.fit.summary(),
            "suggestions": [asdict(suggestion) for suggestion in self.suggestions],
            "command": self.command,
            "problems": [vars(problem) for problem in self.problems],
        }

    def as_text(self) -> str:
        """Return the summary that the `check` command prints."""
        parts = [
            "\n".join([self.dataset.headline(), *(summary.describe(name) for name, summary in self.sets.items())]),
            describe_range(self.settings.input),
            describe_problems((each for each in self.problems if each.severity != "error"), WARNINGS_SHOWN),
        ]
        if self.fit:
            parts.append(_describe_fit(self.fit, self.settings.input))
        parts += [f"Suggested: {shlex.join(each.overrides)}\n  {each.reason}" for each in self.suggestions]
        # Errors come last, where a reader looks first.
        parts.append(describe_problems((each for each in self.problems if each.severity == "error"), ERRORS_SHOWN))
        parts.append(f"{self.verdict}\n  {self.command}" if self.trainable else self.verdict)
        return "\n\n".join(filter(None, parts))


def _describe_fit(fit: Fit, sizes: InputSettings) -> str:
    summary = fit.summary()
    lines = [f"After resizing, the median object is {summary['median_side']:.0f} px across."]
    if fit.spec.anchors:
        lines.append(f"Anchors cover {summary['anchor_coverage']:.1%} of the objects at IoU {COVERED_IOU}.")
    levels = ", ".join(f"{level} {share:.0%}" for level, share in summary["levels"].items())
    where = f"The objects are {fit.spec.by_size.verb}" if fit.spec.by_size else "The objects' best anchors are on"
    lines.append(f"{where} these pyramid levels: {levels}.")
    lines.append(
        f"The most crowded {'tile' if sizes.tile else 'image'} has {summary['most_objects']:,} objects, and the limit "
        f"on detections is {summary['max_detections']:,}."
    )
    return "\n".join(lines)


def examine(settings: Settings, arguments: list[str]) -> Report:
    start = _read_start(settings)
    history = start.history if start else None
    dataset = open_dataset(settings.data, history=history, masks=settings.model.has_masks, training=True)
    train = dataset.splits.get("train")
    if train is not None:
        settings = replace(settings, input=_reading(settings, train, start))
        settings = with_input_size(settings, train)
        dataset = dataset.read_as(settings.input)
    report = Report(dataset, settings, arguments, list(dataset.problems))
    if train is None or not train.is_target.any():
        return report
    report.fit = fit = measure_fit(train, dataset.splits.get(settings.data.split, train), settings)
    first_level = settings.model.neck.first_level
    for split in dataset.splits.values():
        objects = fit.objects if split is train else resize_objects(split, settings.input, first_level)
        report.problems += _tiny_objects(split, objects, settings)
    report.suggestions = suggest(train, fit, settings)
    if any(problem.kind == "missing_band" for problem in report.problems):
        return report
    try:
        report.pictures = draw_samples(fit, settings)
    except UserError as error:
        action = "Training would stop here."
        report.problems.append(
            Problem("failed_augmentation", "error", "train", "train.augment", "", str(error), action)
        )
    return report


def _reading(settings: Settings, train: Split, start: Checkpoint | None) -> InputSettings:
    """The input settings with the bands and the pixel range that training would use."""
    earlier = start.input_settings if start else None
    own = replace(settings.input, bands=settings.input.bands or (earlier.bands if earlier else None))
    return with_range(own, train, earlier if settings.resume else None, earlier)


def _read_start(settings: Settings) -> Checkpoint | None:
    """The checkpoint that training would start from. Other libraries' weights record no data, so none is fetched."""
    path = settings.resume or settings.init
    if not path:
        return None
    try:
        return read_checkpoint(path)
    except UserError as error:
        if Path(path).suffix == ".pt":
            log.warning(f"The split and the classes are shown as for a new model. {error}")
        return None


def _tiny_objects(split: Split, objects: Resized, settings: Settings) -> list[Problem]:
    """One problem for each image that has any, the smallest objects first."""
    cure = cure_for_tiny(objects, settings.input)
    rows = np.flatnonzero(objects.tiny)
    rows = rows[objects.sides[rows].argsort(kind="stable")]
    _, firsts, counts = np.unique(objects.images[rows], return_index=True, return_counts=True)
    problems = []
    for first, count in sorted(zip(firsts.tolist(), counts.tolist(), strict=True)):
        record = split[objects.images[rows[first]]]
        x1, y1, x2, y2 = objects.boxes[rows[first]]
        what = f"an object is only {x2 - x1:.1f}×{y2 - y1:.1f} px after resizing"
        if count > 1:
            what += f", and {count:,} objects in this image are under {objects.tiny_side} px across"
        place = str(record.path), f"image {record.id}"
        problems.append(Problem("tiny_object", "warning", split.name, *place, what, cure))
    return problems
