"""Which images are mixed into a draw, and at what zoom."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fpn_det.data.load.augment import Sample
from fpn_det.data.load.mosaic import Zoomed, copy_paste, mosaic
from fpn_det.data.load.sampler import Draw, Sampler
from fpn_det.ops.resize import resized_shape
from fpn_det.records import Split
from fpn_det.schema.input import MixSettings


class Partners(NamedTuple):
    mosaic: Sequence[Draw] = ()  # none or three
    donors: Sequence[Draw] = ()  # none or one, for copy-paste


class Mixer:
    """Partners come as often as the sampler draws them, from the images that label the same classes as the draw.

    In a mix of others, each class that any of them leaves unlabelled would have no negatives.
    """

    def __init__(self, settings: MixSettings, split: Split, sampler: Sampler, has_masks: bool) -> None:
        self.settings = settings
        self.has_masks = has_masks
        self.lists = split.federated.lists_of(split.ids) if split.federated else np.zeros(len(split), np.int64)
        order = self.lists[sampler.images].argsort(kind="stable")
        self.images = sampler.images[order]
        self.sorted_lists = self.lists[self.images]
        self.edges = np.append(0, sampler.repeats[order].cumsum())  # image i owns edges[i] to edges[i + 1]

    def partners(self, draw: Draw, rng: np.random.Generator) -> Partners:
        own = self.lists[draw.image]
        first, end = self.sorted_lists.searchsorted([own, own + 1])
        points = rng.uniform(self.edges[first], self.edges[end], 4)
        images = self.images[first + self.edges[first + 1 : end].searchsorted(points)]
        # A repeat of its own gives each partner other augmentation than it has in any other sample.
        draws = [Draw(draw.epoch, image, int(rng.integers(2**31))) for image in images.tolist()]
        is_mosaic = rng.random() < self.settings.mosaic
        is_pasted = rng.random() < self.settings.copy_paste and self.has_masks
        return Partners(draws[:3] if is_mosaic else (), draws[3:] if is_pasted else ())

    def __call__(
        self, samples: Sequence[Sample], partners: Partners, short_side: int, max_side: int, rng: np.random.Generator
    ) -> Sample:
        """Mix a draw's sample with its partners', which follow it, at the size that it would have had alone."""

        def zoomed(sample: Sample) -> Zoomed:
            height, width, _ = sample.image.shape
            usual = max(resized_shape(height, width, short_side, max_side)) / max(height, width)
            least, most = self.settings.zoom
            return sample, usual * rng.uniform(least, most)

        own = samples[0]
        shape = resized_shape(own.image.shape[0], own.image.shape[1], short_side, max_side)
        mixed = mosaic(list(map(zoomed, samples[:4])), *shape, rng) if partners.mosaic else own.resized(*shape)
        return copy_paste(mixed, zoomed(samples[-1]), rng) if partners.donors else mixed
