"""A trained model with its preprocessing: images in, boxes in the images' own pixels out."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, starmap
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.images import Pixels
from fpn_det.data.tiles import Grid, lay_grid
from fpn_det.drawing import shrink, to_jpeg
from fpn_det.errors import UserError
from fpn_det.geometry.nms import nms
from fpn_det.inference.instances import Instances, Results
from fpn_det.inference.sources import Frame, Source, is_camera, read_source
from fpn_det.inference.stitching import stitch
from fpn_det.inference.test_time_augmentation import Augmentations
from fpn_det.records import Classes
from fpn_det.schema.input import InputSettings
from fpn_det.schema.model import ModelSettings

if TYPE_CHECKING:
    from fpn_det.models.detector import PyramidDetector

log = logging.getLogger(__name__)

Threshold = float | Sequence[float]

LARGEST_WHOLE = 2**14  # a side that no camera's photograph passes; beyond it, any model works in tiles
SUSPECT_SHRINKING = 16
MANY_TILES = 100  # in one image, which then gets a progress bar of its own
PREVIEW_SIDE = 800
CLASSES_LISTED = 100  # in a message


class NetworkInput(NamedTuple):
    """An image or a tile, perhaps mirrored."""

    pixels: Pixels  # not always contiguous, and valid only until the next input is taken
    side: int  # the short side to resize it to


class Network(Protocol):
    """All that a detector asks of a torch model (`runtimes/torch_network.py`) or an exported file (`exported.py`)."""

    reads_ahead: bool  # it runs on a device of its own, so the cores are free to decode meanwhile
    cap: int  # the most detections that one pass gives

    def run(self, inputs: Iterable[NetworkInput]) -> Iterator[Instances]:
        """The detections in each input's own pixels, in order, taking only a bounded number of inputs ahead."""


