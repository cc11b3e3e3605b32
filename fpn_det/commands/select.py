"""The `select` command: look at every unlabelled image, choose some, and write those with draft labels."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING

from fpn_det.commands.predict import choose_threshold, describe_job, new_folder, open_for_prediction
from fpn_det.data.dataset import open_dataset
from fpn_det.data.split.history import Pictures
from fpn_det.drawing import to_jpeg
from fpn_det.errors import UserError
from fpn_det.inference.detector import Detector
from fpn_det.inference.instances import Instances
from fpn_det.inference.media.listing import as_text
from fpn_det.inference.runtimes.exported import Exported
from fpn_det.inference.sources import Media, MediaFrame, find_media, read_frames
from fpn_det.inference.writers import image_name
from fpn_det.labelling.choice import Choice, choose, find_labelled
from fpn_det.labelling.drafts import MOST_PICTURES, PAGE, PICTURE_SIDE, Drafts
from fpn_det.labelling.pool import Pool, gather_pool
from fpn_det.outputs import Job, OutputFolder
from fpn_det.progress import progress_bar, show
from fpn_det.reports.pages import render
from fpn_det.schema import Settings

if TYPE_CHECKING:
    from fpn_det.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chosen:
    """One image that `fpn_det.select` chose."""

    name: str  # of its copy in the output folder
    source: Path
    frame: int | None  # its number, if the source is a video
    drafts: int
    why: Choice
    jpeg: bytes | None = field(repr=False)  # with its drafts, for the page


@dataclass
class Selection:
    """The result of `fpn_det.select`.

    Attributes:
        output: The folder with the chosen images, their draft labels and `report.html`.
        images: The number of images and video frames that were examined.
        labelled: How many of those are already labelled, or are copies of labelled images.
        chosen: The chosen images, most useful first. Each has `source` (its file), `frame` (its number in a video),
            `name` (of its copy in `output`) and `drafts` (its number of draft labels).
        skipped: The error message for each file that could not be read, or not to its end.
    """

    output: Path
    images: int = 0
    labelled: int = 0
    chosen: list[Chosen] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)

    def skip(self, path: Path, message: str) -> None:
        if path not in self.skipped:  # the chosen files are read twice
            self.skipped[path] = message
            log.error(as_text(message))

    def summary(self) -> str:
        lines = [f"Images: {self.images:,}, of which {self.labelled:,} are labelled already"]
        if self.skipped:
            lines.append(f"Could not be read: {len(self.skipped):,}")
        lines.append(f"Chosen: {len(self.chosen):,}, with {sum(each.drafts for each in self.chosen):,} draft labels")
        return as_text("\n".join([*lines, f"Results: {self.output}: open {PAGE}"]))


def run_selection(saved: "Checkpoint | Exported", sources: Sequence[Path], settings: Settings) -> Selection:
    if isinstance(saved, Exported) and saved.filtered:
        raise UserError(
            f"{saved.path} drops detections below its thresholds, but `select` needs them to measure uncertainty. "
            "Use the checkpoint, or a file that was exported without export.thresholds=true."
        )
    selection = Selection(Path(settings.output) if settings.output else new_folder("select", sources))
    media = find_media(sources, selection.skip)
    detector = open_for_prediction(saved, settings)
    labelled = _labelled_pictures(saved, settings)
    drafts = Drafts(detector.classes, settings.predict)
    job = Job("select", describe_job(saved.path, sources, settings.predict), drafts.names)
    with OutputFolder(selection.output, job) as folder:
        frames = _read(media, detector, settings, selection)
        pool = gather_pool(_with_progress(detector.detect_frames(frames), len(media)))
        excluded = find_labelled(pool, labelled)
        selection.images = len(excluded)
        selection.labelled = int(excluded.sum())
        choices = choose(pool, settings.select.count, labelled, excluded)
        if not choices:
            fault = (
                "are all labelled already, or are copies of labelled images" if selection.images else "cannot be read"
            )
            raise UserError(f"There is nothing to choose: the images {fault}. Give other images.")
        if len(choices) < settings.select.count:
            log.warning(f"Only {len(choices):,} images are neither labelled already nor copies of one another.")
        drafts.write(folder, _draft(pool, choices, detector, settings, selection))
        page = render("reports/select_page.html", selection=selection, model=saved.path, names=detector.classes.names)
        folder.write(PAGE, page.encode(errors="backslashreplace"))
    show(selection.summary())
    return selection


def _labelled_pictures(saved: "Checkpoint | Exported", settings: Settings) -> Pictures:
    """The images that the model records, and all splits of its data, since it does not record a given val or test."""
    seen = saved.history.seen
    parts = (
        [seen.trained, seen.held_out] if seen else [Pictures.known_by(saved.held_out, ("",) * len(saved.held_out), {})]
    )
    data = settings.data
    risk = (
        "so copies of labelled images may be chosen, even of those in val and test. Set data.root to the labelled data."
    )
    if not (data.root or data.train.annotations or data.generated):
        log.warning(f"{saved.path} does not say where its data is, {risk}")
        return reduce(add, parts)
    try:
        parts += open_dataset(data, history=saved.history).pictures.values()
    except UserError as error:
        own = saved.settings.data if saved.settings else None
        if not own or (own.root, own.train) != (data.root, data.train):  # the command names it
            raise
        log.warning(f"{error}\nThe model's data cannot be read, {risk}")
    return reduce(add, parts)


def _read(media: Sequence[Media], detector: Detector, settings: Settings, selection: Selection) -> Iterator[MediaFrame]:
    step = settings.predict.frame_step
    return read_frames(media, step, detector.network.reads_ahead, selection.skip, detector.input_settings)


def _with_progress(
    results: Iterable[tuple[MediaFrame, Instances]], files: int
) -> Iterator[tuple[MediaFrame, Instances]]:
    with progress_bar() as bar:
        task = bar.add_task("Detecting", total=files)
        for frame, found in results:
            yield frame, found
            bar.advance(task, frame.share)


def _draft(
    pool: Pool, choices: list[Choice], detector: Detector, settings: Settings, selection: Selection
) -> Iterator[tuple[MediaFrame, Instances]]:
    """Detect in the chosen images again, which spares holding every image's detections. This fills in `selection`."""
    ranks: dict[Media, dict[int | None, int]] = defaultdict(dict)
    for rank, choice in enumerate(choices):
        media, number = pool.places[choice.image]
        ranks[media][number] = rank

    def frames() -> Iterator[MediaFrame]:
        yield from _read([media for media in ranks if not media.is_video], detector, settings, selection)
        for video in (media for media in ranks if media.is_video):
            wanted = (frame for frame in _read([video], detector, settings, selection) if frame.number in ranks[video])
            yield from islice(wanted, len(ranks[video]))

    chosen = {}
    for frame, found in detector.detect_frames(frames(), choose_threshold(detector, settings.predict)):
        rank = ranks[frame.media][frame.number]
        jpeg = to_jpeg(found.draw(frame.pixels, PICTURE_SIDE)) if rank < MOST_PICTURES else None
        chosen[rank] = Chosen(image_name(frame), frame.media.path, frame.number, len(found), choices[rank], jpeg)
        yield frame, found
    selection.chosen = [chosen[rank] for rank in sorted(chosen)]
