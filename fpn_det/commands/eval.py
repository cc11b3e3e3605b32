"""The `eval` command: score a model or a COCO results file, print the table, and only then work on the report.

What needs torch is imported late, because that takes longer than scoring a whole results file.
"""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fpn_det.config.settings import real_paths
from fpn_det.data.dataset import Dataset, open_dataset
from fpn_det.data.read.layout import locate_images
from fpn_det.data.read.split_names import canonical
from fpn_det.data.tiles import detection_cap
from fpn_det.drawing import to_jpeg
from fpn_det.errors import UserError
from fpn_det.evaluation.analysis.report import Evaluation, Report, analyse, with_unseen_score
from fpn_det.evaluation.metrics.scoring import Metrics, score
from fpn_det.evaluation.results_file import encode_results, holds_masks, read_results
from fpn_det.evaluation.summary import format_scores
from fpn_det.inference.loading import importing, open_with_settings, read_model
from fpn_det.outputs import Job, OutputFolder, claim_output
from fpn_det.progress import is_first_process, show
from fpn_det.records import Split
from fpn_det.schema import Settings

if TYPE_CHECKING:
    from fpn_det.data.torch_datasets.sets import ItemSets
    from fpn_det.evaluation.stored_thresholds import Stamp, Store
    from fpn_det.inference.detector import Detector
    from fpn_det.inference.runtimes.exported import Exported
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
        from fpn_det.evaluation.stored_thresholds import stamp
        from fpn_det.inference.runtimes.exported import Exported

        read_at = stamp(path)
        saved = read_model(path)
    if isinstance(saved, Exported):
        saved.raise_if_filtered()
    return Model(saved, read_at)


def run_evaluation(
    source: Path, model: Model | None, settings: Settings, arguments: Sequence[str] = (), sets: "ItemSets | None" = None
) -> Metrics:
    """`arguments` are the overrides as typed, for the commands that the page suggests."""
    if settings.eval.proposals and source.suffix.lower() in (".json", ".onnx"):
        raise UserError(
            f"eval.proposals needs a checkpoint, because {source} gives only final detections. Remove that setting."
        )
    with _Output(source, settings, arguments) as output:
        if model:
            return _evaluate_model(model, settings, output, sets)
        return _evaluate_results(source, settings, output, sets)


def _evaluate_model(model: Model, settings: Settings, output: "_Output", sets: "ItemSets | None") -> Metrics:
    from fpn_det.distributed import on_first, pick_device, process_group
    from fpn_det.evaluation.evaluator import draw_samples, evaluate_split
    from fpn_det.evaluation.stored_thresholds import Store

    saved = model.saved
    baseline_model = _read_baseline_model(settings)
    _refuse_to_store_on_test(saved, settings)
    with process_group(pick_device(settings.device)):
        # All that can refuse the command comes before the hours of work.
        dataset = on_first(lambda: _open_data_for(saved, settings, sets))
        split = _usable_split(dataset, settings)
        baseline = _score_baseline_file(split, settings)
        detector = _open_detector(saved, split, settings)
        store = Store(saved, model.read_at, detector, settings.eval)
        if settings.eval.stores:
            on_first(store.check)
        on_first(lambda: output.claim(dataset))

        evaluation = evaluate_split(detector, split, settings.eval, trace=settings.eval.report)
        evaluation = with_unseen_score(evaluation, split, dataset.trained_on(saved.history, settings.data.split))
        on_first(lambda: output.write_metrics(evaluation, split))
        if baseline_model:
            baseline = _evaluate_baseline(baseline_model, dataset, settings)
    if is_first_process():
        output.folder.write("detections.jpg", to_jpeg(draw_samples(split, evaluation.predictions, settings.input)))
        output.write_report(evaluation, baseline, split, store)
    return evaluation.metrics


