"""Records become batches: read, augment, mix, resize and pad."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from fpn_det.data.images import read_image
from fpn_det.data.load.augment import Augmenter, Sample
from fpn_det.data.load.image_cache import DecodedImages
from fpn_det.data.load.mixer import Mixer, Partners
from fpn_det.data.load.sampler import Draw
from fpn_det.data.tiles import Tiles
from fpn_det.data.torch_datasets.reader import ItemImages
from fpn_det.errors import UserError
from fpn_det.masks.rle import Patch, decode
from fpn_det.ops.resize import COARSEST_STRIDE, padded_shape, resized_shape
from fpn_det.records import Record, Split
from fpn_det.schema.input import InputSettings
from fpn_det.structures import Batch, Images, Masks, Targets

AUGMENTATION, SIDE, SAMPLING, SHIFT, ITEM, PARTNERS, MIXING = range(7)  # what a stream of random numbers is for


@dataclass
class Batcher:
    """Makes a step's batches from its draws. Nothing else matters: not the worker, nor what came before."""

    split: Split  # or its tiles
    augment: Augmenter
    short_sides: Sequence[int]
    max_side: int
    seed: int
    size_per_image: bool = False
    multiple: int = COARSEST_STRIDE  # of the padded sides
    decoded: DecodedImages | None = None
    spread: Callable[..., Iterator[Sample]] = map  # or a thread pool's, to read several images at once
    reading: InputSettings = field(default_factory=InputSettings)  # for its bands and its range
    new_views: bool = False  # let a torch-style data set transform each draw anew, as for training
    mixer: Mixer | None = None

    def __call__(self, draws: Sequence[Draw], passes: Sequence[Sequence[int]]) -> list[Batch]:
        """One batch for each forward pass, which names its images by their positions in `draws`."""
        sides = [self._side(draw if self.size_per_image else draws[0]) for draw in draws]
        sizes = self.split.sizes[[draw.image for draw in draws]].tolist()
        shapes = [resized_shape(h, w, side, self.max_side) for (h, w), side in zip(sizes, sides, strict=True)]
        batches = []
        for positions in passes:
            samples = list(self._samples([draws[i] for i in positions], [sides[i] for i in positions]))
            found = [sample.image.shape[:2] for sample in samples]
            # Padding changes the features. With the whole step's padding, the update is the same however the step is
            # divided. A crop makes that shape unknowable, and then each pass has its own.
            foreseen = found == [shapes[i] for i in positions]
            height, width = np.max(shapes if foreseen else found, axis=0).tolist()
            seeds = [int(self._rng(draws[i], SAMPLING).integers(2**31)) for i in positions]
            batch = pad_batch(samples, padded_shape(height, width, self.multiple), seeds)
            batches.append(self._with_unlabelled(batch, [draws[i].image for i in positions]))
        return batches

    def _with_unlabelled(self, batch: Batch, images: list[int]) -> Batch:
        if self.split.federated is None:
            return batch
        unlabelled = self.split.federated.unlabelled(self.split.ids[images], len(self.split.classes))
        return batch._replace(targets=batch.targets._replace(unlabelled=torch.from_numpy(unlabelled)))

    def alone(self, image: int) -> Batch:
        """One image, as the first epoch would show it."""
        return self([Draw(0, image)], [[0]])[0]

    def _rng(self, draw: Draw, purpose: int) -> np.random.Generator:
        key = draw.epoch, draw.image, draw.repeat, purpose
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def _side(self, draw: Draw) -> int:
        return int(self._rng(draw, SIDE).choice(self.short_sides))

    def _decode(self, record: Record) -> NDArray[np.uint8]:
        return record.read() if record.read else read_image(record.path, record.ignore_exif, True, self.reading)

    def _read(self, draw: Draw) -> Sample:
        if isinstance(self.split, Tiles):
            return self._read_tile(self.split, draw)
        if isinstance(self.split.source, ItemImages) and self.new_views:
            return self.split.source.draw(draw.image, self._rng(draw, ITEM))
        record = self.split[draw.image]
        return Sample(self._decode(record), *record.targets(), _masks(record))

    def _read_tile(self, tiles: Tiles, draw: Draw) -> Sample:
        index = int(tiles.images[draw.image])
        record = tiles.whole[index]
        tile = tiles.shifted(draw.image, self._rng(draw, SHIFT))
        [(x1, y1, x2, y2)] = tile.windows.tolist()
        if isinstance(tiles.whole.source, ItemImages) and self.new_views:
            whole = tiles.whole.source.draw(index, self._rng(draw, ITEM))
            if whole.image.shape[:2] != (record.height, record.width):
                raise UserError(
                    f"{record.path} changes its size between reads, but input.tile needs a fixed size. "
                    "Remove that transform."
                )
            _, rows, pieces = tile.pieces(whole.boxes)
            image, _, labels, masks = whole.select(rows)
        else:
            image = self.decoded.read(record) if self.decoded else self._decode(record)
            boxes, labels = record.targets()
            _, rows, pieces = tile.pieces(boxes)
            labels = labels[rows]
            masks = _masks(record, rows)
        sample = Sample(np.array(image[y1:y2, x1:x2]), pieces.astype(np.float32), labels, masks)
        return sample.move_masks(lambda patch, _: patch.cut(x1, y1, x2, y2))

    def _partners(self, draw: Draw) -> Partners:
        return self.mixer.partners(draw, self._rng(draw, PARTNERS)) if self.mixer and draw.mixed else Partners()

    def _samples(self, draws: Sequence[Draw], sides: Sequence[int]) -> Iterator[Sample]:
        partners = list(map(self._partners, draws))
        groups = [[draw, *own.mosaic, *own.donors] for draw, own in zip(draws, partners, strict=True)]
        originals = self.spread(self._read, [draw for group in groups for draw in group])
        for group, own, side in zip(groups, partners, sides, strict=True):
            samples = [self._augment(next(originals), draw) for draw in group]
            if self.mixer and len(samples) > 1:
                yield self.mixer(samples, own, side, self.max_side, self._rng(group[0], MIXING))
            else:
                yield resize_sample(samples[0], side, self.max_side)

    def _augment(self, sample: Sample, draw: Draw) -> Sample:
        try:
            return self.augment(sample, self._rng(draw, AUGMENTATION))
        except UserError as error:
            raise UserError(f"{self.split[draw.image].path}: {error}") from error


