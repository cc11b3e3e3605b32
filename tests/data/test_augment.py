from pathlib import Path

import numpy as np
import pytest
import yaml

from fpn_det.data.load.augment import Augmenter, Sample
from fpn_det.errors import UserError

GROUPS = Path(__file__).parents[2] / "configs" / "augment"


def red_box():
    image = np.zeros((60, 100, 3), np.uint8)
    image[10:30, 20:50, 0] = 255
    return Sample(image, np.array([[20, 10, 50, 30]], np.float32), np.array([7]))


def apply(augment, seed=0):
    return augment(red_box(), np.random.default_rng(seed))


@pytest.mark.parametrize("group", ["none", "flip", "strong"])
def test_boxes_stay_on_their_objects(group):
    augment = Augmenter(yaml.safe_load((GROUPS / f"{group}.yaml").read_text())["train"]["augment"])
    for seed in range(30):
        image, boxes, labels, _ = apply(augment, seed)
        rows, columns = np.nonzero(image[..., 0].astype(int) - image[..., 2] > 90)
        found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert labels.tolist() == [7]
        np.testing.assert_allclose(boxes[0], found, atol=1.5)


def test_two_flips_are_independent_and_a_seed_repeats():
    augment = Augmenter([{"name": "HorizontalFlip"}, {"name": "OneOf", "transforms": [{"name": "VerticalFlip"}]}])
    outcomes = [tuple(apply(augment, seed).boxes[0].round()) for seed in range(40)]
    assert len(set(outcomes)) == 4
    assert [tuple(apply(augment, seed).boxes[0].round()) for seed in reversed(range(40))] == outcomes[::-1]


def test_a_crop_may_remove_every_box():
    image, boxes, labels, _ = apply(Augmenter([{"name": "Crop", "x_min": 49, "y_min": 0, "x_max": 90, "y_max": 40}]))
    assert (image.shape, boxes.shape, labels.shape) == ((40, 41, 3), (0, 4), (0,))


@pytest.mark.filterwarnings("error")
def test_colour_alone_keeps_the_boxes():
    np.testing.assert_allclose(apply(Augmenter([{"name": "ToGray", "p": 1}])).boxes, red_box().boxes, atol=1e-4)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"name": "HorizontalFlp"}, "nearest is `HorizontalFlip`"),
        ({"name": "Affine", "scael": 2}, "nearest is `scale`"),
        ({"name": "OneOf", "transforms": [{"name": "Blurr"}]}, "nearest is `Blur`"),
        ({"name": "HorizontalFlip", "p": 2}, "cannot take"),
        ({"name": "Affine", "scale": "big"}, "cannot take"),
        ({"name": "RandomCrop"}, "cannot take"),
        ({"HorizontalFlip": {"p": 1}}, "has no `name`"),
        ({"name": "load", "filepath_or_buffer": "x"}, "no transform `load`"),
        ({"name": "HorizontalFlip", "_target_": "os.getcwd"}, "no argument `_target_`"),
        ({"name": "Normalize"}, "8-bit RGB"),
        ({"name": "RandomCrop", "height": 500, "width": 500}, "failed: Crop size"),
    ],
)
def test_mistakes_are_named(spec, words):
    with pytest.raises(UserError, match=words):
        apply(Augmenter([spec]))
