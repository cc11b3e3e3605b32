"""Data sets as torchvision's users write them."""

import random

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2


class Pedestrians(torch.utils.data.Dataset):
    """The form of the Penn-Fudan tutorial: two bright figures on noise, each with the label 1."""

    def __init__(self, count, transforms=None, seed=0):
        self.count, self.transforms, self.seed = count, transforms, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng = np.random.default_rng([self.seed, index])
        image = torch.from_numpy(rng.integers(0, 100, (3, 64, 96), np.uint8))
        masks = torch.zeros(2, 64, 96, dtype=torch.uint8)
        for mask, left, top in zip(masks, rng.integers([0, 48], [20, 68]), rng.integers(0, 25, 2), strict=True):
            mask[top : top + 30, left : left + 10] = 1
            mask[top + 20 : top + 30, left : left + 20] = 1
        image[:, masks.any(0).bool()] = 255
        boxes = masks_to_boxes(masks)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(64, 96)),
            "masks": tv_tensors.Mask(masks),
            "labels": torch.ones(2, dtype=torch.int64),
            "image_id": 100 + index,
            "area": (boxes[:, 2:] - boxes[:, :2]).prod(1),
            "iscrowd": torch.zeros(2, dtype=torch.int64),
        }
        pair = tv_tensors.Image(image), target
        return self.transforms(*pair) if self.transforms else pair


class Changed(torch.utils.data.Dataset):
    def __init__(self, dataset, change):
        self.dataset, self.change = dataset, change

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.change(*self.dataset[index])


def tutorial_transforms(train):
    flips = [v2.RandomHorizontalFlip(0.5)] if train else []
    return v2.Compose([*flips, v2.ToDtype(torch.float, scale=True), v2.ToPureTensor()])


def dimmed_at_random(image, target):
    """It draws from Python's and NumPy's generators, as `RandomHorizontalFlip` does from torch's."""
    return image * random.uniform(0.9, 1) * np.random.uniform(0.9, 1), target


def with_target(**changes):
    return lambda image, target: (image, target | changes)