def resize_sample(sample: Sample, short_side: int, max_side: int) -> Sample:
    height, width, _ = sample.image.shape
    return sample.resized(*resized_shape(height, width, short_side, max_side))


def _masks(record: Record, rows: slice | NDArray[np.int64] = slice(None)) -> list[Patch] | None:
    """Those of the targets, or of some `rows` of them."""
    rles = record.target_masks()
    return None if rles is None else [decode(rle, record.height) for rle in rles[rows]]


def pad_batch(samples: Sequence[Sample], shape: tuple[int, int], seeds: Sequence[int]) -> Batch:
    count = len(samples)
    most = max(1, *(len(sample.labels) for sample in samples))
    pixels = np.zeros((count, *shape, 3), np.uint8)
    boxes = np.zeros((count, most, 4), np.float32)
    labels = np.zeros((count, most), np.int64)
    valid = np.zeros((count, most), np.bool_)
    for i, sample in enumerate(samples):
        height, width, _ = sample.image.shape
        objects = len(sample.labels)
        pixels[i, :height, :width] = sample.image
        boxes[i, :objects] = sample.boxes
        labels[i, :objects] = sample.labels
        valid[i, :objects] = True
    images = Images(torch.from_numpy(pixels), torch.tensor([sample.image.shape[:2] for sample in samples]))
    masks = None if samples[0].masks is None else _pack([sample.masks or [] for sample in samples], most)
    targets = Targets(torch.from_numpy(boxes), torch.from_numpy(labels), torch.from_numpy(valid), masks)
    return Batch(images, targets, torch.tensor(seeds))


def _pack(images: Sequence[Sequence[Patch]], most: int) -> Masks:
    length = max(1, *(sum(patch.pixels.size for patch in patches) for patches in images))
    pixels = np.zeros((len(images), length), np.uint8)
    windows = np.zeros((len(images), most, 4), np.int64)
    for i, patches in enumerate(images):
        if patches:
            joined = np.concatenate([patch.pixels.ravel() for patch in patches])
            pixels[i, : len(joined)] = joined
            windows[i, : len(patches)] = [patch.window for patch in patches]
    return Masks(torch.from_numpy(pixels), torch.from_numpy(windows))


def unpack(masks: Masks, image: int) -> Iterator[Patch]:
    """One image's masks, for drawing. The padding's are empty."""
    start = 0
    for x1, y1, x2, y2 in masks.windows[image].tolist():
        end = start + (x2 - x1) * (y2 - y1)
        yield Patch(masks.pixels[image, start:end].numpy().reshape(y2 - y1, x2 - x1), x1, y1)
        start = end
