"""The `predict` command: stream images and videos through a detector, and write what it finds."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fpn_det.inference.detector import Detector, Threshold
from fpn_det.inference.loading import open_with_settings
from fpn_det.inference.media.listing import as_text
from fpn_det.inference.runtimes.exported import Exported
from fpn_det.inference.sources import find_media, read_frames
from fpn_det.inference.writers import choose_writers
from fpn_det.outputs import Job, OutputFolder, numbered
from fpn_det.progress import progress_bar, show
from fpn_det.schema import Settings
from fpn_det.schema.prediction import PredictSettings
from fpn_det.signals import Interruption

if TYPE_CHECKING:
    from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

CLASSES_SHOWN = 10
SKIPPED_SHOWN = 5


@dataclass
class Outcome:
    """The result of `fpn_det.predict`.

    Attributes:
        output: The folder with the results.
        images: The number of images and video frames that were processed.
        detections: The number of detections by class name.
        skipped: The error message for each file that could not be read, or not to its end.
    """

    output: Path
    images: int = 0
    detections: Counter[str] = field(default_factory=Counter)
    skipped: dict[Path, str] = field(default_factory=dict)

    def skip(self, path: Path, message: str) -> None:
        self.skipped[path] = message
        log.error(as_text(message))

    def summary(self) -> str:
        counts = [f"{name} {number:,}" for name, number in self.detections.most_common()]
        kinds = f" ({_first(counts, CLASSES_SHOWN)})" if counts else ""
        lines = [f"Images: {self.images:,}", f"Detections: {self.detections.total():,}{kinds}"]
        if self.skipped:
            some = _first(list(map(str, self.skipped)), SKIPPED_SHOWN)
            lines.append(f"Could not be read: {len(self.skipped):,} ({some})")
        return as_text("\n".join([*lines, f"Results: {self.output}"]))


def _first(items: list[str], most: int) -> str:
    return ", ".join(items if len(items) <= most else [*items[:most], "…"])


def run_prediction(saved: "Checkpoint | Exported", sources: Sequence[Path], settings: Settings) -> Outcome:
    detector = open_for_prediction(saved, settings)
    output = Path(settings.output) if settings.output else new_folder("predict", sources)
    return predict_files(detector, sources, settings.predict, output, saved.path)


def open_for_prediction(saved: "Checkpoint | Exported", settings: Settings) -> Detector:
    asked = settings.predict.threshold
    detect = settings.model.detect
    changed = (saved.input_settings, saved.model_settings) != (settings.input, settings.model)
    if asked is None and saved.thresholds and changed:
        log.warning("The stored thresholds were chosen with other settings, so precision and recall will differ.")
    if asked is not None and asked < detect.score_threshold:
        if isinstance(saved, Exported):
            log.warning(f"{saved.path} gives no score below {detect.score_threshold}, whatever predict.threshold is.")
        else:
            settings = replace(settings, model=replace(settings.model, detect=replace(detect, score_threshold=asked)))
    return open_with_settings(
        saved, settings, classes=settings.predict.classes, agnostic_nms=settings.predict.agnostic_nms
    )


def predict_files(
    detector: Detector, sources: Sequence[Path], settings: PredictSettings, output: Path, model: Path | None = None
) -> Outcome:
    """Whatever ends the stream, Ctrl-C included, the files are completed with the results so far."""
    outcome = Outcome(output)
    if settings.format == "voc" and detector.model_settings.has_masks:
        log.warning("VOC files hold only the boxes. For the masks too, choose predict.format=coco or yolo.")
    media = find_media(sources, outcome.skip)
    writers = choose_writers(detector.classes, media, settings)
    job = Job("predict", describe_job(model, sources, settings), [name for writer in writers for name in writer.names])
    frames = read_frames(
        media, settings.frame_step, detector.network.reads_ahead, outcome.skip, detector.input_settings
    )
    results = detector.detect_frames(frames, choose_threshold(detector, settings))

    failure = None
    with Interruption(lambda: log.warning("Stopping.")) as signals, OutputFolder(output, job) as folder:
        with closing(results), ExitStack() as files:
            adders = [files.enter_context(writer.open(folder)) for writer in writers]
            bar = files.enter_context(progress_bar())
            task = bar.add_task("Predicting", total=len(media))
            while True:
                try:
                    with signals.at_once():  # but never between two writes for one image
                        frame, found = next(results)
                except StopIteration:
                    break
                except BaseException as error:
                    failure = error
                    break
                for add in adders:
                    add(frame, found)
                outcome.images += 1
                outcome.detections.update(found.names)
                bar.advance(task, frame.share)
        folder.remove_stale()
    show(outcome.summary())
    if failure:
        raise failure
    return outcome


def describe_job(model: Path | None, sources: Sequence[Path], settings: PredictSettings) -> str:
    """Labels in another format are another job, so that nobody's drafts are removed as stale."""
    first, *others = sorted(set(map(os.path.realpath, sources)))
    if others:  # a shell's pattern may name thousands
        first += f" and {len(others):,} more ({hashlib.sha256(ascii(others).encode()).hexdigest()[:8]})"
    form = "coco" if settings.format == "csv" else settings.format
    return f"{os.path.realpath(model) if model else 'a detector'} on {first} as {form}"


def choose_threshold(detector: Detector, settings: PredictSettings) -> Threshold:
    if settings.threshold is not None:
        return settings.threshold
    if detector.thresholds:
        log.info("Using the model's stored confidence thresholds. Set predict.threshold to use one for all classes.")
        return detector.thresholds
    usual = detector.model_settings.usual_threshold
    log.info(f"Using a confidence threshold of {usual}. Set predict.threshold to change it.")
    return usual


def new_folder(command: str, sources: Sequence[Path]) -> Path:
    """Two folders of images may have one name, so the default never holds earlier results."""
    name = Path(os.path.abspath(sources[0] if sources else "")).stem or "images"  # noqa: PTH100
    return next(folder for folder in numbered(Path("runs", command, name)) if not os.path.lexists(folder))
