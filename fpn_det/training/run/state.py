"""Where a run stands."""

from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from fpn_det.evaluation.metrics.scoring import primary_score


@dataclass
class RunState:
    """With the weights and the optimiser, this is all of a run. All that is random follows from the seed and step."""

    id: str = field(default_factory=lambda: uuid4().hex)
    step: int = 0
    finished: bool = False

    seconds: float = 0.0  # in all, across resumes
    startup_seconds: float = 0.0  # up to the end of the first step
    evaluation_seconds: float = 0.0  # that the latest evaluation took, with its saving
    save_seconds: float = 0.0  # that the latest save took

    evaluated_step: int = 0
    evaluated_at: float = 0.0  # in seconds
    metrics: dict[str, Any] = field(default_factory=dict)
    best_score: float | None = None
    evaluations_since_best: int = 0
    best_step: int = 0  # of best.pt
    best_metrics: dict[str, Any] = field(default_factory=dict)

    window: list[dict[str, float]] = field(default_factory=list)  # the steps since the last row
    rows: list[dict[str, Any]] = field(default_factory=list)  # metrics.jsonl

    def record_evaluation(self, metrics: dict[str, Any]) -> bool:
        """Returns whether these weights belong in best.pt. A tie goes to them, but does not renew the patience."""
        self.evaluated_step = self.step
        self.metrics = metrics
        score = primary_score(metrics)  # None where the split has no objects
        if score is None or self.best_score is None or score > self.best_score:
            self.best_score = score
            self.evaluations_since_best = 0
        else:
            self.evaluations_since_best += 1
        if not self.best_metrics or (score or 0) >= (primary_score(self.best_metrics) or 0):
            self.best_step = self.step
            self.best_metrics = metrics
        return self.best_metrics is metrics
