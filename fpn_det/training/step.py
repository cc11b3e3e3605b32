"""One optimiser step."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.distributed import world_size
from fpn_det.fast.accelerate import is_accelerated
from fpn_det.fast.cpu.support import in_bfloat16
from fpn_det.fast.gpu import support as gpu
from fpn_det.fast.gpu.capture import can_capture, pools_by_torchvision, repeatable, with_room
from fpn_det.fast.gpu.graphs import Graphs, with_fallback
from fpn_det.fast.precision import computing_in, has_bfloat16_kernels, pick_precision
from fpn_det.schema.training import TrainSettings
from fpn_det.structures import Batch
from fpn_det.training.gradients import FlatGradients, Gradients
from fpn_det.training.optim.ema import MovingAverage
from fpn_det.training.optim.optimizer import Optimizer, on_cpu
from fpn_det.training.optim.scaler import LossScaler
from fpn_det.training.optim.schedule import peak_rate
from fpn_det.training.parallel import with_shared_statistics
from fpn_det.training.prefetch import Prefetch

GRADIENT_NORM = "gradient_norm"
CPU_BFLOAT16 = "cpu_bfloat16"  # in a checkpoint: whether the last step was on the CPU's bfloat16 kernels


class TrainStep:
    """Forward, backward, update and average, for a model that is on its device. It reads nothing back from it.

    On a GPU each forward and backward pass is a CUDA graph, and so is the update.
    """

    def __init__(self, model: nn.Module, train: TrainSettings, device: torch.device) -> None:
        self.model = model.train()
        self.train = train
        self.device = device
        self.network = with_shared_statistics(model, device) if world_size() > 1 else model
        self.optimizer = Optimizer(model, train.optim)
        self.weights = list(self.optimizer.weights.values())
        self.peak_rate = peak_rate(train.optim, train.batch_size)
        self.average = MovingAverage(model, train.ema_decay)
        self.bfloat16_kernels = has_bfloat16_kernels(model, device)
        self.precision = pick_precision(train.precision, device, self.bfloat16_kernels)
        self.scaler = LossScaler(device) if self.precision == torch.float16 else None

        on_gpu = gpu.runs_on(device)
        captures = can_capture(model, device, self.precision)
        self.gradients = (FlatGradients if on_gpu or world_size() > 1 else Gradients)(self.weights)
        self.prefetch = Prefetch(device) if device.type == "cuda" else list
        self.pads = on_gpu and is_accelerated(model) and gpu.verdict_on(device, self.precision).kernels
        self.repeats = on_gpu and not pools_by_torchvision(model)
        self.pass_graphs: Graphs[dict[str, Tensor]] = Graphs(device, captures)
        self.update_graph: Graphs[Tensor] = Graphs(device, captures)

    def __call__(self, batches: Sequence[Batch], lr_factor: float = 1.0) -> dict[str, Tensor]:
        """Take this process's share of a step's images. Returns the losses, whose mean over processes is the step's."""
        with repeatable() if self.repeats else nullcontext():
            report = with_fallback(lambda: self._accumulate(batches))
            self.gradients.all_reduce()
            report[GRADIENT_NORM] = self._update(self.peak_rate * lr_factor)
        return report

    def _accumulate(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        report: dict[str, Tensor] = {}
        try:
            for batch in self.prefetch(batches):
                for name, loss in self.pass_graphs(self._pass, with_room(batch) if self.pads else batch).items():
                    report[name] = report[name] + loss if name in report else loss
        except Exception:
            self.gradients.clear()  # so that the step can start again
            raise
        return report

    @property
    def _rounds(self) -> bool:
        return self.bfloat16_kernels and self.precision == torch.bfloat16

    def _pass(self, batch: Batch) -> dict[str, Tensor]:
        with computing_in(self.precision, self.device, self.bfloat16_kernels):
            losses = self.network(batch)
        values = torch.stack(list(losses.values())) * (len(batch.seeds) / self.train.batch_size)
        # `torch.utils.checkpoint` restores autocast for the layers that it runs again, but knows nothing of ours.
        with in_bfloat16() if self._rounds else nullcontext():
            self.gradients.backward(values.sum() * self.scaler.scale if self.scaler else values.sum())
        return dict(zip(losses, values.detach() * world_size(), strict=True))

    def _update(self, lr: float) -> Tensor:
        # What changes from step to step comes as tensors, or it would be a constant of the graph.
        dtype = torch.float64 if self.device.type == "cpu" else torch.float32
        numbers = (torch.full((), value, dtype=dtype, device=self.device) for value in (lr, self.average.advance()))
        norm = self.update_graph(self._apply, *numbers)
        # Neither a graph nor a fused kernel marks what it changes, and the fast path would go on using its copies.
        torch.autograd.graph.increment_version(self.weights)
        self.gradients.clear()
        return norm

    def _apply(self, lr: Tensor, average_weight: Tensor) -> Tensor:
        norm = self.optimizer.step(lr, self.train.optim.clip_norm, self.scaler.scale if self.scaler else None)
        self.average.update(average_weight)
        if not self.scaler:
            return norm
        # An overflow is how the loss scaler finds its scale: that update was skipped, and all is well.
        self.scaler.update(~norm.isfinite())
        return norm.nan_to_num(0, 0)

    def inference_weights(self) -> dict[str, Tensor]:
        return on_cpu(self.model.state_dict() | self.average.averages)

    def state_dict(self) -> dict[str, Any]:
        """What `inference_weights` leaves out."""
        return {
            "weights": on_cpu(self.average.current),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else {},
            CPU_BFLOAT16: self._rounds,
        }

    def load_state_dict(self, inference_weights: dict[str, Tensor], state: dict[str, Any], step: int) -> None:
        self.pass_graphs.clear()  # they hold what was derived from the frozen weights
        self.model.load_state_dict(inference_weights | state["weights"])
        for name, average in self.average.averages.items():
            average.copy_(inference_weights[name])
        self.average.updates = step
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.train.precision == "auto" and self.bfloat16_kernels:  # whatever `auto` means for a new run by now
            self.precision = torch.bfloat16 if state.get(CPU_BFLOAT16) else torch.float32
