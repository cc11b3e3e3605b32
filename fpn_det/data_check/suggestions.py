"""Settings that would suit the data better. They are rules of thumb, each with the count that it rests on."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fpn_det.data.sizes import (
    COMFORTABLE_SIDE,
    WORTHWHILE,
    Resized,
    input_for_tiny,
    resize_objects,
    scale_input,
    shrinking_factor,
)
from fpn_det.data.tiles import in_tiles
from fpn_det.data_check.fit import COVERED_IOU, Fit, best_anchors, objects_per_image
from fpn_det.models.spec import DetectorSpec
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.schema.anchors import AnchorSettings
from fpn_det.schema.changes import overrides_between
from fpn_det.schema.input import InputSettings

FITTING_SAMPLE = 10_000
FEWEST_STEPS = 500


@dataclass(frozen=True)
class Suggestion:
    overrides: list[str]
    reason: str


def suggest(train: Split, fit: Fit, settings: Settings) -> list[Suggestion]:
    sizes, why = _input_size(fit.objects, settings.input)
    found = [Suggestion(overrides_between("input", settings.input, sizes), why)] if sizes != settings.input else []
    # Anchors are fitted to the objects as they will be once the first suggestion is taken.
    objects, tiles = (resize_objects(train, sizes), in_tiles(train, sizes)) if found else (fit.objects, fit.tiles)
    anchors = _anchors(objects, fit.spec.anchors, settings.model.neck.levels) if fit.spec.anchors else None
    others = anchors, _roi_samples(tiles, fit.spec), _length(tiles, settings)
    return [*found, *filter(None, others)]


def _input_size(objects: Resized, current: InputSettings) -> tuple[InputSettings, str]:
    if objects.tiny.mean() >= WORTHWHILE:
        larger = input_for_tiny(objects, current) or current
        cost = f"at {(larger.inference_side / current.inference_side) ** 2:.1f} times the pixels in each step"
        if larger.tile:
            cost = "by cutting the images into tiles, in training, evaluation and prediction alike"
        share = f"{objects.tiny.mean():.0%} of the objects are under {objects.tiny_side} px across after resizing"
        return larger, f"{share}. This makes most of them large enough, {cost}."
    factor = shrinking_factor(objects)
    why = (
        f"The images are enlarged {objects.enlargement:.1f} times, which takes time and adds no detail. "
        f"At this size {1 - WORTHWHILE:.0%} of the objects are still at least {COMFORTABLE_SIDE} px across."
    )
    return (factor < 1 and scale_input(objects, current, factor)) or current, why


def _anchors(objects: Resized, current: AnchorSettings, levels: tuple[int, ...]) -> Suggestion | None:
    rows = np.random.default_rng(0).permutation(len(objects.boxes))[:FITTING_SAMPLE]
    boxes = objects.boxes[rows]
    shapes = objects.shapes[rows]

    def coverage(anchors: AnchorSettings) -> float:
        return float((best_anchors(boxes, shapes, anchors, levels)[0] >= COVERED_IOU).mean())

    widths, heights = (boxes[:, 2:] - boxes[:, :2]).clip(1).T
    fitted = sorted({float(f"{ratio:.2g}") for ratio in np.quantile(heights / widths, [0.1, 0.5, 0.9])})
    candidates = [
        replace(current, sizes=[[size * scale for size in level] for level in current.sizes], ratios=ratios)
        for ratios in (current.ratios, fitted)
        for scale in (1, 0.5, 2, 0.25)
    ]
    scores = [coverage(candidate) for candidate in candidates]
    # The first is the current one. Of those nearly as good as the best, take the one that changes least.
    best = next(index for index, score in enumerate(scores) if score >= max(scores) - 0.02)
    if scores[best] - scores[0] < WORTHWHILE:
        return None
    why = f"These anchors cover {scores[best]:.0%} of the objects at IoU {COVERED_IOU}, instead of {scores[0]:.0%}."
    return Suggestion(overrides_between("model.anchors", current, candidates[best]), why)


def _roi_samples(train: Split, spec: DetectorSpec) -> Suggestion | None:
    if not spec.roi_samples:
        return None
    key, samples = spec.roi_samples
    usual = math.ceil(np.median(objects_per_image(train)))
    room = int(samples * spec.positive_fraction)
    if not 0 < room < usual:
        return None
    why = (
        f"Half the images have {usual} objects or more, but the box head is trained on at most {room} per image in "
        "each step."
    )
    return Suggestion([f"{key}={samples * math.ceil(usual / room)}"], why)


def _length(train: Split, settings: Settings) -> Suggestion | None:
    epochs, batch = settings.train.epochs, settings.train.batch_size
    steps = math.ceil(math.ceil(len(train) / batch) * (epochs or 0))
    if not 0 < steps < FEWEST_STEPS or settings.train.min_steps:
        return None
    why = f"{epochs:g} epochs of {len(train):,} images are only {steps} steps, and the heads start from random weights."
    return Suggestion([f"train.max_steps={FEWEST_STEPS}"], why)
