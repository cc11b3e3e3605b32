"""One optimiser step."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.distributed import world_size
from fpn_det.schema.training import TrainSettings
from fpn_det.structures import Batch, to_device
from fpn_det.training.average import MovingAverage
from fpn_det.training.optimizer import Optimizer, on_cpu
from fpn_det.training.parallel import parallelize
from fpn_det.training.schedule import peak_rate

GRADIENT_NORM = "gradient_norm"


def pick_precision(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


class TrainStep:
    """Forward, backward, update and average, for a model that is on its device. It reads nothing back from it."""

    def __init__(self, model: nn.Module, train: TrainSettings, device: torch.device) -> None:
        self.model, self.train, self.device = model.train(), train, device
        self.parallel = parallelize(model, device) if world_size() > 1 else None
        self.optimizer = Optimizer(model, train.optim)
        self.weights = list(self.optimizer.weights.values())
        self.peak_rate = peak_rate(train.optim, train.batch_size)
        self.average = MovingAverage(model, train.ema_decay)
        self.precision = pick_precision(train.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == torch.float16)

    def __call__(self, batches: Sequence[Batch], lr_factor: float = 1.0) -> dict[str, Tensor]:
        """Take this process's share of a step's images. Returns the losses, whose mean over processes is the step's."""
        report: dict[str, Tensor] = {}
        for number, batch in enumerate(batches, 1):
            for name, loss in self._accumulate(batch, last=number == len(batches)).items():
                report[name] = report.get(name, 0) + loss
        report[GRADIENT_NORM] = self._update(self.peak_rate * lr_factor)
        return report

    def _accumulate(self, batch: Batch, last: bool) -> dict[str, Tensor]:
        share = len(batch.seeds) * world_size() / self.train.batch_size
        with self.parallel.no_sync() if self.parallel and not last else nullcontext():
            with torch.autocast(self.device.type, self.precision, enabled=self.precision != torch.float32):
                losses = (self.parallel or self.model)(to_device(batch, self.device))
            self.scaler.scale(share * torch.stack(list(losses.values())).sum()).backward()
        return {name: share * loss.detach() for name, loss in losses.items()}

    def _update(self, rate: float) -> Tensor:
        norm = self.optimizer.step(rate, self.train.optim.clip_norm, self.scaler)
        self.scaler.update()
        self.average.update()
        # An overflow is how the loss scaler finds its scale: it has skipped that update, and all is well.
        return norm.nan_to_num(0, 0) if self.scaler.is_enabled() else norm

    def inference_weights(self) -> dict[str, Tensor]:
        return on_cpu(self.model.state_dict() | self.average.averages)

    def state_dict(self) -> dict[str, Any]:
        """What `inference_weights` leaves out."""
        return {
            "weights": on_cpu(self.average.current),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, inference_weights: dict[str, Tensor], state: dict[str, Any], step: int) -> None:
        self.model.load_state_dict(inference_weights | state["weights"])
        for name, average in self.average.averages.items():
            average.copy_(inference_weights[name])
        self.average.updates = step
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
