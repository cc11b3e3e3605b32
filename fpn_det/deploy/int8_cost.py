"""Measure the AP that int8 loses and the speed that it gains, on the user's data."""

import logging
import statistics
import time
from dataclasses import replace

from rich.table import Column, Table

from fpn_det.data.dataset import open_dataset
from fpn_det.data.images import to_pixels
from fpn_det.errors import UserError
from fpn_det.evaluation.evaluator import evaluate_split
from fpn_det.evaluation.metrics.scoring import flatten_metrics, primary_metric
from fpn_det.inference.loading import open_detector
from fpn_det.inference.runtimes.exported import Exported
from fpn_det.progress import show
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

TIMED_TURNS = 5
COLUMNS = {"AP": "AP", "AP50": "AP50", "AP75": "AP75", "segm_AP": "mask AP"}


def open_data(checkpoint: Checkpoint, settings: Settings) -> tuple[Split, Split]:
    """The split to calibrate on, and the one to score."""
    data = settings.data
    if not (data.root or data.generated or data.train.annotations):
        raise UserError("export.int8 is calibrated on your training images. Add data.root=DIR.")
    wanted = ["train", data.split]
    classes = checkpoint.classes
    held_out = checkpoint.held_out
    masks = checkpoint.model_settings.has_masks
    dataset = open_dataset(data, wanted, classes=classes, held_out=held_out, masks=masks)
    dataset = dataset.read_as(settings.input)
    dataset.raise_if_unusable()
    log.info("%s", dataset.summary())
    return dataset.splits["train"], dataset.splits[data.split]


def report_cost(exact: Exported, quantised: Exported, split: Split, settings: Settings) -> None:
    """Print the two side by side, and refuse an int8 model that has lost too much.

    Each runtime implements quantised operators in its own way, so int8 is evaluated on every runtime of the file.
    """
    runs = [("float32", exact, settings.export.runtime or exact.runtimes[0])]
    runs += [("int8", quantised, runtime) for runtime in quantised.runtimes]
    detectors = [open_detector(file, fast=settings.fast, runtime=runtime) for _, file, runtime in runs]
    scoring = replace(settings.eval, proposals=False)
    metrics = [evaluate_split(detector, split, scoring).metrics for detector in detectors]
    image = to_pixels(split[0], settings.input)
    seconds = [list[float]() for _ in detectors]
    for _ in range(1 + TIMED_TURNS):
        for detector, turns in zip(detectors, seconds, strict=True):
            begun = time.perf_counter()
            detector(image)
            turns.append(time.perf_counter() - begun)

    figures = [
        {COLUMNS[k]: v for k, v in flatten_metrics(m).items() if k in COLUMNS and v is not None} for m in metrics
    ]
    table = Table("", "", *(Column(name, justify="right") for name in [*figures[0], "ms per image", "MB"]), box=None)
    for (name, file, runtime), row, turns in zip(runs, figures, seconds, strict=True):
        latency = f"{1000 * statistics.median(turns[1:]):.1f}"
        size = f"{len(file.content) / 1e6:.1f}"
        table.add_row(name, runtime, *(f"{figure:.3f}" for figure in row.values()), latency, size)
    show(f"\n{split.name}, {len(split):,} images, {metrics[0]['protocol']} protocol:")
    show(table)
    if reason := metrics[0].get("segm_skipped"):
        log.warning("The effect of int8 on mask AP is unknown: %s.", reason)
    if not figures[0]:
        raise UserError(
            f"{split.name} has no objects, so the accuracy of int8 cannot be measured. Choose another data.split."
        )
    judged = figures[0].keys() & {primary_metric(metrics[0]), "mask AP"}
    loss, key = max((figures[0][key] - row[key], key) for key in judged for row in figures[1:])
    if loss > settings.export.max_ap_loss:
        raise UserError(
            f"int8 loses {loss:.3f} {key}, which is more than export.max_ap_loss={settings.export.max_ap_loss}. "
            "Nothing was written. Export without export.int8, or raise that limit."
        )
