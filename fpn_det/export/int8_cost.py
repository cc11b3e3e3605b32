"""What int8 costs in AP and gains in time, on the user's data."""

import logging
import statistics
import time
from dataclasses import replace

from rich.table import Column, Table

from fpn_det.data.dataset import open_dataset
from fpn_det.errors import UserError
from fpn_det.inference.evaluation import evaluate_split
from fpn_det.inference.exported import Exported
from fpn_det.inference.opening import open_detector
from fpn_det.inference.sources import read_pixels
from fpn_det.progress import show
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

TIMED_TURNS = 5


def open_data(checkpoint: Checkpoint, settings: Settings) -> tuple[Split, Split]:
    """The split to calibrate on, and the one to score."""
    data = settings.data
    if not (data.root or data.generated or data.train.annotations):
        raise UserError("export.int8 is calibrated on your training images. Add data.root=DIR.")
    wanted = ["train", data.split]
    dataset = open_dataset(data, settings.seed, wanted, classes=checkpoint.classes, held_out=checkpoint.held_out)
    dataset.raise_if_unusable()
    log.info("%s", dataset.summary())
    return dataset.splits["train"], dataset.splits[data.split]


def report_cost(exact: Exported, quantised: Exported, split: Split, settings: Settings) -> None:
    """Print the two side by side, and refuse an int8 model that has lost too much."""
    files, runtime = {"float32": exact, "int8": quantised}, settings.export.runtime or exact.runtimes[0]
    detectors = [open_detector(file, runtime=runtime) for file in files.values()]
    scoring = replace(settings.eval, proposals=False)
    metrics = [evaluate_split(detector, split, scoring).metrics for detector in detectors]
    image, seconds = read_pixels(split[0]), [list[float]() for _ in detectors]
    for _ in range(1 + TIMED_TURNS):
        for detector, turns in zip(detectors, seconds, strict=True):
            begun = time.perf_counter()
            detector(image)
            turns.append(time.perf_counter() - begun)

    keys = [key for key in ("AP", "AP50", "AP75") if metrics[0].get(key) is not None]
    table = Table("", *(Column(name, justify="right") for name in [*keys, "ms an image", "MB"]), box=None)
    for (name, file), figures, turns in zip(files.items(), metrics, seconds, strict=True):
        latency, size = f"{1000 * statistics.median(turns[1:]):.1f}", f"{len(file.content) / 1e6:.1f}"
        table.add_row(name, *(f"{figures[key]:.3f}" for key in keys), latency, size)
    show(f"\n{split.name}, {len(split):,} images, {metrics[0]['protocol']} protocol, on {runtime}:")
    show(table)
    if not keys:
        raise UserError(f"{split.name} has no objects, so the cost of int8 is unknown. Choose another data.split.")
    if (loss := metrics[0][keys[0]] - metrics[1][keys[0]]) > settings.export.max_ap_loss:
        raise UserError(
            f"int8 loses {loss:.3f} {keys[0]}, which is more than export.max_ap_loss={settings.export.max_ap_loss}. "
            "Nothing was written. Export without export.int8, or raise that limit."
        )
