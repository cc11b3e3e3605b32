import logging

import pytest

from fpn_det.training import eta as forecast


@pytest.mark.parametrize(
    ("on_cpu", "weights", "seconds_a_step", "time", "names_laptop"),
    [
        (True, 41e6, 20, "6 hours", True),
        (False, 41e6, 20, "6 hours", False),
        (True, 12e6, 20, "6 hours", False),
        (True, 41e6, 0.5, "8 minutes", False),
    ],
)
def test_the_time_is_said_once_and_laptop_is_named_for_hours_on_a_cpu(
    on_cpu, weights, seconds_a_step, time, names_laptop, monkeypatch
):
    said = []
    monkeypatch.setattr(forecast, "log", logger := logging.Logger("test"))
    logger.addFilter(lambda record: said.append(record.getMessage()))
    watcher = forecast.Forecast(on_cpu, weights)
    for step in range(1, 1001):
        watcher.note(300 + step * seconds_a_step, step / 1000)  # the slow start must not count
    [message] = said
    assert f"about {time} more" in message and ("laptop" in message) == names_laptop
