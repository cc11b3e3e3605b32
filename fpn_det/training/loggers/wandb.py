"""Log to Weights & Biases. WANDB_PROJECT, WANDB_ENTITY and WANDB_MODE say where the run goes."""

import os
from dataclasses import asdict
from pathlib import Path

from fpn_det.training.loggers.logger import MetricsRow, scalars
from fpn_det.training.loggers.tracker import PROJECT, Tracker


class WandbTracker(Tracker):
    """W&B's own step counts our rows, since it takes each step only once. The charts go by `step`."""

    name = "wandb"

    def open(self) -> int:
        import wandb

        output = Path(str(self.settings.output))
        # It gets the settings and the metrics: no code, terminal output or details of the machine.
        private = wandb.Settings(
            console="off", save_code=False, disable_git=True, x_disable_meta=True, x_disable_stats=True, quiet=True
        )
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            dir=os.environ.get("WANDB_DIR", output),
            id=self.run_id,
            name=output.name,
            config=asdict(self.settings),
            resume="allow",
            reinit="create_new",  # beside any run that the calling program has open
            settings=private,
        )
        self.run.define_metric("*", step_metric="step")
        return int(self.run.step)

    def send(self, index: int, row: MetricsRow) -> None:
        self.run.log({"step": row["step"], **scalars(row)}, step=index, commit=True)

    def finish(self, finished: bool) -> None:
        self.run.finish(exit_code=0 if finished else 1)
