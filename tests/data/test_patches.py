"""Masks stay on their objects, from the file to the batch."""

import json
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

from fpn_det.data.dataset import open_dataset
from fpn_det.data.load.augment import Augmenter, Sample
from fpn_det.data.load.batches import Batcher, unpack
from fpn_det.data.load.sampler import Draw
from fpn_det.data.tiles import in_tiles
from fpn_det.errors import UserError
from fpn_det.masks.rle import NO_MASK, Patch, decode
from fpn_det.masks.warp import resize_patch
from fpn_det.schema.data import DataSettings
from fpn_det.schema.input import InputSettings
from tests.data.exports import coco, write, write_image
from tests.masks.test_rle import whole

GROUPS = Path(__file__).parents[2] / "configs" / "augment"
# Three that overlap. Each is painted in a colour channel of its own, so the image itself says where its mask belongs.
POLYGONS = [[10, 10, 110, 14, 30, 80], [40, 30, 120, 30, 120, 90, 95, 90, 95, 50, 40, 50], [60, 8, 100, 48, 60, 88]]


def group(name):
    return yaml.safe_load((GROUPS / f"{name}.yaml").read_text())["train"]["augment"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, names = tmp_path_factory.mktemp("painted"), ["red", "green", "blue"]
    content = coco({"a": [(name, 0, 0, 0, 0) for name in names], "b": []}, names, file_name="{}.png")
    for row, polygon in zip(content["annotations"], POLYGONS, strict=True):
        row["segmentation"] = [polygon]
    for image in content["images"]:
        image |= {"width": 128, "height": 96}
    write(root / "train.json", json.dumps(content))
    masks = open_dataset(DataSettings(str(root)), ["train"], need_images=False, masks=True).splits["train"]
    pixels = np.dstack([whole(decode(rle, 96), 96, 128) for rle in masks.objects.masks]) * 255
    write_image(root / "a.png", pixels[..., ::-1])
    write_image(root / "b.png", pixels * 0)
    return root


def load(root, masks=True):
    return open_dataset(DataSettings(str(root)), ["train"], masks=masks).splits["train"]


def errors(split, specs, side, draws):
    """For each mask in the batches, the share of its outline's length that is in wrong pixels."""
    batcher = Batcher(split, Augmenter(specs, masks=True), [side], 2 * side, 0)
    for draw in draws:
        [(images, targets, _)] = batcher([draw], [[0]])
        height, width = images.sizes[0].tolist()
        for patch, label, valid in zip(unpack(targets.masks, 0), targets.labels[0], targets.valid[0], strict=True):
            assert patch.pixels.any() == valid
            if valid:
                painted = (images.pixels[0, :height, :width, label].numpy() > 127).astype(np.uint8)
                outline = cv2.morphologyEx(painted, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8), borderValue=0)
                yield (whole(patch, height, width) != painted).sum() / max(outline.sum(), 1)


@pytest.mark.parametrize(
    "specs",
    [
        [],
        group("flip"),
        group("strong")[:2],
        group("lsj"),
        [{"name": "RandomRotate90"}, {"name": "Transpose"}],
        [{"name": "Affine", "rotate": [-180, 180], "shear": [-20, 20], "p": 1}],
        [{"name": "RandomResizedCrop", "size": [80, 80], "scale": [0.1, 1]}],
        [{"name": "OneOf", "p": 1, "transforms": [{"name": "Perspective"}, {"name": "GridDistortion"}]}],
    ],
)
@pytest.mark.parametrize("side", [61, 150])
def test_masks_stay_on_their_objects(root, specs, side):
    wrong = list(errors(load(root), specs, side, [Draw(epoch, 0) for epoch in range(4)]))
    assert len(wrong) >= 4
    assert np.mean(wrong) < 0.4  # from rounding to pixels twice; a shift of one pixel would add a half


def test_masks_are_cut_with_tiles(root):
    tiles = in_tiles(load(root), InputSettings(tile=64))
    wrong = list(errors(tiles, group("flip"), 64, [Draw(0, tile) for tile in range(len(tiles))]))
    assert len(wrong) > 10
    assert max(wrong) == 0


def test_masks_change_neither_pixels_nor_boxes(root):
    ours, plain = (
        Batcher(load(root, masks), Augmenter(group("strong")), [64], 128, 0)([Draw(0, 0), Draw(0, 1)], [[0, 1]])[0]
        for masks in (True, False)
    )
    assert ours.images.pixels.equal(plain.images.pixels)
    assert ours.targets.boxes.equal(plain.targets.boxes)
    assert plain.targets.masks is None
    assert not ours.targets.masks.windows[1].any()


def test_a_crop_drops_an_object_whose_box_alone_is_left_but_not_one_that_never_had_a_mask():
    triangle = Patch(np.tril(np.ones((40, 40), np.uint8)))
    boxes = np.array([[0, 0, 40, 40]] * 2, np.float32)
    sample = Sample(np.zeros((40, 40, 3), np.uint8), boxes, np.array([3, 4]), [triangle, NO_MASK])
    crop = Augmenter([{"name": "Crop", "x_min": 22, "y_min": 0, "x_max": 40, "y_max": 18}])
    cropped = crop(sample, np.random.default_rng(0))
    assert (cropped.labels.tolist(), cropped.masks[0].pixels.size) == ([4], 0)


def test_an_object_that_shrinks_to_a_pixel_keeps_it():
    assert resize_patch(Patch(np.ones((1, 1), np.uint8), 4, 4), (10, 10), (5, 5)).window == (2, 2, 3, 3)


def test_memory_does_not_grow_with_the_number_of_objects():
    augment, image = Augmenter(group("strong")), np.zeros((800, 1333, 3), np.uint8)
    corners = np.random.default_rng(0).integers(780, size=(500, 2))
    masks = [Patch(np.ones((20, 20), np.uint8), *corner) for corner in corners.tolist()]
    sample = Sample(image, np.hstack([corners, corners + 20]).astype(np.float32), np.zeros(500, np.int64), masks)
    tracemalloc.start()
    kept = augment(sample, np.random.default_rng(0)).masks
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(kept) > 100
    assert peak < 15 * image.nbytes


def test_a_transform_that_would_misread_the_masks_is_refused():
    with pytest.raises(UserError, match="Morphological cannot be used"):
        Augmenter([{"name": "OneOf", "transforms": [{"name": "Morphological"}]}], masks=True)
