"""A torch model with its resizing and batching."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from fractions import Fraction
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fpn_det.distributed import pick_device
from fpn_det.errors import UserError
from fpn_det.fast.accelerate import accelerate, is_accelerated
from fpn_det.fast.cpu.support import in_bfloat16
from fpn_det.fast.precision import has_bfloat16_kernels
from fpn_det.inference.detector import NetworkInput
from fpn_det.inference.instances import Instances
from fpn_det.inference.runtimes.forks import avoid_lost_threads
from fpn_det.inference.runtimes.gpu_pass import GpuPass, Observer, Output
from fpn_det.models.detector import PyramidDetector
from fpn_det.ops.resize import padded_shape, resize, resized_shape, stack_images
from fpn_det.schema import InferencePrecision
from fpn_det.schema.input import InputSettings
from fpn_det.structures import Detections
from fpn_det.weights.checkpoint import Checkpoint

# What one pass through the model may hold. A CPU gains from batches only while the images are small.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 800 * 1344, 8 * 800 * 1344
BATCH_PROPOSALS, LARGEST_BATCH = 8000, 16
SCORES_PER_PIXEL = 16  # RetinaNet has 15 for COCO's classes. With more, a pass holds fewer pixels
# Images wait for others of their shape, but only among this many batches' worth, which bounds memory.
WINDOW_BATCHES = 4
WINDOW_PIXELS = 2**27  # before resizing: the caller may be holding the originals, to draw on


class ResizedImage(NamedTuple):
    pixels: Tensor  # on the device
    height: int  # before resizing
    width: int

    @property
    def padded(self) -> tuple[int, int]:
        return padded_shape(*self.pixels.shape[:2])


class ClassFilter(nn.Module):
    """Drops the other classes' candidates before the model's selection, so that they take no room under its cap."""

    wanted: Tensor

    def __init__(self, select: nn.Module, wanted: Tensor) -> None:
        super().__init__()
        self.select = select
        self.register_buffer("wanted", wanted, persistent=False)

    def forward(self, candidates: Detections) -> Detections:
        return self.select(candidates._replace(valid=candidates.valid & self.wanted[candidates.labels]))


class TorchNetwork:
    def __init__(
        self,
        model: PyramidDetector,
        input_settings: InputSettings,
        device: torch.device,
        num_classes: int,
        cap: int,
        precision: InferencePrecision = "auto",
    ) -> None:
        """Wrap a model that is already on `device`."""
        if precision not in get_args(InferencePrecision):
            raise UserError(f"precision is {precision!r}. Give one of: {', '.join(get_args(InferencePrecision))}.")
        self._model = model.eval()
        self.input_settings = input_settings
        self.device = device
        self.precision = precision
        half = precision != "float32"
        self._gpu = GpuPass(model, device, half) if device.type == "cuda" and is_accelerated(model) else None
        # Not by default, so that a checkpoint gives the detections of its export, and of the library it came from.
        self._rounds = precision == "bfloat16" and has_bfloat16_kernels(model, device)
        self.observer: Observer | None = None  # what it sees of an image becomes that result's `observation`
        self.cap = cap
        self.reads_ahead = device.type != "cpu"
        self.batch_pixels = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
        self.num_classes = num_classes
        self.batch_pixels = int(self.batch_pixels / max(model.scores_per_pixel / SCORES_PER_PIXEL, 1))

    @property
    def model(self) -> PyramidDetector:
        if self._gpu:
            self._gpu.watch_model()
        return self._model

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        device: str | None,
        fast: bool,
        wanted: NDArray[np.bool_] | None = None,
        precision: InferencePrecision = "auto",
    ) -> "TorchNetwork":
        chosen = pick_device(device)
        with torch.random.fork_rng([]):  # building a model draws from the caller's generator
            model = checkpoint.build().to(chosen)
        if fast:
            model = accelerate(model)
        if wanted is not None:
            model.add_module("select", ClassFilter(model.select, torch.tensor(wanted, device=chosen)))
        cap = checkpoint.model_settings.detect.max_detections
        return cls(model, checkpoint.input_settings, chosen, len(checkpoint.classes), cap, precision)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._model, self.input_settings, self.device, self.num_classes, self.cap, self.precision
        return _restored, (pickle.dumps(arguments),)

    def run(self, inputs: Iterable[NetworkInput]) -> Iterator[Instances]:
        avoid_lost_threads()
        for window in self._windows(map(self.prepare, inputs)):
            found: dict[int, Instances] = {}
            # A GPU works on the later batches while the host unpacks the earlier ones.
            for batch, finish in [(batch, self._start([window[i] for i in batch])) for batch in self._batches(window)]:
                found.update(zip(batch, _per_image([window[i] for i in batch], finish()), strict=True))
            yield from (found[i] for i in range(len(window)))

    def prepare(self, image: NetworkInput) -> ResizedImage:
        sizes = self.input_settings
        height, width, _ = image.pixels.shape
        max_side = sizes.max_side * image.side // sizes.inference_side  # or a wide image would have one size only
        shape = resized_shape(height, width, image.side, max_side, sizes.rounding)
        # NumPy's large temporaries are used again. Torch's are aligned, and would leave holes of gigabytes in the heap.
        dtype = np.float32 if self.device.type == "cpu" else np.uint8
        pixels = torch.from_numpy(np.require(image.pixels, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))
        if self.device.type == "cuda":
            pixels = pixels.pin_memory().to(self.device, non_blocking=True)
        return ResizedImage(resize(pixels, shape, sizes.antialias), height, width)

    def _windows(self, inputs: Iterable[ResizedImage]) -> Iterator[list[ResizedImage]]:
        window = []
        batches = Fraction()
        pixels = 0
        for item in inputs:
            window.append(item)
            batches += Fraction(1, self._batch_size(*item.padded))
            pixels += item.height * item.width
            if batches >= WINDOW_BATCHES or pixels >= WINDOW_PIXELS:
                yield window
                window = []
                batches = Fraction()
                pixels = 0
        yield window

    def _batches(self, window: list[ResizedImage]) -> Iterator[list[int]]:
        """Only images of one padded shape share a batch: more padding than its own would move an image's boxes."""
        by_shape = defaultdict(list)
        for index, item in enumerate(window):
            by_shape[item.padded].append(index)
        for shape, indices in by_shape.items():
            size = self._batch_size(*shape)
            yield from (indices[start : start + size] for start in range(0, len(indices), size))

    def _batch_size(self, height: int, width: int) -> int:
        by_proposals = BATCH_PROPOSALS // max(self._model.rois_per_image, 1)
        return max(min(self.batch_pixels // (height * width), by_proposals, LARGEST_BATCH), 1)

    def _start(self, batch: list[ResizedImage]) -> Callable[[], Output]:
        pixels = [item.pixels for item in batch]
        if self._gpu:
            return self._gpu.start(stack_images(pixels), self.observer)
        observer = self.observer

        def finish() -> Output:
            images = stack_images(pixels)
            with in_bfloat16() if self._rounds else nullcontext():
                return observer(self._model, images) if observer else (*self._model.propose_and_detect(images), None)

        return finish


def _restored(pickled: bytes) -> TorchNetwork:
    """The model travels as bytes, so that nothing of torch runs before this, and no memory is shared."""
    avoid_lost_threads()
    return TorchNetwork(*pickle.loads(pickled))


def _per_image(batch: list[ResizedImage], output: Output) -> Iterator[Instances]:
    """From the model's padded batch to each image's detections in its own pixels."""
    proposals, detections, observations = output
    columns = {name: _to_numpy(part) for name, part in detections._asdict().items() if part is not None}
    valid = columns.pop("valid")
    if "masks" in columns:
        columns["maps"] = columns.pop("masks")
    regions = _to_numpy(proposals.boxes)
    is_proposed = _to_numpy(proposals.valid)
    for i, item in enumerate(batch):
        own: dict[str, Any] = {name: column[i, valid[i]] for name, column in columns.items()}
        found = Instances(
            **own,
            size=(item.pixels.shape[0], item.pixels.shape[1]),
            proposals=regions[i, is_proposed[i]],
            observation=observations[i] if observations else None,
        )
        yield found.resized(item.height, item.width)


def _to_numpy(tensor: Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
