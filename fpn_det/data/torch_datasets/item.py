"""Validate one (image, target) item in torchvision's form."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fpn_det.data.images import UNSET, to_pixels
from fpn_det.data.load.augment import Sample
from fpn_det.data.read.draft import make_objects
from fpn_det.errors import UserError
from fpn_det.masks.rle import NO_MASK, Patch
from fpn_det.records import Id
from fpn_det.schema.input import InputSettings

TARGET_FORM = (
    "Give a dict with `boxes` (x1 y1 x2 y2), `labels` and, optionally, `masks`. "
    "For torchvision's own data sets, use torchvision.datasets.wrap_dataset_for_transforms_v2."
)


class Item:
    """A validated item. Its labels are still the data set's own numbers.

    It is not a dataclass, because Lightning would walk through a dataclass pixel by pixel.
    """

    def __init__(self, pair: Any, name: str, reading: InputSettings = UNSET, masks: bool = True) -> None:
        self.name = name
        try:
            if not (isinstance(pair, Sequence) and len(pair) == 2):
                raise UserError(f"it is a {type(pair).__name__}. Make each item a pair (image, target).")
            image, target = pair
            self.pixels = to_pixels(image, reading)
            _require_keys(target)
            boxes = _boxes(target.get("boxes", []), self.size)
            labels = _labels(target.get("labels", []), len(boxes))
            self.objects = make_objects(boxes, labels, _areas(target, len(boxes)), _crowds(target, len(boxes)))
            self.masks = _masks(target["masks"], len(boxes), self.size) if masks and "masks" in target else None
            self.id = _image_id(target.get("image_id"))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def sample(self, labels: Mapping[int, int], with_masks: bool, crowds_as_objects: bool) -> Sample:
        """What to train on. `labels` turns the data set's numbers into the model's, or into -1 to leave a class out."""
        numbers = self.objects.labels.tolist()
        if unknown := set(numbers) - labels.keys():
            raise unknown_label(self.name, min(unknown), labels)
        own = np.array([labels[number] for number in numbers], np.int64)
        boxes, has_area = self.objects.clipped(*self.size)
        masks = (self.masks or [NO_MASK] * len(own)) if with_masks else None
        kept = has_area & (own >= 0) & (crowds_as_objects | ~self.objects.crowd)
        return Sample(self.pixels, boxes, own, masks).select(np.flatnonzero(kept))


def unknown_label(place: str, label: int, known: Mapping[int, Any]) -> UserError:
    return UserError(
        f"{place} has the label {label}, which is not one of the {len(known)} classes. "
        "A list of classes counts from 0. "
        "Where labels count from 1, as in torchvision, give each class its number: classes={1: 'cat', 2: 'dog'}."
    )


def _require_keys(target: Any) -> None:
    if not isinstance(target, Mapping):
        raise UserError(f"its target is a {type(target).__name__}. {TARGET_FORM}")
    is_empty = target.keys() <= {"image_id"}  # as torchvision gives an image of COCO that has no objects
    if not (is_empty or target.keys() >= {"boxes", "labels"}):
        raise UserError(f"its target has the keys {', '.join(map(str, target))}. {TARGET_FORM}")


def _numbers(values: Any, key: str) -> NDArray[Any]:
    try:
        array = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    except (ValueError, TypeError):
        array = np.array(None)
    if array.dtype.kind not in "buif":
        raise UserError(f"`{key}` is not an array of numbers. Give a tensor, a NumPy array or a list.")
    return array


def _boxes(given: Any, size: tuple[int, int]) -> NDArray[np.float64]:
    boxes = _numbers(given, "boxes").astype(np.float64)
    if not boxes.size:
        return boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,):
        raise UserError(f"`boxes` has the shape {boxes.shape}. Give one row of x1 y1 x2 y2 for each object.")
    if hasattr(given, "canvas_size"):  # torchvision's BoundingBoxes say what they are
        from torchvision.ops import box_convert

        if tuple(given.canvas_size) != size:
            raise UserError(
                f"its boxes are for a height and width of {tuple(given.canvas_size)}, and the image has {size}. "
                "Transform the image and the target together."
            )
        boxes = box_convert(torch.from_numpy(boxes), given.format.name.lower(), "xyxy").numpy()
    if not (is_box := np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)).all():
        corners = ", ".join(f"{value:g}" for value in boxes[~is_box][0])
        raise UserError(f"({corners}) is not a valid box. Give x1 y1 x2 y2 in pixels, not x y w h.")
    return boxes


def _labels(given: Any, count: int) -> NDArray[np.int64]:
    labels = _numbers(given, "labels").ravel()
    if len(labels) != count or (labels % 1).any():
        raise UserError(
            f"it has {count} boxes, but the labels are {labels[:9].tolist()}. Give one integer for each box."
        )
    return labels.astype(np.int64)


def _areas(target: Mapping[str, Any], count: int) -> NDArray[Any] | int:
    """The target's areas. torchvision's transforms may drop boxes but not their areas, and then box areas are used."""
    areas = _numbers(target.get("area", []), "area").ravel()
    return areas if len(areas) == count else 0


def _crowds(target: Mapping[str, Any], count: int) -> NDArray[np.bool_] | bool:
    crowds = _numbers(target.get("iscrowd", []), "iscrowd").ravel() != 0
    if crowds.any() and len(crowds) != count:
        raise UserError(
            f"it has {count} boxes, but {len(crowds)} values in `iscrowd`. When you drop a box, drop its value too, "
            "as SanitizeBoundingBoxes does with labels_getter=lambda pair: (pair[1]['labels'], pair[1]['iscrowd'])."
        )
    return crowds if crowds.any() else False


def _masks(given: Any, count: int, size: tuple[int, int]) -> list[Patch]:
    masks = _numbers(given, "masks")
    if (count or masks.size) and masks.shape != (count, *size):
        raise UserError(
            f"`masks` has the shape {masks.shape}. Give one mask of the image's size for each box: {(count, *size)}."
        )
    threshold = 0.5 if masks.dtype.kind == "f" else 0
    return [_patch(mask > threshold) for mask in masks]


def _patch(mask: NDArray[np.bool_]) -> Patch:
    rows = np.flatnonzero(mask.any(1))
    if not len(rows):
        return NO_MASK
    band = mask[rows[0] : rows[-1] + 1]
    columns = np.flatnonzero(band.any(0))
    return Patch(band[:, columns[0] : columns[-1] + 1].astype(np.uint8), int(columns[0]), int(rows[0]))


def _image_id(given: Any) -> Id | None:
    if isinstance(given, torch.Tensor | np.ndarray | np.generic) and given.reshape(-1).shape == (1,):
        given = given.item()
    return given if isinstance(given, int | str) else None
