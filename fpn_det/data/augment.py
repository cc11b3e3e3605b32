"""Augmentation pipelines from plain settings. Only this module imports albumentations, and late, as it is slow."""

import inspect
import random
import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.errors import UserError

MIN_VISIBILITY = 0.1  # a box of which a crop leaves less is a sliver, not an object


class Sample(NamedTuple):
    image: NDArray[np.uint8]  # [H, W, 3] RGB
    boxes: NDArray[np.float32]  # [N, 4]
    labels: NDArray[np.int64]


class Augmenter:
    """Applies `train.augment`: transforms given as a `name` and arguments, with `transforms` nested in `OneOf`."""

    def __init__(self, specs: Sequence[dict[str, Any]]) -> None:
        self.pipeline = _compose(specs) if specs else None

    def __call__(self, sample: Sample, chance: np.random.Generator) -> Sample:
        if self.pipeline is None:
            return sample
        # One shared stream: `Compose(seed=)` would seed every transform alike, and two flips would fire together.
        self.pipeline.set_random_state(chance, random.Random(int(chance.integers(2**63))))
        labelled = np.column_stack([sample.boxes, sample.labels]).astype(np.float32)
        try:
            result = self.pipeline(image=sample.image, bboxes=labelled)
        except Exception as error:  # each transform has errors of its own, such as a crop larger than the image
            raise UserError(f"train.augment failed: {error}. Change that transform's arguments.") from error
        image, labelled = result["image"], np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise UserError(
                "train.augment must leave an 8-bit RGB image. Remove Normalize and the like: the model does that."
            )
        return Sample(image, labelled[:, :4], labelled[:, 4].astype(np.int64))


def _compose(specs: Sequence[dict[str, Any]]) -> Any:
    import albumentations as A

    boxes = A.BboxParams("pascal_voc", clip=True, filter_invalid_bboxes=True, min_visibility=MIN_VISIBILITY)
    transforms = [_build(spec) for spec in specs]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Got processor for bboxes")  # a pipeline of colour changes alone is fine
        return A.Compose(transforms, bbox_params=boxes, strict=True)


def _build(spec: Any) -> Any:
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
    for argument in arguments:
        _require_known(str(argument), inspect.signature(known[name]).parameters, f"{name} has no argument")
    try:
        if issubclass(known[name], A.BaseCompose):
            return known[name](**arguments | {"transforms": [_build(part) for part in arguments.get("transforms", [])]})
        return known[name](**arguments, strict=True)  # else a bad value is replaced by the default
    except (ValueError, TypeError) as error:
        raise UserError(f"train.augment: {name} cannot take {arguments}. Correct them: {error}") from error


def _require_known(word: str, known: Iterable[str], complaint: str) -> None:
    if word not in known:
        nearest = get_close_matches(word, list(known), n=1, cutoff=0)
        raise UserError(f"train.augment: {complaint} `{word}`. The nearest is `{''.join(nearest)}`.")
