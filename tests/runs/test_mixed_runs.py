"""Whole runs with mosaic, copy-paste and repeat factors."""

from itertools import count
from unittest import mock

from fpn_det.data.load.batches import Batcher
from fpn_det.training.loop import Loop
from tests.runs.harness import OTHER_DETECTORS, assert_same_run


def watching_draws():
    return mock.patch.object(Batcher, "__call__", autospec=True, side_effect=Batcher.__call__)


def mixed_steps(calls):
    return [draws[0].mixed for (batcher, draws, _), _ in calls.call_args_list if batcher.mixer]


def test_a_run_resumes_exactly_across_the_end_of_the_mixing(train, tmp_path):
    recipe = *OTHER_DETECTORS["mask_rcnn"], "augment=mosaic", "train.mix.until=0.75", "train.repeat_threshold=1"
    recipe = *recipe, "train.max_steps=4", "fast=false"
    with watching_draws() as calls:
        train(tmp_path / "broken", *recipe, stop_at=2)
        train(tmp_path / "broken", *recipe)
    assert mixed_steps(calls) == [True, True, True, False]
    assert_same_run(tmp_path / "broken", train(tmp_path / "whole", *recipe).output)


def test_the_mixing_also_ends_where_the_clock_ends_the_run(train, tmp_path):
    quarters = count()
    with watching_draws() as calls, mock.patch.object(Loop, "progress", lambda _: min(next(quarters) / 4, 1)):
        train(
            tmp_path,
            "augment=mosaic",
            "train.mix.until=0.5",
            "train.max_steps=null",
            "train.max_minutes=60",
            "fast=false",
        )
    assert mixed_steps(calls) == [True, True, False, False]
