"""Augmentation pipelines from plain settings. Only this module imports albumentations, and late, as it is slow."""

import inspect
import random
import warnings
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.errors import UserError
from fpn_det.masks.rle import Patch
from fpn_det.masks.warp import coordinate_map, follow_map, resize_patch

MIN_VISIBILITY = 0.1  # a box of which a crop leaves less is a sliver, not an object
# These read or redraw the values of a mask, and what they are handed is a map of coordinates.
NOT_WITH_MASKS = {"CropNonEmptyMaskIfExists", "MaskDropout", "Morphological"}


class Sample(NamedTuple):
    image: NDArray[np.uint8]  # [H, W, 3] RGB
    boxes: NDArray[np.float32]  # [N, 4]
    labels: NDArray[np.int64]
    masks: list[Patch] | None = None  # one without pixels for an object that has only a box

    def select(self, rows: NDArray[np.int64]) -> "Sample":
        masks = None if self.masks is None else [self.masks[row] for row in rows]
        return Sample(self.image, self.boxes[rows], self.labels[rows], masks)

    def move_masks(self, move: Callable[[Patch, NDArray[np.float32]], Patch]) -> "Sample":
        """`move` takes each mask and its box. An object that it leaves nothing of is no longer in the picture."""
        if self.masks is None:
            return self
        moved = list(map(move, self.masks, self.boxes))
        left = [bool(new.pixels.any()) or not old.pixels.size for old, new in zip(self.masks, moved, strict=True)]
        return self._replace(masks=moved).select(np.flatnonzero(left))

    def resized(self, height: int, width: int) -> "Sample":
        before = self.image.shape[:2]
        boxes = self.boxes * np.array([width / before[1], height / before[0]] * 2, np.float32)
        image = np.asarray(cv2.resize(self.image, (width, height), interpolation=cv2.INTER_LINEAR), np.uint8)
        sample = self._replace(image=image, boxes=boxes).select(np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1)))
        return sample.move_masks(lambda patch, _: resize_patch(patch, before, (height, width)))


class Augmenter:
    """Applies `train.augment`: transforms given as a `name` and arguments, with `transforms` nested in `OneOf`."""

    def __init__(self, specs: Sequence[dict[str, Any]], masks: bool = False) -> None:
        self.pipeline = _compose(specs, masks) if specs else None

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if self.pipeline is None:
            return sample
        # One shared stream: `Compose(seed=)` would seed every transform alike, and two flips would fire together.
        self.pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        labelled = np.column_stack([sample.boxes, sample.labels, np.arange(len(sample.labels))]).astype(np.float32)
        places = {"mask": coordinate_map(*sample.image.shape[:2])} if sample.masks else {}
        try:
            result = self.pipeline(image=sample.image, bboxes=labelled, **places)
        except Exception as error:  # each transform has errors of its own, such as a crop larger than the image
            raise UserError(f"train.augment failed: {error}. Change that transform's arguments.") from error
        image = result["image"]
        labelled = np.asarray(result["bboxes"], np.float32).reshape(-1, 6)
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise UserError(
                "train.augment must return an 8-bit RGB image. Remove Normalize and similar transforms: "
                "the model does that."
            )
        kept = sample.select(labelled[:, 5].astype(np.int64))._replace(image=image, boxes=labelled[:, :4])
        return kept.move_masks(lambda patch, box: follow_map(patch, result["mask"], box))


def _compose(specs: Sequence[dict[str, Any]], masks: bool) -> Any:
    import albumentations as A

    boxes = A.BboxParams("pascal_voc", clip=True, filter_invalid_bboxes=True, min_visibility=MIN_VISIBILITY)
    transforms = [_build(spec, masks) for spec in specs]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Got processor for bboxes")  # a pipeline of colour changes alone is fine
        return A.Compose(transforms, bbox_params=boxes, strict=True, mask_interpolation=cv2.INTER_LINEAR)


def _build(spec: Any, masks: bool) -> Any:
    import albumentations as A

    if not isinstance(spec, dict) or not isinstance(spec.get("name"), str):
        raise UserError(
            f"train.augment: {spec} has no `name`. Write each transform as {{name: HorizontalFlip, p: 0.5}}."
        )
    arguments = dict(spec)
    name = arguments.pop("name")
    known: dict[str, Any] = {
        key: kind
        for key, kind in vars(A).items()
        if inspect.isclass(kind) and issubclass(kind, A.DualTransform | A.ImageOnlyTransform | A.BaseCompose)
    }
    _require_known(name, known, "albumentations has no transform")
    if masks and name in NOT_WITH_MASKS:
        raise UserError(f"train.augment: {name} cannot be used with an instance segmentation model. Remove it.")
    for argument in arguments:
        _require_known(str(argument), inspect.signature(known[name]).parameters, f"{name} has no argument")
    try:
        if issubclass(known[name], A.BaseCompose):
            parts = [_build(part, masks) for part in arguments.get("transforms", [])]
            return known[name](**arguments | {"transforms": parts})
        if name == "RandomRotate90":  # alone among them, it does not take `strict`
            return known[name](**arguments)
        return known[name](**arguments, strict=True)  # else a bad value is replaced by the default
    except (ValueError, TypeError) as error:
        raise UserError(f"train.augment: {name} cannot take {arguments}. Correct them: {error}") from error


def _require_known(word: str, known: Iterable[str], complaint: str) -> None:
    if word not in known:
        nearest = get_close_matches(word, list(known), n=1, cutoff=0)
        raise UserError(f"train.augment: {complaint} `{word}`. The nearest is `{''.join(nearest)}`.")
