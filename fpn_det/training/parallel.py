"""BatchNorm over several processes, so that they make the update that one process would."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fpn_det.ops.boxes import full_precision
from fpn_det.training.optim.optimizer import BatchNorm


def with_shared_statistics(model: nn.Module, device: torch.device) -> nn.Module:
    """A model in training mode, whose BatchNorm layers that train take their statistics over all processes."""
    if not any(isinstance(module, BatchNorm) and module.training for module in model.modules()):
        return model
    return _swap_norms(model) if device.type == "cuda" else _SharedStatistics(model)


def _swap_norms(model: nn.Module) -> nn.Module:
    from timm.layers import convert_sync_batchnorm

    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, BatchNorm) and child.training:
                setattr(parent, name, convert_sync_batchnorm(child))  # timm's keeps a layer's own activation
    return model


class _SharedStatistics(nn.Module):
    """SyncBatchNorm for CPUs, where torch has none."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        with _SharingMode():
            return self.model(*inputs)


class _SharingMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shared = func is F.batch_norm and kwargs["training"]
        return (_shared_batch_norm if shared else func)(*args, **kwargs or {})


def _shared_batch_norm(
    x: Tensor,
    means: Tensor,
    variances: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    count = x.numel() // x.shape[1]
    # A mask head may have no rows here, or anywhere. It must still join the sum, in both directions.
    moments = torch.var_mean(full_precision(x), (0, 2, 3), correction=0) if count else [x.sum((0, 2, 3))] * 2
    variance, mean = (moment.double() for moment in moments)
    total, first, second = _Sum.apply(count * torch.stack([torch.ones_like(mean), mean, variance + mean**2]))
    mean = first / total.clamp(min=1)
    variance = second / total.clamp(min=1) - mean**2
    if total[0] > 1:
        with torch.no_grad():
            means.lerp_(mean.to(means), momentum)
            variances.lerp_((variance * total / (total - 1)).to(variances), momentum)
    scale = weight * (variance + eps).rsqrt()
    return torch.addcmul((bias - mean * scale).to(x)[:, None, None], x, scale.to(x)[:, None, None])


class _Sum(torch.autograd.Function):
    """The sum over all processes. Its gradient is the sum of theirs."""

    @staticmethod
    def forward(_: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    backward = forward  # type: ignore[assignment]
