"""A trained model with its preprocessing: images in, boxes in the images' own pixels out."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fpn_det.distributed import pick_device
from fpn_det.errors import UserError
from fpn_det.inference.sources import Pixels, Source, read_ahead, read_pixels
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.ops.resize import padded_shape, resize, resized_shape, stack_images
from fpn_det.records import Classes
from fpn_det.schema.model import InputSettings
from fpn_det.weights.checkpoint import Checkpoint, read_checkpoint

# What one pass through the model may hold. A CPU gains from batches only while the images are small.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 800 * 1344, 8 * 800 * 1344
BATCH_PROPOSALS, LARGEST_BATCH = 8000, 16
# Images wait for others of their shape, but only among this many batches' worth, which bounds memory.
WINDOW_BATCHES = 4


@dataclass(frozen=True, eq=False)
class Found:
    """The detections in one image, best first."""

    boxes: NDArray[np.float32]  # [N, 4] x1 y1 x2 y2 in the image's own pixels
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]  # indices into the detector's class names
    names: list[str]  # each detection's class name
    proposals: NDArray[np.float32] = field(repr=False)  # [P, 4] the RPN's boxes, from which the detections came

    def __len__(self) -> int:
        return len(self.scores)


class _Input(NamedTuple):
    pixels: Tensor  # resized, on the device
    height: int  # before resizing
    width: int

    @property
    def padded(self) -> tuple[int, int]:
        return padded_shape(*self.pixels.shape[:2])

    def restore(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """From the network's pixels to the image's. In this order, a box on the edge stays exactly on it."""
        own, resized = np.tile([self.width, self.height], 2), np.tile(self.pixels.shape[1::-1], 2)
        return (boxes * own / resized).astype(np.float32)


class Detector:
    def __init__(
        self, model: FasterRCNN, input_settings: InputSettings, classes: Classes, device: torch.device
    ) -> None:
        """Wrap a model that is already on `device`."""
        self.model = model.eval()
        self.input_settings = input_settings
        self.classes = classes
        self.device = device
        self.batch_pixels = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | None = None, fast: bool = True) -> "Detector":
        return cls.from_checkpoint(read_checkpoint(Path(path)), device, fast)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, device: str | None = None, fast: bool = True) -> "Detector":
        chosen = pick_device(device)
        model = checkpoint.build().to(chosen)
        if fast:
            from fpn_det.fast.accelerate import accelerate  # its compiler takes a while to import

            model = accelerate(model)
        return cls(model, checkpoint.input_settings, checkpoint.classes, chosen)

    def __call__(self, images: Iterable[Source] | Source, threshold: float = 0.0) -> list[Found]:
        """One result for each path, RGB uint8 array or PIL image. `threshold` is the lowest score to keep."""
        if not 0 <= threshold <= 1:
            raise UserError(f"threshold={threshold} is not a score. Give a number from 0 to 1.")
        if isinstance(images, str) or not isinstance(images, Iterable) or getattr(images, "ndim", 4) < 4:
            images = [images]  # type: ignore[list-item]
        return list(self.stream(images, threshold))

    def stream(self, images: Iterable[Source], threshold: float = 0.0) -> Iterator[Found]:
        """Results in the order of the images, in constant memory however many there are."""
        # On a CPU, decoding threads would only take cores from the model.
        decoded = map(read_pixels, images) if self.device.type == "cpu" else read_ahead(images, 2 * LARGEST_BATCH)
        for window in self._windows(map(self._prepare, decoded)):
            found: dict[int, Found] = {}
            for batch in self._batches(window):
                found.update(zip(batch, self._detect([window[i] for i in batch], threshold), strict=True))
            yield from (found[i] for i in range(len(window)))

    def _prepare(self, pixels: Pixels) -> _Input:
        height, width = pixels.shape[:2]
        shape = resized_shape(height, width, self.input_settings.inference_side, self.input_settings.max_side)
        return _Input(resize(torch.from_numpy(pixels).to(self.device), shape), height, width)

    def _windows(self, inputs: Iterable[_Input]) -> Iterator[list[_Input]]:
        window, held = [], Fraction()
        for item in inputs:
            window.append(item)
            held += Fraction(1, self._batch_size(*item.padded))
            if held >= WINDOW_BATCHES:
                yield window
                window, held = [], Fraction()
        yield window

    def _batches(self, window: list[_Input]) -> Iterator[list[int]]:
        """Only images of one padded shape share a batch: more padding than its own would move an image's boxes."""
        by_shape = defaultdict(list)
        for index, item in enumerate(window):
            by_shape[item.padded].append(index)
        for shape, indices in by_shape.items():
            size = self._batch_size(*shape)
            yield from (indices[start : start + size] for start in range(0, len(indices), size))

    def _batch_size(self, height: int, width: int) -> int:
        by_proposals = BATCH_PROPOSALS // self.model.rpn.settings.test_proposals
        return max(min(self.batch_pixels // (height * width), by_proposals, LARGEST_BATCH), 1)

    def _detect(self, batch: list[_Input], threshold: float) -> Iterator[Found]:
        outputs = self.model.propose_and_detect(stack_images([item.pixels for item in batch]))
        (regions, _, proposed), (boxes, scores, labels, valid) = ([x.cpu().numpy() for x in part] for part in outputs)
        for i, item in enumerate(batch):
            keep = valid[i] & (scores[i] >= threshold)
            names = [self.classes.names[label] for label in labels[i, keep]]
            proposals = item.restore(regions[i, proposed[i]])
            yield Found(item.restore(boxes[i, keep]), scores[i, keep], labels[i, keep], names, proposals)
