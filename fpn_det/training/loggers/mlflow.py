"""Log to MLflow. MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME say where the run goes."""

import logging
import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fpn_det.training.loggers.logger import MetricsRow, scalars
from fpn_det.training.loggers.tracker import PROJECT, Tracker

log = logging.getLogger(__name__)

ID_TAG = "fpn_det_run"
ROWS_TAG = "fpn_det_rows"


class MLflowTracker(Tracker):
    """It uses a client of its own, and so leaves alone any run that the calling program has open."""

    name = "mlflow"

    def open(self) -> int:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self.client = client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        if earlier := client.search_runs([experiment_id], f"tags.{ID_TAG} = '{self.run_id}'"):
            run = earlier[0]
            client.update_run(run.info.run_id, "RUNNING")
        else:
            run_name = Path(str(self.settings.output)).name
            run = client.create_run(experiment_id, tags={ID_TAG: self.run_id}, run_name=run_name)
            client.log_batch(run.info.run_id, params=[Param(*pair) for pair in _dotted(asdict(self.settings))])
        self.tracked_id = run.info.run_id
        log.info(f"Logging to MLflow, as the run {run.info.run_name} of the experiment {name}.")
        return int(run.data.tags.get(ROWS_TAG, 0))

    def send(self, index: int, row: MetricsRow) -> None:
        from mlflow.entities import Metric, RunTag

        milliseconds = round(time.time() * 1000)
        metrics = [Metric(tag, value, milliseconds, row["step"]) for tag, value in scalars(row).items()]
        self.client.log_batch(self.tracked_id, metrics, tags=[RunTag(ROWS_TAG, str(index + 1))])

    def finish(self, finished: bool) -> None:
        self.client.set_terminated(self.tracked_id, "FINISHED" if finished else "KILLED")


def _dotted(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Maps whose keys are the user's stay whole, since MLflow allows few characters in a name."""
    for name, value in section.items():
        if isinstance(value, dict) and value and all(str(key).isidentifier() for key in value):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", str(value)
