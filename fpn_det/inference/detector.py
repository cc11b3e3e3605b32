"""A trained model with its preprocessing: images in, boxes in the images' own pixels out."""

import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.tiles import Grid, lay_grid
from fpn_det.drawing import shrink, to_jpeg
from fpn_det.errors import UserError
from fpn_det.inference.instances import Found
from fpn_det.inference.runtimes.network import Answer, Network, NetworkInput
from fpn_det.inference.sources import Source, read_ahead
from fpn_det.inference.stitching import stitch
from fpn_det.inference.test_time_augmentation import Augmentations
from fpn_det.progress import track
from fpn_det.records import Classes
from fpn_det.schema.model import InputSettings, ModelSettings

if TYPE_CHECKING:
    from fpn_det.models.detector import PyramidDetector

log = logging.getLogger(__name__)

Threshold = float | Sequence[float]

LARGEST_WHOLE = 2**14  # a side that no camera's photograph passes; beyond it, any model works in tiles
SUSPECT_SHRINKING = 16
MANY_TILES = 100  # in one image, which then gets a progress bar of its own
PREVIEW_SIDE = 800


class Detector:
    def __init__(
        self,
        network: Network,
        input_settings: InputSettings,
        model_settings: ModelSettings,
        classes: Classes,
        thresholds: tuple[float, ...] | None = None,
    ) -> None:
        """`thresholds` are those stored with the model, one for each class. They apply only when passed to a call."""
        self.network, self.input_settings, self.model_settings = network, input_settings, model_settings
        self.classes, self.thresholds = classes, thresholds
        self._views = Augmentations(input_settings, model_settings)
        self._said: set[str] = set()

    @property
    def model(self) -> "PyramidDetector":
        if (model := getattr(self.network, "model", None)) is None:
            raise UserError("An exported file holds no torch model. Load the checkpoint that it was made from.")
        return model

    @property
    def is_plain(self) -> bool:
        """Whether the settings ask for just one pass over an image."""
        return not self.input_settings.tile and len(self._views) == 1

    def __call__(self, images: Iterable[Source] | Source, threshold: Threshold = 0.0) -> list[Found]:
        """One result for each path, RGB uint8 array or PIL image.

        `threshold` is the lowest score to keep, or one such score for each class.
        """
        if isinstance(images, str) or not isinstance(images, Iterable) or getattr(images, "ndim", 4) < 4:
            images = [images]  # type: ignore[list-item]
        # Nothing but a notebook displays a result, and so nothing else pays for the picture.
        return list(self.stream(images, threshold, previews="IPython" in sys.modules))

    def stream(self, images: Iterable[Source], threshold: Threshold = 0.0, previews: bool = False) -> Iterator[Found]:
        """Results in the order of the images, in constant memory however many there are."""
        lowest = self._per_class(threshold)
        waiting: deque[tuple[Grid, tuple[int, int], bytes | None]] = deque()

        def views() -> Iterator[NetworkInput]:
            for pixels in read_ahead(images, self.network.reads_ahead, self.input_settings):
                if isinstance(pixels, UserError):
                    raise pixels
                height, width, _ = pixels.shape
                grid = self._lay_grid(height, width)
                waiting.append((grid, (height, width), to_jpeg(shrink(pixels, PREVIEW_SIDE)) if previews else None))
                for x1, y1, x2, y2 in grid.windows.tolist():
                    yield from self._views.of(pixels[y1:y2, x1:x2])

        answers = (self._check_room(answer, lowest) for answer in self.network.run(views()))
        for first in answers:
            grid, size, preview = waiting.popleft()
            answer = self._join(chain([first], answers), grid)
            boxes, scores, labels, proposals, maps, trace = answer.only(answer.scores >= lowest[answer.labels])
            names = [self.classes.names[label] for label in labels.tolist()]
            rule, trace = self.model_settings.mask.paste, trace if self.is_plain else None
            yield Found(boxes, scores, labels, names, size, proposals, maps, rule, trace, preview, self.input_settings)

    def _per_class(self, threshold: Threshold) -> NDArray[np.float32]:
        lowest = np.asarray(threshold, np.float32)
        if lowest.shape not in ((), (len(self.classes),)) or not ((lowest >= 0) & (lowest <= 1)).all():
            raise UserError(
                f"threshold={threshold} is not a score. Give a number from 0 to 1, or one for each of the "
                f"{len(self.classes)} classes."
            )
        # A class that is kept quiet has a threshold a hair above 1, which float32 would round down.
        lowest = np.where(np.asarray(threshold) > 1, np.float32(np.inf), lowest)
        return np.broadcast_to(lowest, len(self.classes))

    def _lay_grid(self, height: int, width: int) -> Grid:
        sizes, long = self.input_settings, max(height, width)
        tile = sizes.tile or long
        shrinking = max(min(height, width) / sizes.inference_side, long / sizes.max_side)
        if not sizes.tile and long > LARGEST_WHOLE:
            tile = min(sizes.inference_side, sizes.max_side)
            self._say_once(
                f"This model has no input.tile, so images over {LARGEST_WHOLE:,} px a side are cut into tiles of "
                f"{tile} px, at their own resolution. For objects that are larger there than in training, set a "
                "larger input.tile."
            )
        elif not sizes.tile and shrinking > SUSPECT_SHRINKING:
            self._say_once(
                f"Some images are shrunk over {SUSPECT_SHRINKING} times to fit the model, which loses small objects. "
                "If those matter, train the model on such images with input.tile."
            )
        return lay_grid(height, width, tile, sizes.tile_overlap)

    def _check_room(self, answer: Answer, lowest: NDArray[np.float32]) -> Answer:
        """Where even the weakest detection of a full pass is wanted, the cap has cut off others that are."""
        cap = self.model_settings.detect.max_detections
        if len(answer.scores) == cap and answer.scores[-1] >= lowest[answer.labels[-1]] > 0:
            self._say_once(
                f"Some images reach the cap of {cap} detections, and may have more objects. "
                "Raise model.detect.max_detections."
            )
        return answer

    def _join(self, answers: Iterator[Answer], grid: Grid) -> Answer:
        """Take one image's answers from the stream."""
        count = len(grid.tops) * len(grid.lefts)
        tiles = (self._views.join(list(islice(answers, len(self._views))), grid.width) for _ in range(count))
        return stitch(list(track(tiles, "Tiles", count) if count >= MANY_TILES else tiles), grid, self._views.nms_iou)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)