class Detector:
    """A trained model with its preprocessing. `fpn_det.load` returns one.

    Call it on images to get a list with one `Instances` for each, or use `stream` for videos, cameras and large
    folders. Bounding boxes are always in pixels of the original image.

    Attributes:
        classes: The model's classes. `classes.names` has their names, in the order of the labels.
        thresholds: The confidence threshold of each class, if `eval` stored them with the model, and else None.
            They apply only if you pass them, as in `detector(images, threshold=detector.thresholds or 0.5)`.
    """

    def __init__(
        self,
        network: Network,
        input_settings: InputSettings,
        model_settings: ModelSettings,
        classes: Classes,
        thresholds: tuple[float, ...] | None = None,
        wanted: NDArray[np.bool_] | None = None,
        agnostic_nms: bool = False,
    ) -> None:
        """Use `fpn_det.load` to create a detector.

        Args:
            thresholds: The confidence thresholds stored with the model, one for each class.
            wanted: For each class, whether to report it. By default all are reported.
            agnostic_nms: Of overlapping detections, keep only the most confident, whatever their classes.
        """
        self.network = network
        self.input_settings = input_settings
        self.model_settings = model_settings
        self.classes = classes
        self.thresholds = thresholds
        self._wanted = wanted
        self._agnostic_nms = agnostic_nms
        self._augmentations = Augmentations(input_settings, model_settings, network.cap)
        self._said: set[str] = set()

    @property
    def model(self) -> "PyramidDetector":
        """The PyTorch model inside. A detector that was loaded from an `.onnx` file has none."""
        if (model := getattr(self.network, "model", None)) is None:
            raise UserError("An exported file holds no torch model. Load the checkpoint that it was made from.")
        return model

    @property
    def is_single_pass(self) -> bool:
        """Whether the settings ask for just one pass over an image."""
        return not self.input_settings.tile and len(self._augmentations) == 1

    def __call__(self, images: Source, threshold: Threshold = 0.0, keep_images: bool = False) -> Results:
        """Detect objects in images.

        Args:
            images: One image, any iterable or batch of images, or the path of a folder or a video. An image is a path,
                a file's bytes, a PIL image, a uint8 RGB `[H, W, C]` array, or a `[C, H, W]` tensor of uint8 or of
                floats from 0 to 1. Grey and RGBA images work too. Do not resize or normalise them.
            threshold: The confidence threshold: one number from 0 to 1, or one for each class. By default you get every
                detection above the model's own minimum score, which is usually 0.05.
            keep_images: Keep each image's pixels as its result's `image`, so that `draw()` needs no argument.

        Returns:
            A list with one `Instances` for each image or video frame, even if you give a single image.
        """
        if is_camera(images):
            raise UserError(
                "A camera's stream never ends, so it cannot be returned as a list. "
                f"Loop over detector.stream({images})."
            )
        # Nothing but a notebook displays a result, and so nothing else pays for the picture.
        return Results(self.stream(images, threshold, previews=_is_interactive(), keep_images=keep_images))

    def stream(
        self, images: Source, threshold: Threshold = 0.0, previews: bool = False, keep_images: bool = False
    ) -> Iterator[Instances]:
        """Detect objects and yield the results one at a time, so that memory use stays constant.

        Args:
            images: Anything that calling the detector takes, or a camera's number, such as 0.
            threshold: The confidence threshold: one number from 0 to 1, or one for each class.
            previews: Keep a small picture with each result, for a notebook to display.
            keep_images: Keep each image's pixels as its result's `image`.

        Yields:
            One `Instances` for each image or frame, in order.
        """
        lowest = self._lowest_scores(threshold)
        frames = read_source(images, self.network.reads_ahead, self.input_settings)

        def pictures(frame: Frame) -> dict[str, Any]:
            return {
                "image": frame.pixels.copy() if keep_images else None,  # the caller may fill that buffer again
                "preview": to_jpeg(shrink(frame.pixels, PREVIEW_SIDE)) if previews else None,
            }

        # A camera's frame does not wait for later ones to fill a batch.
        for group in ([frame] for frame in frames) if is_camera(images) else [frames]:
            yield from (replace(found, **kept) for kept, found in self._detect(group, lowest, pictures))

    def detect_frames[SomeFrame: Frame](
        self, frames: Iterable[SomeFrame], threshold: Threshold = 0.0
    ) -> Generator[tuple[SomeFrame, Instances], None, None]:
        """Each decoded frame with its result, for the commands that write both."""
        return self._detect(frames, self._lowest_scores(threshold), lambda frame: frame)

    def _lowest_scores(self, threshold: Threshold) -> NDArray[np.float32]:
        lowest = class_thresholds(threshold, len(self.classes))
        if self._wanted is not None:
            lowest[~self._wanted] = np.inf
        return lowest

    def _detect[SomeFrame: Frame, Kept](
        self, frames: Iterable[SomeFrame], lowest: NDArray[np.float32], keep: Callable[[SomeFrame], Kept]
    ) -> Generator[tuple[Kept, Instances], None, None]:
        """The network takes its inputs ahead. Of a frame that waits for its result, only `keep(frame)` is held."""
        waiting: deque[tuple[Grid | None, dict[str, Any], Kept]] = deque()

        def inputs() -> Iterator[NetworkInput]:
            for frame in frames:
                grid = self._lay_grid(*frame.pixels.shape[:2])
                waiting.append((grid, self._describe(frame), keep(frame)))
                if grid is None:
                    yield NetworkInput(frame.pixels, self.input_settings.inference_side)
                    continue
                for x1, y1, x2, y2 in grid.windows.tolist():
                    yield from starmap(NetworkInput, self._augmentations.apply(frame.pixels[y1:y2, x1:x2]))

        outputs = (self._warn_if_capped(found, lowest) for found in self.network.run(inputs()))
        for found in outputs:
            grid, description, kept = waiting.popleft()
            if grid is not None:
                found = self._join(chain([found], outputs), grid)
            found = found[found.scores >= lowest[found.labels]]
            if self._agnostic_nms:
                found = self._one_class_each(found, lowest, is_tiled=grid is not None and len(grid.windows) > 1)
            yield kept, replace(found, **description)

    def _describe(self, frame: Frame) -> dict[str, Any]:
        """The fields of a result that do not come from the network."""
        return {
            "size": frame.pixels.shape[:2],
            "source": frame.source,
            "frame": frame.number,
            "seconds": frame.seconds,
            "class_names": self.classes.names,
            "paste_rule": self.model_settings.mask.paste,
            "input_settings": self.input_settings,
        }

    def _lay_grid(self, height: int, width: int) -> Grid | None:
        """The image's tiles, or None where one pass over the whole image does."""
        sizes = self.input_settings
        tile = sizes.tile
        shrinking = max(min(height, width) / sizes.inference_side, max(height, width) / sizes.max_side)
        if not tile and max(height, width) > LARGEST_WHOLE:
            tile = min(sizes.inference_side, sizes.max_side)
            self._say_once(
                f"This model has no input.tile, so images over {LARGEST_WHOLE:,} px on a side are cut into tiles of "
                f"{tile} px, at their own resolution. For objects that are larger there than in training, set a "
                "larger input.tile."
            )
        elif not tile and shrinking > SUSPECT_SHRINKING:
            self._say_once(
                f"Some images are shrunk over {SUSPECT_SHRINKING} times to fit the model, which loses small objects. "
                "If those matter, train the model on such images with input.tile."
            )
        if not tile and self.is_single_pass:
            return None
        return lay_grid(height, width, tile or max(height, width), sizes.tile_overlap)

    def _join(self, outputs: Iterator[Instances], grid: Grid) -> Instances:
        """Take all the passes over one image from the stream."""
        from fpn_det.progress import track  # slow to import, and most detectors never come here

        count = len(grid.tops) * len(grid.lefts)
        augmentations = self._augmentations
        tiles = (augmentations.merge(list(islice(outputs, len(augmentations)))) for _ in range(count))
        found = stitch(
            list(track(tiles, "Tiles", count) if count >= MANY_TILES else tiles), grid, augmentations.nms_iou
        )
        return replace(found, observation=None)

    def _one_class_each(self, found: Instances, lowest: NDArray[np.float32], is_tiled: bool) -> Instances:
        """This follows the thresholds, so that a detection which is dropped suppresses no other."""
        kept = nms(found.boxes, found.scores, np.zeros_like(found.labels), self._augmentations.nms_iou)
        if is_tiled:
            return found[kept]
        cap = self.model_settings.detect.max_detections
        if len(kept) > cap and lowest[found.labels[kept[cap]]] > 0:
            self._warn_of_cap()
        return found[kept[:cap]]

    def _warn_if_capped(self, found: Instances, lowest: NDArray[np.float32]) -> Instances:
        """Where even the weakest score of a full pass would be kept, the cap has cut off others that would."""
        if len(found) < self.network.cap:
            return found
        if self._wanted is not None and not self._wanted[found.labels].all():  # other classes have taken room
            is_cut = found.scores[-1] >= lowest.min()
        else:
            is_cut = found.scores[-1] >= lowest[lowest > 0].min(initial=np.inf)
        if is_cut:
            self._warn_of_cap()
        return found

    def _warn_of_cap(self) -> None:
        self._say_once(
            f"Some images reach the limit of {self.model_settings.detect.max_detections} detections, and may have more "
            "objects. Raise model.detect.max_detections."
        )

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message)


