"""A model's pass over a batch on a GPU: in float16, as a CUDA graph, and without holding the host up."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fpn_det.fast.gpu.capture import can_capture, obstacle
from fpn_det.fast.gpu.graphs import Graphs, with_fallback
from fpn_det.models.detector import PyramidDetector
from fpn_det.ops.nms import NMS
from fpn_det.structures import Detections, Images, Proposals, map_tensors

log = logging.getLogger(__name__)

Output = tuple[Proposals, Detections, Sequence[Any] | None]
# Runs the model in place of `propose_and_detect`, and adds whatever it saw of each image on the way.
Observer = Callable[[PyramidDetector, Images], Output]


class GpuPass:
    def __init__(self, model: PyramidDetector, device: torch.device, half: bool = True) -> None:
        self.model = model
        self.device = device
        self.half = half
        self.graphs: Graphs[Any] = Graphs(device, can_capture(model, device, torch.float16 if half else torch.float32))
        self.nms = [module for module in model.modules() if isinstance(module, NMS)]
        self.lock = threading.Lock()
        self.stamp: list[Any] | None = None  # of the model that the graphs were captured from, once others can reach it

    def watch_model(self) -> None:
        """From now on, look for changes to the model before every pass."""
        self.stamp = self.stamp or []

    def start(self, images: Images, observer: Observer | None = None) -> Callable[[], Output]:
        """Queue the work. Returns a function that waits for its result, which is on the CPU."""
        with self.lock:
            half = self.half
            (proposals, found, observations), finite = with_fallback(partial(self._run, images, observer))
        fetched = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True), (proposals, found, finite))
        done = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None

        def finish() -> Output:
            if done:
                done.synchronize()
            if fetched[2] or not half:
                return fetched[0], fetched[1], observations
            self._leave_float16()
            return self.start(images, observer)()

        return finish

    def _run(self, images: Images, observer: Observer | None) -> tuple[Output, Tensor]:
        if observer or not self._graphs_hold():
            return self._checked(images, observer)
        return self.graphs(self._checked, images)

    def _checked(self, images: Images, observer: Observer | None = None) -> tuple[Output, Tensor]:
        """The result, and whether nothing overflowed. NMS would drop a box that is not a number without a word."""
        sums: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(self.device.type, torch.float16, self.half, cache_enabled=False))
            for nms in self.nms:
                hook = nms.register_forward_pre_hook(lambda _, given: sums.extend([given[0].sum(), given[1].sum()]))
                stack.enter_context(hook)
            result = observer(self.model, images) if observer else (*self.model.propose_and_detect(images), None)
        if result[1].masks is not None:
            sums.append(result[1].masks.sum())
        return result, torch.stack(sums).isfinite().all()

    def _graphs_hold(self) -> bool:
        """A graph knows nothing of new weights, layers, settings or hooks."""
        if self.stamp is None or not self.graphs.enabled:
            return True
        modules = list(self.model.modules())
        tensors = chain.from_iterable(chain(own._parameters.values(), own._buffers.values()) for own in modules)
        stamp: list[Any] = [(own.data_ptr(), own.is_inference() or own._version) for own in tensors if own is not None]
        stamp += [(id(own), own.training, repr(vars(own).get("settings")), vars(own).get("iou")) for own in modules]
        if stamp != self.stamp:
            self.stamp = stamp
            self.graphs.clear()
        return not obstacle(self.model)

    def _leave_float16(self) -> None:
        with self.lock:
            if self.half:
                log.warning("This model's values are too large for float16, so it runs in float32, which is slower.")
                self.half = False
                self.graphs = Graphs(self.device, can_capture(self.model, self.device, torch.float32))
