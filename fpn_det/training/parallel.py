"""Spreading a step over processes, so that it makes the update that one process would."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from fpn_det.distributed import world_size
from fpn_det.training.optimizer import BatchNorm

_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in recent torch
SYNC_BUFFERS = "forward_sync_buffers" if _RENAMED else "broadcast_buffers"


def parallelize(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    """Wrap a model in training mode. Its BatchNorm layers that train take their statistics over all processes."""
    on_gpu = device.type == "cuda"
    inner = model
    if any(isinstance(module, BatchNorm) and module.training for module in model.modules()):
        inner = _swap_norms(model) if on_gpu else _SharedStatistics(model)
    # The strides of a 1x1 kernel have two spellings for one layout, and DDP takes them for two layouts.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    options: dict[str, Any] = {SYNC_BUFFERS: False}  # they are frozen, or computed alike everywhere
    network = DistributedDataParallel(inner, gradient_as_bucket_view=True, **options)
    if not on_gpu and world_size() > 2:
        network.register_comm_hook(None, _average_in_float64)
    return network


def _swap_norms(model: nn.Module) -> nn.Module:
    from timm.layers import convert_sync_batchnorm

    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, BatchNorm) and child.training:
                setattr(parent, name, convert_sync_batchnorm(child))  # timm's keeps a layer's own activation
    return model


def _average_in_float64(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """In float32 the order of the sum would show, and DDP orders it differently in the first step after a resume."""
    gradients = bucket.buffer()
    summing = dist.all_reduce(gradients.double(), async_op=True).get_future()
    return summing.then(lambda done: gradients.copy_(done.value()[0] / world_size()))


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
    moments = torch.var_mean(x.float(), (0, 2, 3), correction=0) if count else [x.sum((0, 2, 3))] * 2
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
