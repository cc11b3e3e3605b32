"""The `eval` command: score a model or a COCO results file, print the table, and only then work on the report.

What needs torch is imported late, because that takes longer than scoring a whole results file.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fpn_det.analysis.report import Evaluation, analyse
from fpn_det.data.dataset import Dataset, open_dataset
from fpn_det.data.locating import locate_images
from fpn_det.errors import UserError
from fpn_det.files import atomic_write, writing
from fpn_det.inference.loading import importing
from fpn_det.inference.results import encode_results, holds_masks, read_results
from fpn_det.metrics.scoring import Metrics, score
from fpn_det.progress import is_first_process, show
from fpn_det.records import Split
from fpn_det.reports.scores import format_scores
from fpn_det.schema import Settings

if TYPE_CHECKING:
    from fpn_det.inference.detector import Detector
    from fpn_det.inference.exported import Exported
    from fpn_det.inference.storing import Stamp, Store
    from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Model(NamedTuple):
    saved: "Checkpoint | Exported"
    read_at: "Stamp"


def read_source(path: Path) -> Model | None:
    """The model in a file, or None for a results file, which can be read only against its data."""
    if _is_results(path):
        return None
    with importing():
        from fpn_det.inference.exported import Exported
        from fpn_det.inference.opening import read_model
        from fpn_det.inference.storing import stamp

        read_at, saved = stamp(path), read_model(path)
    if isinstance(saved, Exported):
        saved.raise_if_filtered()
    return Model(saved, read_at)


def run_evaluation(source: Path, model: Model | None, settings: Settings, arguments: Sequence[str] = ()) -> Metrics:
    """`arguments` are the overrides as typed, for the commands that the page suggests."""
    if settings.eval.proposals and source.suffix.lower() in (".json", ".onnx"):
        raise UserError(f"eval.proposals needs a checkpoint: {source} gives detections only. Leave the key out.")
    if model:
        return _evaluate_model(source, model, settings, arguments)
    return _evaluate_results(source, settings, arguments)


@dataclass(frozen=True)
class _Job:
    source: Path
    settings: Settings
    arguments: Sequence[str]
    split: Split
    output: Path

    def publish(self, evaluation: Evaluation) -> None:
        show(format_scores(evaluation.metrics))
        earlier = [self.output / name for name in ("report.html", "report.json", "metrics.json")]
        if all(path.exists() for path in earlier) and not any(path.samefile(self.source) for path in earlier):
            with writing(self.output):  # that evaluation's report would not describe these figures
                for path in earlier[:2]:
                    path.unlink()
        self.write("metrics.json", json.dumps(evaluation.metrics, indent=2).encode())
        self.write("predictions.json", encode_results(evaluation.predictions, self.split))

    def report(self, ours: Evaluation, other: Evaluation | None, store: "Store | None" = None) -> None:
        wanted, stored = self.settings.eval, store.saved.thresholds if store else None
        if wanted.report or wanted.chooses or other:
            report = analyse(self.source, self.split, ours, self.settings, stored, other)
            show(report.as_text(by_class=wanted.chooses))
            if wanted.report:
                from fpn_det.analysis.page import render_page

                unstored = not wanted.stores and (wanted.chooses or not stored)
                page = render_page(report, self.arguments, self.output, store.override if store and unstored else None)
                self.write("report.json", json.dumps(report.as_json(), indent=1).encode())
                self.write("report.html", page.encode(errors="backslashreplace"))  # a file's name need not be Unicode
            if store and wanted.stores:
                store.write(tuple(threshold.score for threshold in report.thresholds))
        log.info("The results are in %s", f"{self.output}: open report.html" if wanted.report else self.output)

    def write(self, name: str, content: bytes) -> None:
        path = self.output / name
        # A file that is being scored may have this name, and it is the user's.
        if path.exists() and any(path.samefile(read) for read in (self.source, self.settings.eval.compare) if read):
            log.info("%s is being scored, and so is left as it is.", path)
            return
        with atomic_write(path) as file:
            file.write(content)


def _evaluate_results(source: Path, settings: Settings, arguments: Sequence[str]) -> Metrics:
    if settings.eval.stores:
        raise UserError(f"Storing thresholds needs a model: {source} holds detections only. They are in report.json.")
    rival = _read_rival(settings)
    held_out, wanted, masks = rival.held_out if rival else None, [settings.data.split], holds_masks(source)
    dataset = open_dataset(
        settings.data, settings.seed, wanted, need_images=bool(rival), held_out=held_out, masks=masks
    )
    split = _usable_split(dataset, settings)
    ours, other = _score_file(source, split, settings), _rival_results(split, settings)
    if is_first_process():
        job = _Job(source, settings, arguments, split, _make_output(source, dataset, settings))
        job.publish(ours)
        if rival:
            other = _run_rival(rival, dataset, settings)
        elif settings.eval.report and dataset.format == "coco":
            job = replace(job, split=locate_images(split, settings.data))
        job.report(ours, other)
    return ours.metrics


def _evaluate_model(source: Path, model: Model, settings: Settings, arguments: Sequence[str]) -> Metrics:
    from fpn_det.distributed import on_first, pick_device, process_group
    from fpn_det.inference.evaluation import draw_samples, evaluate_split
    from fpn_det.inference.storing import Store
    from fpn_det.reports.pictures import to_jpeg

    (saved, read_at), rival = model, _read_rival(settings)
    with process_group(pick_device(settings.device)):
        read = partial(open_dataset, classes=saved.classes, held_out=saved.held_out, masks=settings.model.has_masks)
        dataset = on_first(lambda: read(settings.data, settings.seed, [settings.data.split]))
        split = _usable_split(dataset, settings)
        # All that can refuse the command comes before the hours of work.
        other, detector = _rival_results(split, settings), _open(saved, split, settings)
        store = Store(saved, read_at, detector, settings.eval)
        if settings.eval.stores:
            on_first(store.check)
        job = _Job(source, settings, arguments, split, on_first(lambda: _make_output(source, dataset, settings)))

        ours = evaluate_split(detector, split, settings.eval, trace=settings.eval.report)
        on_first(lambda: job.publish(ours))
        if rival:
            other = _run_rival(rival, dataset, settings)
    if is_first_process():
        job.write("detections.jpg", to_jpeg(draw_samples(split, ours.predictions)))
        job.report(ours, other, store)
    return ours.metrics


def _is_results(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _score_file(path: Path, split: Split, settings: Settings) -> Evaluation:
    predictions = read_results(path, split)
    return Evaluation(score(split, predictions, settings.eval), predictions)


def _open(saved: "Checkpoint | Exported", split: Split, settings: Settings) -> "Detector":
    from fpn_det.data.tiles import detection_cap
    from fpn_det.fast.memory import keep_freed_memory
    from fpn_det.inference.opening import settled_detector

    if settings.fast:
        keep_freed_memory()
    return settled_detector(saved, settings, detection_cap(split, settings.input, settings.eval.max_detections))


def _read_rival(settings: Settings) -> "Checkpoint | Exported | None":
    """The model to compare with, unless there is none or it is a results file."""
    model = read_source(Path(settings.eval.compare)) if settings.eval.compare else None
    return model.saved if model else None


def _rival_results(split: Split, settings: Settings) -> Evaluation | None:
    other = settings.eval.compare
    return _score_file(Path(other), split, settings) if other and _is_results(Path(other)) else None


def _run_rival(rival: "Checkpoint | Exported", dataset: Dataset, settings: Settings) -> Evaluation:
    """With its own model and sizes: overrides of those are for the first model, to be weighed against this one."""
    from fpn_det.inference.evaluation import evaluate_split

    split = dataset.splits[settings.data.split]
    if unknown := [name for name in split.classes.names if name not in rival.classes.names]:
        log.warning(
            f"{rival.path} lacks {len(unknown):,} of the classes, such as {unknown[0]!r}, and scores 0 on them."
        )
    if rival.held_out and (seen := set(dataset.held_out) - set(rival.held_out)):
        log.warning(
            f"{rival.path} did not hold out {len(seen):,} of these images. If it trained on them, it scores too well."
        )
    own = replace(settings, model=rival.model_settings, input=rival.input_settings)
    return evaluate_split(_open(rival, split, own), split, replace(settings.eval, proposals=False))


def _usable_split(dataset: Dataset, settings: Settings) -> Split:
    dataset.raise_if_unusable()
    log.info("%s", dataset.summary())
    return dataset.splits[settings.data.split]


def _make_output(source: Path, dataset: Dataset, settings: Settings) -> Path:
    """By default a folder of its own: a run's folder, or the one with the user's results, is not ours to fill."""
    model = source.stem + "-onnx" * (source.suffix.lower() == ".onnx")
    name = "-".join([source.absolute().parent.name, model, "on", dataset.name, settings.data.split])
    output = Path(settings.output) if settings.output else Path("runs", "eval", name)
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        if (old := output / "predictions.json").exists() and not _holds_list(old):
            raise UserError(f"{old} is not from an earlier `eval`, and may hold your labels. Choose another `output`.")
    return output


def _holds_list(path: Path) -> bool:
    """Results are a list. What `predict` writes under the same name is a data set, which its user corrects."""
    with path.open("rb") as file:
        return b"[" in file.read(256).partition(b"{")[0]
