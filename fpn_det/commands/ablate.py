"""The `ablate` command: train each row of the table, and write the table."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fpn_det.config.settings import Overrides, compose, data_name, key_of
from fpn_det.config.sweep import expand
from fpn_det.errors import UserError
from fpn_det.files import atomic_write
from fpn_det.progress import is_first_process, show, show_messages
from fpn_det.reports.ablation_table import COLUMNS, PAPER, Results, markdown, terminal_tables

REPEATED = ("fpn", "c4")  # the rows that are trained with every seed, to show the variation between seeds
# AR1000 needs that many proposals, whatever the model's own limit is.
MEASURING = ["eval.proposals=true", "model.rpn.test_candidates=1000", "model.rpn.test_proposals=1000"]

log = logging.getLogger(__name__)


def run_ablations(config: str | Path | None, overrides: Sequence[str], train: Callable[..., Any]) -> Path:
    """Train the presets in paper/, or `config` with each of their necks. Finished runs are not trained again."""
    show_messages()
    seeds = [variant.overrides for variant in expand([text for text in overrides if key_of(text) == "seed"])]
    common = [*MEASURING, *(text for text in overrides if key_of(text) != "seed")]
    given = Overrides.read(common)
    if given.value("model.neck.kind") or given.value("resume"):
        raise UserError(
            "ablate sets model.neck.kind for each row and resumes automatically. Remove model.neck.kind and resume"
        )
    settings = compose(config or "paper/fpn", given)
    if settings.eval.protocol != "coco":
        raise UserError("the paper's table uses the COCO metrics. Add eval.protocol=coco")
    if settings.train.max_minutes:
        log.warning(
            "With train.max_minutes, a slower model is trained for fewer steps. "
            "For a fair comparison, use train.max_steps."
        )
    output = Path(settings.output or Path("runs", f"ablations-{data_name(settings.data)}"))

    planned = [(row, seed) for seed in seeds for row in (PAPER if seed is seeds[0] else REPEATED)]
    runs = []
    for row, seed in planned:  # report any mistake now, not after hours of training
        preset = config or f"paper/{row}"
        words = [*common, *seed, f"model.neck.kind={row}"]
        runs.append((row, preset, words, output / f"{row}-seed{compose(preset, Overrides.read(words)).seed}"))

    results: Results = {row: [] for row in PAPER}
    for number, (row, preset, words, folder) in enumerate(runs, 1):
        log.info("Run %d of %d: %s", number, len(runs), folder)
        metrics = train(preset, [*words, f"output={folder}"]).last_metrics
        results[row].append({key: (metrics | metrics["proposals"])[key] for key in COLUMNS})
    if is_first_process():
        _write(results, output)
    return output


def _write(results: Results, output: Path) -> None:
    from fpn_det.reports.ablation_plot import plot  # matplotlib is slow to import

    for table in terminal_tables(results):
        show(table)
    contents = {
        "ablations.md": markdown(results, "ablations.png").encode(),
        "ablations.png": plot(results),
        "ablations.json": json.dumps(results, indent=1).encode(),
    }
    for name, content in contents.items():
        with atomic_write(output / name) as file:
            file.write(content)
    log.info("Wrote %s to %s", ", ".join(contents), output)