def _evaluate_results(source: Path, settings: Settings, output: "_Output", sets: "ItemSets | None") -> Metrics:
    if settings.eval.stores:
        raise UserError(
            f"Storing thresholds needs a model, but {source} holds only detections. "
            "Evaluate without storing, and read the thresholds in report.json."
        )
    baseline_model = _read_baseline_model(settings)
    dataset = open_dataset(
        settings.data,
        [settings.data.split],
        need_images=bool(baseline_model or settings.eval.corrections),
        held_out=baseline_model.held_out if baseline_model else None,
        masks=holds_masks(source) or bool(settings.eval.corrections),
        sets=sets,
    )
    split = _usable_split(dataset, settings)
    evaluation = _score_file(source, split, settings)
    baseline = _score_baseline_file(split, settings)
    if is_first_process():
        output.claim(dataset)
        output.write_metrics(evaluation, split)
        if baseline_model:
            baseline = _evaluate_baseline(baseline_model, dataset, settings)
        elif settings.eval.report and dataset.format == "coco":
            split = locate_images(split, settings.data)
        output.write_report(evaluation, baseline, split)
    return evaluation.metrics


class _Output:
    """What the command prints and writes. Only the first process claims the folder and writes to it."""

    def __init__(self, source: Path, settings: Settings, arguments: Sequence[str]) -> None:
        self.source = source
        self.settings = settings
        self.arguments = arguments
        self._held = ExitStack()

    def claim(self, dataset: Dataset) -> None:
        self.folder = self._held.enter_context(_claim_folder(self.source, dataset, self.settings))

    def __enter__(self) -> "_Output":
        return self

    def __exit__(self, *error: Any) -> None:
        self._held.__exit__(*error)

    def write_metrics(self, evaluation: Evaluation, split: Split) -> None:
        show(format_scores(evaluation.metrics))
        self.folder.write("metrics.json", json.dumps(evaluation.metrics, indent=2).encode())
        if "predictions.json" in self.folder.job.names:
            self.folder.write("predictions.json", encode_results(evaluation.predictions, split))
        else:
            log.info("%s is the file being evaluated, so it is not overwritten.", self.folder.path / "predictions.json")
        self.folder.remove_stale()

    def write_report(
        self, evaluation: Evaluation, baseline: Evaluation | None, split: Split, store: "Store | None" = None
    ) -> None:
        wanted = self.settings.eval
        stored = store.saved.thresholds if store else None
        if wanted.report or wanted.chooses or wanted.corrections or baseline:
            is_validation = _is_validation(split.name, store.saved if store else None)
            report = analyse(self.source, split, evaluation, self.settings, stored, baseline, is_validation)
            show(report.as_text(by_class=wanted.chooses))
            if wanted.report:
                offers_storing = is_validation and not wanted.stores and (wanted.chooses or not stored)
                self._write_page(report, store.override if store and offers_storing else None)
            if store and wanted.stores:
                store.write(tuple(threshold.score for threshold in report.thresholds))
            if wanted.corrections:
                from fpn_det.commands.corrections import write_corrections

                write_corrections(report, self.settings, self.folder)
        log.info("The results are in %s%s", self.folder.path, ": open report.html" if wanted.report else "")

    def _write_page(self, report: Report, storing: str | None) -> None:
        from fpn_det.reports.eval_page import render_page

        page = render_page(report, self.arguments, self.folder.path, storing)
        self.folder.write("report.json", json.dumps(report.as_json(), indent=1).encode())
        self.folder.write("report.html", page.encode(errors="backslashreplace"))  # a file's name need not be Unicode


def _is_validation(split: str, saved: "Checkpoint | Exported | None") -> bool:
    """Whether the split is one to make choices on: val, or the one that chose the model's best weights."""
    own = saved.settings.data.split if saved and saved.settings else "val"
    return canonical(split) in ("val", canonical(own))


