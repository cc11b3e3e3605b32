"""The published recipes' numbers, as the libraries that published them have them."""

from dataclasses import asdict

import pytest
import torch

from fpn_det.config.settings import Overrides, compose
from fpn_det.data.load.loader import TrainingData
from fpn_det.models.mask_head import MaskHead
from fpn_det.records import Classes
from fpn_det.training.run.resume import keep_recipe
from fpn_det.weights.checkpoint import Checkpoint
from tests.evaluation.metrics.cases import make_split, thing


def test_large_scale_jitter_crops_to_1024_and_trains_at_800():
    settings = compose("coco_r50_fpn_lsj", Overrides.read([]))
    [crop] = [transform for transform in settings.train.augment if transform["name"] == "RandomCrop"]
    assert (crop["height"], settings.input.short_sides, settings.input.inference_side) == (1024, [800], 800)


def test_the_mask_predictor_starts_as_detectron2s():
    head = MaskHead(256, 80, compose("mask_r50_fpn_1x", Overrides.read([])).model.mask)
    assert head.masks.weight.std().item() == pytest.approx(0.001, rel=0.05)


@pytest.mark.parametrize(("preset", "drawn"), [("coco_r50_fpn_1x", {1, 3}), ("laptop", {0, 1, 2, 3})])
def test_published_recipes_draw_only_images_with_objects(preset, drawn):
    box = 10, 10, 50, 50
    split = make_split([], [thing(box)], [thing(box, crowd=True)], [thing(box)])
    data = TrainingData(split, compose(preset, Overrides.read([])), torch.device("cpu"))
    assert set(data.sampler.epoch(0).ravel().tolist()) == drawn


def test_a_run_of_the_first_release_keeps_its_recipe(tmp_path):
    keys = ["input.short_sides=[1024]", "input.test_side=800", "train.skip_empty_images=false"]
    began, asked = (compose("coco_r50_fpn_lsj", Overrides.read(own)) for own in (keys, []))
    saved = Checkpoint(tmp_path, {}, began.model, began.input, Classes((), ()), run_settings=asdict(began))
    assert keep_recipe(asked, saved) == asked
    del saved.run_settings["train"]["skip_empty_images"]
    assert keep_recipe(asked, saved) == began
