"""The published recipes' numbers, as the libraries that published them have them."""

import pytest

from fpn_det.config.settings import Overrides, compose
from fpn_det.models.mask_head import MaskHead


def test_large_scale_jitter_crops_to_1024_and_trains_at_800():
    settings = compose("coco_r50_fpn_lsj", Overrides.read([]))
    [crop] = [transform for transform in settings.train.augment if transform["name"] == "RandomCrop"]
    assert (crop["height"], settings.input.short_sides, settings.input.inference_side) == (1024, [800], 800)


def test_the_mask_predictor_starts_as_detectron2s():
    head = MaskHead(256, 80, compose("mask_r50_fpn_1x", Overrides.read([])).model.mask)
    assert head.masks.weight.std().item() == pytest.approx(0.001, rel=0.05)