def _is_interactive() -> bool:
    """Other libraries may import IPython in a plain script, where it has no shell."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and ipython.get_ipython() is not None


def class_thresholds(threshold: Threshold, num_classes: int) -> NDArray[np.float32]:
    """Each class's lowest score to keep. A threshold of 1 keeps nothing, not even a score that was rounded up to 1."""
    given = np.asarray(threshold, np.float32)
    if given.shape not in ((), (num_classes,)) or not ((given >= 0) & (given <= 1)).all():
        raise UserError(
            f"threshold={threshold} is not a score. Give a number from 0 to 1, or one for each of the "
            f"{num_classes} classes."
        )
    return np.full(num_classes, np.where(given < 1, given, np.inf), np.float32)


def class_flags(names: Sequence[str], classes: Classes) -> NDArray[np.bool_]:
    """For each of the model's classes, whether it is among these names."""
    names = [names] if isinstance(names, str) else list(names)
    unknown = [name for name in names if name not in classes.names]
    if unknown or not names:
        fault = f"The model has no class {unknown[0]!r}" if unknown else "The list of classes is empty"
        known = ", ".join(map(repr, classes.names[:CLASSES_LISTED]))
        more = " and others" if len(classes) > CLASSES_LISTED else ""
        raise UserError(f"{fault}. For predict.classes, or `classes` in Python, choose among {known}{more}.")
    return np.array([name in names for name in classes.names])
