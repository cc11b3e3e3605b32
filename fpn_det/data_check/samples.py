"""Training images as the model will see them."""

from dataclasses import dataclass

import numpy as np

from fpn_det.data.load.augment import Augmenter
from fpn_det.data.load.batches import Batcher, unpack
from fpn_det.data_check.fit import Fit
from fpn_det.drawing import draw_boxes, to_jpeg
from fpn_det.schema import Settings

COUNT = 12
SIDE = 560


@dataclass(frozen=True)
class Picture:
    jpeg: bytes
    file: str
    caption: str


def draw_samples(fit: Fit, settings: Settings) -> list[Picture]:
    """Draw the hardest images and some random ones, as the training pipeline itself produces them."""
    train = fit.tiles
    reasons = {int(fit.per_image.argmax()): "most objects"}
    if not settings.input.tile:  # a tile is shifted at random, and might not contain that object
        reasons[int(fit.objects.images[fit.objects.sides.argmin()])] = "smallest object"
    chosen = [*reasons, *np.random.default_rng(settings.seed).permutation(len(train))[:COUNT].tolist()]
    sizes = settings.input
    augment = Augmenter(settings.train.augment, settings.model.has_masks)
    batcher = Batcher(train, augment, sizes.short_sides, sizes.max_side, settings.seed, reading=sizes)
    pictures = []
    for image in list(dict.fromkeys(chosen))[:COUNT]:
        images, targets, _ = batcher.alone(image)
        height, width = images.sizes[0].tolist()
        boxes = targets.boxes[targets.valid].numpy()
        labels = targets.labels[targets.valid].numpy()
        pixels = images.pixels[0, :height, :width].numpy()
        masks = targets.masks and unpack(targets.masks, 0)
        drawn = draw_boxes(pixels, boxes, labels, train.classes.names, side=SIDE, masks=masks)
        facts = [f"{width}×{height}", f"objects: {len(labels):,}", reasons.get(image)]
        pictures.append(Picture(to_jpeg(drawn), train[image].path.name, " · ".join(filter(None, facts))))
    return pictures
