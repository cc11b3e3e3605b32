"""The published recipes' numbers, as the libraries that published them have them."""

from fpn_det.config.settings import Overrides, compose


def test_large_scale_jitter_crops_to_1024_and_trains_at_800():
    settings = compose("coco_r50_fpn_lsj", Overrides.read([]))
    [crop] = [transform for transform in settings.train.augment if transform["name"] == "RandomCrop"]
    assert (crop["height"], settings.input.short_sides, settings.input.inference_side) == (1024, [800], 800)
