"""Estimate the training time early in a run, while it is still cheap to change the settings."""

import logging
from dataclasses import dataclass

log = logging.getLogger(__name__)

SECONDS_TO_JUDGE = 10
LONG_SECONDS = 2 * 3600
LARGE_MODEL = 20e6  # weights that train; `laptop` has about 12 million


@dataclass
class Forecast:
    on_cpu: bool
    weights: int
    start: tuple[float, float] | None = None  # seconds and progress
    given: bool = False

    def note(self, seconds: float, progress: float) -> None:
        """Call after each step. The first one, which loads kernels, only starts the clock."""
        self.start = self.start or (seconds, progress)
        spent = seconds - self.start[0]
        done = progress - self.start[1]
        if self.given or spent < SECONDS_TO_JUDGE or done <= 0 or progress == 1:
            return
        self.given = True
        left = (1 - progress) * spent / done
        message = f"At this speed, training will take about {describe_duration(left)} more."
        if left >= LONG_SECONDS and self.on_cpu and self.weights > LARGE_MODEL:
            log.warning(
                f"{message} This model is meant for a GPU. "
                "On a CPU, the preset `laptop` trains on a few hundred images "
                "in minutes: fpn-det train laptop data.root=..."
            )
        else:
            log.info(message)


def describe_duration(seconds: float) -> str:
    units = ("days", 86400), ("hours", 3600), ("minutes", 60)
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("seconds", 1))
    return f"{max(round(seconds / size), 2):,} {unit}"