def _refuse_to_store_on_test(saved: "Checkpoint | Exported", settings: Settings) -> None:
    name = settings.data.split
    if settings.eval.stores and canonical(name) == "test" and not _is_validation(name, saved):
        raise UserError(
            f"Thresholds chosen on {name} would make every later metric on it look better than it is. "
            f"Store them with data.split=val, and then evaluate with data.split={name}."
        )


def _is_results(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _open_data_for(saved: "Checkpoint | Exported", settings: Settings, sets: "ItemSets | None") -> Dataset:
    return open_dataset(
        settings.data,
        [settings.data.split],
        classes=saved.classes,
        held_out=saved.held_out,
        history=saved.history,
        masks=settings.model.has_masks or bool(settings.eval.corrections),
        sets=sets,
    )


def _score_file(path: Path, split: Split, settings: Settings) -> Evaluation:
    predictions = read_results(path, split, settings.data)
    return Evaluation(score(split, predictions, settings.eval), predictions)


def _open_detector(saved: "Checkpoint | Exported", split: Split, settings: Settings) -> "Detector":
    return open_with_settings(saved, settings, detection_cap(split, settings.input, settings.eval.max_detections))


def _read_baseline_model(settings: Settings) -> "Checkpoint | Exported | None":
    """The model of `eval.compare`, unless there is none or it is a results file."""
    model = read_source(Path(settings.eval.compare)) if settings.eval.compare else None
    return model.saved if model else None


def _score_baseline_file(split: Split, settings: Settings) -> Evaluation | None:
    other = settings.eval.compare
    return _score_file(Path(other), split, settings) if other and _is_results(Path(other)) else None


def _evaluate_baseline(baseline: "Checkpoint | Exported", dataset: Dataset, settings: Settings) -> Evaluation:
    """Evaluate the other model with its own settings. Overrides of `model` and `input` apply only to the first."""
    from fpn_det.evaluation.evaluator import evaluate_split

    split = dataset.splits[settings.data.split]
    if unknown := [name for name in split.classes.names if name not in baseline.classes.names]:
        log.warning(
            f"{baseline.path} lacks {len(unknown):,} of the classes, such as {unknown[0]!r}, and scores 0 on them."
        )
    own = replace(settings, model=baseline.model_settings, input=baseline.input_settings)
    evaluation = evaluate_split(_open_detector(baseline, split, own), split, replace(settings.eval, proposals=False))
    return replace(evaluation, trained_on=dataset.trained_on(baseline.history, settings.data.split))


def _usable_split(dataset: Dataset, settings: Settings) -> Split:
    dataset.raise_if_unusable()
    log.info("%s", dataset.summary())
    split = dataset.splits[settings.data.split]
    if settings.eval.corrections:
        from fpn_det.labelling.corrections import refuse_to_lose_labels

        refuse_to_lose_labels(split, settings)
    return split


def _claim_folder(source: Path, dataset: Dataset, settings: Settings) -> OutputFolder:
    """Claim the output folder. By default it is a new one, so that a run's folder or the user's is left alone."""
    data = settings.data
    split = canonical(data.split)
    labels = getattr(getattr(data, split, None), "annotations", None) or data.root or data.train.annotations
    subject = f"{os.path.realpath(source)} on {split} of {', '.join(real_paths(labels)) or dataset.name}"
    inputs = [Path(path) for path in (source, settings.eval.compare) if path]

    names = ["metrics.json"]
    # The user's own results may lie in the chosen folder, under the name that ours would take.
    scored_there = settings.output and Path(settings.output, "predictions.json").resolve() in map(Path.resolve, inputs)
    if not scored_there:
        names.append("predictions.json")
    if settings.eval.report:
        names += ["report.json", "report.html"]
    if not _is_results(source):
        names.append("detections.jpg")

    model = f"{source.stem}-onnx" if source.suffix.lower() == ".onnx" else source.stem
    default = Path("runs", "eval", "-".join([source.absolute().parent.name, model, "on", dataset.name, data.split]))
    return claim_output(Job("eval", subject, names, inputs), settings.output, default)
