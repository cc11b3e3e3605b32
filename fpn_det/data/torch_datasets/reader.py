"""Read items so that the data set's random transforms are reproducible."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from fpn_det.data.images import Pixels
from fpn_det.data.load.augment import Sample
from fpn_det.data.torch_datasets.item import Item
from fpn_det.data.verify.image_check import short_digest
from fpn_det.errors import UserError
from fpn_det.schema.input import InputSettings

UNSEEDED = (
    "its random numbers do not come from torch, `random`, `numpy.random` or an albumentations pipeline of its own"
)

_generators = threading.Lock()  # the global ones, which evaluation's reading threads would otherwise share


@dataclass
class ItemReader:
    dataset: Any
    name: str  # for messages, as in `train_set`
    reading: InputSettings
    masks: bool

    def read(self, index: int, rng: np.random.Generator | None = None) -> Item:
        """Read an item.

        Without `rng`, it is the fixed version that is checked and evaluated, whatever the run's seed.
        """
        rng = rng or np.random.default_rng(index)
        with _generators, _seeded(int(rng.integers(2**32))):
            for pipeline in self._pipelines:
                pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))
            item = Item(self.dataset[index], f"{self.name}[{index}]", self.reading, self.masks)
            item.pixels = item.pixels.copy()  # the data set may fill its buffer again
        return item

    @cached_property
    def _pipelines(self) -> list[Any]:
        return list(_find_pipelines(self.dataset, set()))


@dataclass(frozen=True)
class ItemImages:
    """The items behind a split's records."""

    reader: ItemReader
    indices: Sequence[int]  # of each record's item
    digests: Sequence[str]  # of the views that the records describe
    labels: dict[int, int]  # the model's label for each of the data set's
    crowds_as_objects: bool
    repeats: bool

    def pixels(self, image: int) -> Pixels:
        item = self.reader.read(self.indices[image])
        if digest_of(item.pixels) != self.digests[image]:
            raise UserError(
                f"{item.name} is no longer the image that its labels were read with: the data has changed, or "
                f"{UNSEEDED}. Give a validation set without random transforms."
            )
        return item.pixels

    def draw(self, image: int, rng: np.random.Generator) -> Sample:
        """A newly transformed version to train on. The image and its target come from the same call."""
        item = self.reader.read(self.indices[image], rng)
        return item.sample(self.labels, self.reader.masks, self.crowds_as_objects)


def digest_of(pixels: Pixels) -> str:
    return short_digest(str(pixels.shape).encode() + pixels.tobytes())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the generators that transforms use, and put them back afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        # Each gets another seed: all three are the same algorithm, and would give the same numbers.
        random.seed(seed + 2**32)
        np.random.seed([seed, 2])
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _find_pipelines(dataset: Any, visited: set[int]) -> Iterator[Any]:
    """Find albumentations pipelines, which have their own generators, in the data set and in those that it wraps."""
    visited.add(id(dataset))
    for name, value in getattr(dataset, "__dict__", {}).items():
        for part in value if name == "datasets" and isinstance(value, list) else [value]:
            if hasattr(type(part), "set_random_state"):
                yield part
            elif (name in ("dataset", "datasets") or isinstance(part, Dataset)) and id(part) not in visited:
                yield from _find_pipelines(part, visited)
