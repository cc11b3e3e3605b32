"""Which images each step sees. It is a function of (seed, step), so a run can start anywhere."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.load.repeats import round_repeats

GROUPS_PER_OCTAVE = 5  # of aspect ratio: within a group, padding wastes at most 13%


class Draw(NamedTuple):
    """One showing of an image. With the run's seed, it decides the augmentation."""

    epoch: int
    image: int
    repeat: int = 0  # an image may come again in an epoch, augmented anew: for a rare class, or to fill the last batch
    mixed: bool = False  # whether the run is still in the part that has mosaic and copy-paste


class Sampler:
    """Shuffled batches of images of like shape. Each epoch shows every image."""

    def __init__(
        self,
        sizes: NDArray[np.int64],
        batch_size: int,
        seed: int,
        images: NDArray[np.int64] | None = None,
        repeats: NDArray[np.float64] | None = None,
    ) -> None:
        """Only `images` are drawn, if they are given. `repeats` says of every image how often an epoch shows it."""
        self.images = np.arange(len(sizes)) if images is None else images
        self.repeats = np.ones(len(self.images)) if repeats is None else repeats[self.images]
        self.groups = np.round(np.log2(sizes[:, 1] / sizes[:, 0]) * GROUPS_PER_OCTAVE)
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = math.ceil(self.repeats.sum() / batch_size)

    def epoch(self, epoch: int) -> NDArray[np.int64]:
        """The epoch's images: [steps, batch size]."""
        rng = np.random.default_rng([self.seed, epoch])
        images = self.images
        if (self.repeats > 1).any():
            images = images.repeat(round_repeats(self.repeats, rng))
        images = np.resize(rng.permutation(images), self.steps_per_epoch * self.batch_size)
        # A rare shape shares a batch with its nearest neighbours, so it neither waits nor is dropped.
        images = images[np.argsort(self.groups[images], kind="stable")]
        return rng.permutation(images.reshape(-1, self.batch_size))

    def steps(self, first: int) -> Iterator[list[Draw]]:
        """The draws of step `first`, counted from 0, and of all steps after it."""
        first_epoch, skipped = divmod(first, self.steps_per_epoch)
        for epoch in count(first_epoch):
            seen: Counter[int] = Counter()
            for position, images in enumerate(self.epoch(epoch)):
                draws = []
                for image in images.tolist():
                    draws.append(Draw(epoch, image, seen[image]))
                    seen[image] += 1
                if epoch > first_epoch or position >= skipped:
                    yield draws
