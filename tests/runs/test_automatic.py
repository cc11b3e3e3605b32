"""The input size and the length that follow from the data."""

from dataclasses import replace

import pytest
import yaml

import fpn_det
from fpn_det.config.settings import Overrides, compose
from fpn_det.data.auto_scale import scaled_to_objects
from fpn_det.data.sizes import MOST_PIXELS
from fpn_det.errors import UserError
from fpn_det.schema.input import InputSettings
from fpn_det.training.run.plan import with_length
from tests.data.test_loader import make_split, settings
from tests.runs.harness import assert_same_run, load

SIZES = InputSettings([256, 320], 640)


@pytest.mark.parametrize(
    ("image", "sides", "expected"),
    [
        (320, [20] * 20, ([256, 320], 640)),
        (640, [10] * 2 + [40] * 18, ([416, 512], 1024)),  # 5 px become 8
        (640, [10] + [40] * 39, ([256, 320], 640)),  # too few to pay for
        (640, [1] * 5 + [40] * 15, ([256, 320], 640)),  # slips of the mouse
        (1280, [4] * 20, ([512, 640], 1280)),  # the upper bound
        (192, [40] * 20, ([160, 192], 384)),  # the images' own size
        (96, [40] * 20, ([128, 160], 320)),  # the lower bound
        (96, [6] * 20, ([256, 320], 640)),  # the enlargement helps these
        (320, [1], ([256, 320], 640)),
    ],
)
def test_the_input_follows_the_objects_within_its_bounds(image, sides, expected):
    split = make_split(["a.png"], [(image, image)], [[0, 0, side, side] for side in sides], [len(sides)])
    scaled, _ = scaled_to_objects(split, SIZES, [0.5, 2], 2)
    assert (scaled.short_sides, scaled.max_side) == expected


def test_the_input_grows_only_as_far_as_can_be_trained():
    split = make_split(["a.png"], [(8000, 8000)], [[0, 0, 4, 4]], [1])
    scaled, _ = scaled_to_objects(split, SIZES, [1, 10], 2)
    assert scaled.inference_side**2 == pytest.approx(MOST_PIXELS, rel=0.05)


@pytest.mark.parametrize(
    ("length", "epochs"),
    [({"epochs": 5}, 15), ({"epochs": 20}, 20), ({}, 15), ({"max_minutes": 1}, None), ({"max_steps": 9}, None)],
)
def test_only_a_length_in_epochs_is_raised(length, epochs):
    asked = settings(min_steps=100, **length)
    assert with_length(asked, 7, None).train == replace(asked.train, epochs=epochs, min_steps=None)


def test_what_the_user_sets_wins(tmp_path):
    preset, own = tmp_path / "preset.yaml", tmp_path / "own.yaml"
    preset.write_text("{defaults: [laptop], input: {auto_scale: [0.5, 2]}, train: {epochs: 2, min_steps: 50}}")
    own.write_text("{defaults: [preset], input: {max_side: 400}, train: {max_minutes: 3}}")
    for file, overrides, expected in [
        (preset, ["seed=1"], ([0.5, 2], 50)),
        (preset, ["input.short_sides=[128]"], (None, 50)),
        (preset, ["train.epochs=1"], ([0.5, 2], None)),
        (own, [], (None, None)),
    ]:
        made = compose(file, Overrides.read(overrides))
        assert (made.input.auto_scale, made.train.min_steps) == expected
    with pytest.raises(UserError, match="auto_scale needs"):
        compose(preset, Overrides.read(["input.auto_scale=[2,3]"]))


@pytest.mark.long
def test_a_run_stores_plain_numbers_and_keeps_them(train, shapes, tmp_path, messages):
    recipe = ["input.short_sides=[32]", "input.max_side=64", "input.auto_scale=[1,2]", "fast=false"]
    recipe += ["train.max_steps=null", "train.epochs=0.5", "train.min_steps=3"]
    train(tmp_path / "broken", *recipe, stop_at=2)
    with pytest.raises(UserError, match="short_sides was"):
        train(tmp_path / "broken", *recipe, "input.short_sides=[96]", "input.max_side=96", "input.auto_scale=[1,2]")
    messages.clear()
    run = train(tmp_path / "broken", *recipe)
    assert "so training uses 'input.short_sides=[64]'" in messages.text
    stored = yaml.safe_load((run.output / "config.yaml").read_text())
    assert [stored["input"][key] for key in ("short_sides", "max_side", "auto_scale")] == [[64], 128, None]
    assert (stored["train"]["epochs"], stored["train"]["min_steps"], load(run.last)["step"]) == (1, None, 4)
    assert_same_run(fpn_det.train(run.output / "config.yaml", {"output": tmp_path / "again"}).output, run.output)
    report = fpn_det.check("laptop", [f"data.root={shapes}", f"output={tmp_path / 'check'}", *recipe])
    assert report.settings.input.short_sides == [64]
