"""A convolution or linear layer with what follows it, as one call: frozen BatchNorm, a residual and ReLU."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.fast.cpu.convolution import Pointwise, choose, prepare
from fpn_det.fast.cpu.convolve import Convolve
from fpn_det.fast.cpu.matmul import matmul
from fpn_det.fast.cpu.pool import has_room
from fpn_det.fast.cpu.simd import MULTIPLE
from fpn_det.fast.cpu.support import kernels_suit
from fpn_det.models.layers import FrozenBatchNorm2d

T = TypeVar("T")

# Kept beside the modules, so that copies and state dicts of a model hold none of it.
_derived: WeakKeyDictionary[nn.Module, tuple[list[tuple[int, Tensor]], dict[Hashable, Any]]] = WeakKeyDictionary()


def conv(
    x: Tensor, layer: nn.Conv2d, norm: nn.Module | None = None, addend: Tensor | None = None, relu: bool = False
) -> Tensor:
    """relu(norm(layer(x)) + addend). An addend of half the height and width is doubled, by repeating its pixels."""
    if norm is not None and type(norm) is not FrozenBatchNorm2d:
        return _finish(norm(conv(x, layer)), addend, relu)
    scale, bias = _affine(layer, norm)
    training = torch.is_grad_enabled() and layer.weight.requires_grad
    algorithm = choose(layer, x.shape, training) if kernels_suit(x) else None

    def derive() -> Tensor:
        if algorithm is not None:
            return prepare(algorithm, layer.weight)
        return _uncached(layer.weight) if scale is None else layer.weight * scale.view(-1, 1, 1, 1)

    if training:
        forget(layer)
        filters = derive()
    else:
        worth_keeping = algorithm is None or has_room()
        filters = _remember(
            layer, [layer.weight] if scale is None else [layer.weight, scale], algorithm, derive, worth_keeping
        )
    if algorithm is not None:
        return Convolve.apply(x, layer.weight, bias, addend, scale, relu, algorithm, filters)
    return _finish(F.conv2d(x, filters, bias, layer.stride, layer.padding, layer.dilation, layer.groups), addend, relu)


def conv_relu(x: Tensor, layer: Any) -> Tensor:
    """Of a layer from `models.layers.convolution`."""
    return conv(x, layer, getattr(layer, "norm", None), relu=True)


def widened_conv(x: Tensor, layer: nn.Conv2d) -> Tensor:
    """layer(x), with outputs of zero added where the kernels cannot take the layer's own number."""
    spare = -layer.out_channels % MULTIPLE
    wider = copy(layer)
    wider.out_channels += spare
    training = torch.is_grad_enabled() and layer.weight.requires_grad
    if not (spare and kernels_suit(x) and (algorithm := choose(wider, x.shape, training))):
        return conv(x, layer)
    weight = F.pad(layer.weight, (0,) * 7 + (spare,))
    bias = None if layer.bias is None else F.pad(layer.bias, (0, spare))
    return Convolve.apply(x, weight, bias, None, None, False, algorithm, prepare(algorithm, weight))[:, :-spare]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """relu(x @ weight.T + bias)"""
    outputs, inputs = weight.shape
    if not kernels_suit(x) or outputs % MULTIPLE or inputs % MULTIPLE:
        return _finish(F.linear(x, weight, bias), None, relu)
    rows, weight = x.reshape(-1, inputs, 1, 1), weight[..., None, None]
    y = Convolve.apply(rows, weight, bias, None, None, relu, Pointwise(), prepare(Pointwise(), weight))
    return y.view(*x.shape[:-1], outputs)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for two matrices or two batches of them, without gradients."""
    if kernels_suit(left) and all(
        1 in part.stride()[-2:] and part.shape[-2] % MULTIPLE == part.shape[-1] % MULTIPLE == 0
        for part in (left, right)
    ):
        return matmul(left, right)
    return left @ right


def forget(layer: nn.Module) -> None:
    """Drop what was derived from a layer that is training: fused optimisers do not mark the weights that they write."""
    _derived.pop(layer, None)


def _affine(layer: nn.Conv2d, norm: Any) -> tuple[Tensor | None, Tensor | None]:
    """Frozen BatchNorm as a scale of each output channel, and the bias that results."""
    if norm is None:
        return None, None if layer.bias is None else _uncached(layer.bias)
    sources = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
    scale, shift = _remember(norm, sources, None, norm.scale_and_shift)
    return scale, shift if layer.bias is None else shift + layer.bias * scale


def _uncached(parameter: Tensor) -> Tensor:
    """A view, which autocast does not cache: a cast kept from a pass without gradients would lose the next one's."""
    return parameter[:] if torch.is_grad_enabled() else parameter.detach()


def _finish(y: Tensor, addend: Tensor | None, relu: bool) -> Tensor:
    if addend is not None:
        y = y.add_(addend if addend.shape == y.shape else F.interpolate(addend, y.shape[2:]))
    return y.relu_() if relu else y


def _remember(
    owner: nn.Module, sources: Sequence[Tensor], key: Hashable, derive: Callable[[], T], keep: bool = True
) -> T:
    """`derive()`, computed again only once a source has been written to, moved or replaced."""
    if torch.compiler.is_compiling() or any(source.is_meta or source.is_inference() for source in sources):
        return derive()
    stamps, values = _derived.get(owner, ([], {}))
    if len(stamps) != len(sources) or not all(
        version == source._version and old.device == source.device and old.data_ptr() == source.data_ptr()
        for (version, old), source in zip(stamps, sources, strict=True)
    ):
        # The stamp holds the old memory, so that no other tensor can come to have its address.
        stamps, values = _derived[owner] = [(source._version, source.detach()) for source in sources], {}
    if key not in values and not keep:
        return derive()
    if key not in values:
        with torch.inference_mode(False), torch.no_grad():  # what is kept may serve in training later
            values[key] = derive()
    return values[key]
