import pytest
import torch

from fpn_det.schema import Settings
from fpn_det.schema.training import TrainSettings
from fpn_det.training.run.state import RunState
from fpn_det.training.validation import Validation


def evaluations(steps, val_images, evaluation_seconds=0.0, save_seconds=0.0, **train):
    """The steps at which a run of one second a step evaluates, before its end."""
    validation = Validation(range(val_images), Settings(train=TrainSettings(**train)), torch.device("cpu"), 30)
    state, found = RunState(save_seconds=save_seconds), []
    for state.step in range(1, steps):
        state.seconds += 1
        if validation.is_due(state, state.step / steps):
            found.append(state.step)
            state.seconds += evaluation_seconds
            state.evaluated_step, state.evaluated_at = state.step, state.seconds
            state.evaluation_seconds = evaluation_seconds
    return found


def test_a_long_run_evaluates_at_each_tenth():
    assert evaluations(90_000, 5000, batch_size=16) == list(range(9000, 90_000, 9000))


def test_evaluations_can_come_every_few_epochs():
    assert evaluations(200, 10, eval_every_epochs=2) == [60, 120, 180]
    assert evaluations(200, 10, eval_every_epochs=3, eval_every_steps=100) == [90, 100, 180]


def test_a_short_run_evaluates_less():
    assert evaluations(100, 87, batch_size=2) == []
    assert evaluations(1200, 87, batch_size=2) == [500]
    assert evaluations(1200, 200, batch_size=2) == []


@pytest.mark.parametrize("seconds", [5, 60, 200])
def test_a_timed_run_spends_a_tenth_at_most_on_slow_evaluations(seconds):
    count = len(evaluations(5000, 10, seconds, max_minutes=100))
    assert 0 < count * seconds < 5000 / 10


def test_slow_saves_make_evaluations_rarer():
    assert 0 < 2 * 10 * len(evaluations(5000, 10, 21, save_seconds=10, max_minutes=100)) < 0.02 * 5000
