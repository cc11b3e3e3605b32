import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.schema.training import OptimSettings, ScheduleSettings, TrainSettings
from fpn_det.training.optim.schedule import Length, peak_rate, rate_factor


def test_the_published_schedule():
    schedule = ScheduleSettings(decay="step")
    steps = [0, 500, 1000, 59_999, 60_000, 79_999, 80_000, 89_999]
    factors = [rate_factor(schedule, step, step / 90_000) for step in steps]
    assert factors == pytest.approx([0.001, 0.5005, 1, 1, 0.1, 0.1, 0.01, 0.01])


@given(st.integers(20, 3000), st.sampled_from(["cosine", "step"]))
def test_any_length_warms_up_in_a_tenth_and_ends_annealed(steps, decay):
    factors = [rate_factor(ScheduleSettings(decay=decay), step, step / steps) for step in range(steps)]
    peak = factors.index(max(factors))
    assert peak <= math.ceil(steps / 10)
    assert factors[peak] > 0.9
    assert factors[peak:] == sorted(factors[peak:], reverse=True)
    assert 0 < factors[-1] < 0.011


def test_the_rate_follows_the_batch():
    assert peak_rate(OptimSettings("sgd", 0.02, 16), 2) == 0.0025
    assert peak_rate(OptimSettings("adamw", 2e-4, 16), 4) == 1e-4


def test_the_first_limit_ends_the_run():
    assert Length.of(TrainSettings(), 10) == Length(120, math.inf)
    assert Length.of(TrainSettings(epochs=0.01), 10).steps == 1
    assert Length.of(TrainSettings(epochs=2, max_steps=15), 10).steps == 15
    both = Length.of(TrainSettings(max_steps=100, max_minutes=1), 10)
    assert both.progress(50, seconds=10, overhead=10) == 0.5
    assert both.progress(50, seconds=40, overhead=10) == 0.8
    assert both.progress(1, seconds=15, overhead=500) == 0.5  # training keeps half of the time
