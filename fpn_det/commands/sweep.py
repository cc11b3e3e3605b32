"""`train --multirun`: one run for each combination of values."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from fpn_det.commands.preparation import training_settings
from fpn_det.config.settings import key_of
from fpn_det.config.sweep import expand
from fpn_det.errors import UserError
from fpn_det.files import atomic_write
from fpn_det.progress import is_first_process

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    swept: dict[str, str]
    output: str
    metrics: dict[str, Any]
    error: str | None = None


def run_sweep(config: str | Path | None, overrides: Sequence[str], train: Callable[..., Any]) -> list[Trial]:
    """Train every combination of the comma-separated values in turn, each in a folder of its own."""
    named = [text for text in overrides if key_of(text) == "output"]
    variants = expand([text for text in overrides if text not in named])
    planned = [training_settings(config, [*variant.overrides, *named], "-sweep") for variant in variants]
    from fpn_det.distributed import pick_device, process_group, world_size

    trials: list[Trial] = []
    with process_group(pick_device("cpu" if planned[0].device == "cpu" else None)):
        for variant, settings in zip(variants, planned, strict=True):
            output = str(Path(str(settings.output), variant.folder))
            log.info("Run %d of %d: %s", len(trials) + 1, len(variants), output)
            try:
                run = train(config, [*variant.overrides, f"output={output}"])
                trials.append(Trial(variant.swept, output, run.metrics))
            except UserError as error:  # one diverging learning rate must not stop the other runs
                if world_size() > 1:  # but the other processes may not know, and would wait
                    raise
                log.error("%s", error)
                trials.append(Trial(variant.swept, output, {}, str(error)))
    if is_first_process():
        with atomic_write(Path(str(planned[0].output), "sweep.json")) as file:
            file.write(json.dumps([vars(trial) for trial in trials], indent=1).encode())
    return trials


def sweep_table(trials: list[Trial]) -> Table:
    metrics = ["AP", "AP50", "AP75"]
    headings = (Column(heading, overflow="fold") for heading in [*trials[0].swept, *metrics, "folder"])
    table = Table(*headings, box=None, pad_edge=False)
    for trial in trials:
        scores = [trial.metrics.get(key) for key in metrics]
        cells = ["failed" if trial.error else "n/a" if score is None else f"{score:.3f}" for score in scores]
        table.add_row(*trial.swept.values(), *cells, trial.output)
    return table
