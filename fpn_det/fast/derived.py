"""What the kernels derive from a layer's weights, kept until those change."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

SAMPLED = 251  # values of each source that are watched


class _Stamp:
    """Tells whether a tensor is still what it was.

    torch counts the writes to a tensor, but not those through `.data`, which moving averages and pruning often use. On
    the CPU, where reading costs no wait, some values from all over the tensor are therefore compared as well.
    """

    def __init__(self, source: Tensor) -> None:
        self.version = source._version
        self.old = source.detach()  # holds the memory, so that no other tensor can come to have its address
        self.address = source.data_ptr()  # sharing it with other processes moves it, and frees what `sample` reads
        self.sample = np.zeros(0)
        is_dense = source.is_contiguous() or source.is_contiguous(memory_format=torch.channels_last)
        if source.is_cpu and is_dense and source.dtype in (torch.float32, torch.float64) and source.numel():
            count = min(source.numel(), SAMPLED)
            self.sample = self.old.as_strided([count], [source.numel() // count]).numpy()
        self.values = self.sample.tobytes()

    def fits(self, source: Tensor) -> bool:
        is_same = self.old.device == source.device and self.address == self.old.data_ptr() == source.data_ptr()
        return is_same and self.version == source._version and self.values == self.sample.tobytes()


# Kept beside the modules, so that copies and state dicts of a model hold none of it.
_derived: WeakKeyDictionary[nn.Module, tuple[list[_Stamp], dict[Hashable, Any]]] = WeakKeyDictionary()
_holders: list[list[Any]] = []


class Convolution(NamedTuple):
    """scale * conv2d(x, weight) + bias, with one scale, which has no gradient, for each output channel."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] | str = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    owner: nn.Module | None = None  # the layer that the weight belongs to, unless it was computed for this call

    @classmethod
    def of(cls, layer: nn.Conv2d, norm: Any = None) -> "Convolution":
        """A layer, and the frozen BatchNorm that follows it."""
        scale = None
        bias = None if layer.bias is None else uncached(layer.bias)
        if norm is not None:
            sources = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
            scale, shift = remember(norm, sources, None, norm.scale_and_shift)
            bias = shift if layer.bias is None else shift + layer.bias * scale
        return cls(layer.weight, bias, scale, layer.stride, layer.padding, layer.dilation, layer.groups, layer)

    @property
    def is_training(self) -> bool:
        return torch.is_grad_enabled() and self.weight.requires_grad

    def filters[T](self, key: Hashable, derive: Callable[[], T], keep: bool = True) -> T:
        """The weight in the form that a kernel reads. `key` tells the forms apart."""
        if self.owner is None:
            return derive()
        if self.is_training:
            forget(self.owner)
            return derive()
        sources = [self.weight] if self.scale is None else [self.weight, self.scale]
        return remember(self.owner, sources, key, derive, keep)


def forget(layer: nn.Module) -> None:
    """Drop what was derived from a layer that is training: fused optimisers do not mark the weights that they write."""
    _derived.pop(layer, None)


def uncached(parameter: Tensor) -> Tensor:
    """A view, which autocast does not cache: a cast kept from a pass without gradients would lose the next one's."""
    return parameter[:] if torch.is_grad_enabled() else parameter.detach()


def remember[T](
    owner: nn.Module, sources: Sequence[Tensor], key: Hashable, derive: Callable[[], T], keep: bool = True
) -> T:
    """`derive()`, computed again only once a source has been written to, moved or replaced."""
    if torch.compiler.is_compiling() or any(source.is_meta or source.is_inference() for source in sources):
        return derive()
    stamps, values = _derived.get(owner, ([], {}))
    if len(stamps) != len(sources) or not all(map(_Stamp.fits, stamps, sources)):
        stamps, values = _derived[owner] = list(map(_Stamp, sources)), {}
    if key not in values and not keep:
        return derive()
    if key not in values:
        with torch.inference_mode(False), torch.no_grad():  # what is kept may serve in training later
            values[key] = derive()
    for held in _holders:
        held.append(values[key])
    return values[key]


@contextmanager
def holding() -> Iterator[list[Any]]:
    """Collects each kept value that is used meanwhile. A CUDA graph has only its address, and must hold it."""
    held: list[Any] = []
    _holders.append(held)
    try:
        yield held
    finally:
        _holders.pop()
