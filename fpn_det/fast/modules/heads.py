"""Fast forms of the neck, the heads and their box operations. Each overrides its plain class and adds no state."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from fpn_det.fast.derived import forget
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.guard import can_bypass, restates
from fpn_det.fast.layout import MULTIPLE
from fpn_det.fast.modules.layers import conv, is_plain_conv, linear
from fpn_det.fast.taps import Taps, by_level, level_shapes
from fpn_det.models.dense import DenseOutputs
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.models.fpn import FPN
from fpn_det.models.rpn import RPNHead
from fpn_det.ops.boxes import full_precision, take
from fpn_det.ops.matching import Matcher
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.structures import Batch, Targets


class SharedPyramid(FasterRCNN):
    """The RPN and each RoI head read a few pixels of the same large maps, so they can fill one gradient."""

    def losses(self, pyramid: list[Tensor], batch: Batch) -> dict[str, Tensor]:
        return super().losses([kernels_for(features).share(features) for features in pyramid], batch)


class FastFPN(FPN):
    @restates("enlarge")
    def merge(self, level: int, bottom_up: Tensor, coarser: Tensor) -> Tensor:
        size = bottom_up.shape[2:]
        doubles = self.upsample == "nearest" and list(size) == [2 * side for side in coarser.shape[2:]]
        top_down = coarser if doubles else self.enlarge(coarser, size)
        return conv(bottom_up, self.laterals[level], addend=top_down)


def _has_plain_siblings(head: RPNHead) -> bool:
    return is_plain_conv(head.objectness, 1) and is_plain_conv(head.deltas, 1)


def _has_plain_layers(head: RPNHead) -> bool:
    """Also, nothing looks at the head's dense output, which the sparse pass leaves without a gradient."""
    return can_bypass(head) and _has_plain_siblings(head) and all(is_plain_conv(layer, 3) for layer in head.convs)


class SparseRPNHead(RPNHead):
    """The loss reads a few hundred anchors of a quarter of a million, so only those take part in the backward pass."""

    @restates("forward", "guess", "hidden", "read_out", only_if=_has_plain_layers)
    def with_sample(self, pyramid: Sequence[Tensor], index: Tensor) -> tuple[DenseOutputs, DenseOutputs]:
        with torch.no_grad():
            outputs = self(pyramid)
        shapes = self.objectness.out_channels
        hidden, inside = _patches(pyramid, index // shapes, reach=len(self.convs))
        for layer in self.convs:
            forget(layer)
            weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
            bias = layer.bias
            if hidden.shape[2] == 3:
                hidden = linear(hidden.flatten(2), weight, bias, relu=True)
            else:  # the next layer sees zeros outside the map, as its padding would give
                windows = hidden.unfold(2, 3, 1).unfold(3, 3, 1).movedim(4, -1)
                inside = inside[..., 1:-1, 1:-1]
                hidden = linear(windows.flatten(4), weight, bias, relu=True) * inside[..., None]
        # Each sample is now an image of one pixel, of whose anchors one is wanted.
        at_position = self.read_out(hidden.flatten(0, 1)[..., None, None])
        shape = (index % shapes).view(-1, 1)
        return outputs, DenseOutputs(*(take(part, shape)[:, 0].unflatten(0, index.shape) for part in at_position))

    @restates()
    def hidden(self, features: Tensor) -> Tensor:
        for layer in self.convs:
            features = conv(features, layer, relu=True)
        return features

    @restates(only_if=_has_plain_siblings)
    def read_out(self, hidden: Tensor) -> DenseOutputs:
        """Both siblings in one pass over the hidden map."""
        siblings = (self.objectness, self.deltas)
        shapes = self.objectness.out_channels
        weight, bias = (torch.cat([getattr(layer, name) for layer in siblings]) for name in ("weight", "bias"))
        spare = -len(bias) % MULTIPLE
        weight = F.pad(weight.flatten(1), (0, 0, 0, spare))
        bias = F.pad(bias, (0, spare))
        both = full_precision(linear(hidden.permute(0, 2, 3, 1), weight, bias))
        return DenseOutputs(both[..., :shapes].flatten(1), both[..., shapes : 5 * shapes].reshape(len(hidden), -1, 4))


def _patches(pyramid: Sequence[Tensor], position: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """The pixels within `reach` of [B, S] positions, which are counted through the levels.

    Returns [B, S, n, n, C] values, zero outside the map, and which of the [B, S, n, n] are inside.
    """
    starts = [0, *accumulate(features.shape[2] * features.shape[3] for features in pyramid)]
    level = torch.stack([position >= start for start in starts[1:]]).sum(0)
    height, width = level_shapes(pyramid, level)
    place = position - by_level(starts, level)
    dtype = torch.promote_types(pyramid[0].dtype, torch.float32)

    def around(centre: Tensor, length: Tensor) -> Taps:
        wanted = centre[..., None, None] + torch.arange(-reach, reach + 1, device=centre.device)[:, None]
        index = torch.minimum(wanted.clamp(min=0), length[..., None, None] - 1)
        return Taps(index, (index == wanted).to(dtype))

    rows = around(place // width, height)
    columns = around(place % width, width)
    return kernels_for(pyramid[0]).sum_taps(pyramid, level, rows, columns), rows.weight * columns.weight.mT > 0


class FastRoIAlign(PyramidRoIAlign):
    """Bilinear sampling is separable, so a few taps along each axis describe a whole RoI."""

    @restates(only_if=lambda pool: pool.sampling_ratio > 0)
    def forward(self, pyramid: Sequence[Tensor], boxes: Tensor) -> Tensor:
        level = (self.levels(pyramid, boxes) - self.finest).clamp(0, len(pyramid) - 1)  # even for a box of NaN
        k = level + self.finest
        height, width = level_shapes(pyramid, level)
        x1, y1, x2, y2 = (boxes / (1 << k)[..., None] - (0.5 if self.aligned else 0)).unbind(-1)
        rows, columns = self._taps(y1, y2, height), self._taps(x1, x2, width)
        return kernels_for(pyramid[0]).sum_taps(pyramid, level, rows, columns)

    def _taps(self, start: Tensor, end: Tensor, length: Tensor) -> Taps:
        extent = end - start if self.aligned else (end - start).clamp(min=1)
        count = self.size * self.sampling_ratio
        length = length[..., None]
        steps = torch.arange(count, device=start.device, dtype=start.dtype) + 0.5
        points = start[..., None] + steps * (extent / count)[..., None]
        # As in the library: a point up to one pixel outside reads the border, and one further out reads zero.
        share = ((points >= -1) & (points <= length)).to(points.dtype) / self.sampling_ratio
        points = torch.minimum(points.nan_to_num().clamp(min=0), length - 1)
        low = points.long()
        index = torch.stack([low, torch.minimum(low + 1, length - 1)], -1)
        weight = torch.stack([(1 - (points - low)) * share, (points - low) * share], -1)
        return Taps(*(part.view(*start.shape, self.size, -1) for part in (index, weight)))


class FastMatcher(Matcher):
    @restates()
    def overlaps(self, boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        return kernels_for(boxes, always_float32=True).overlaps(self, boxes, targets)


class FastNMS(NMS):
    @restates()
    def survivors(self, boxes: Tensor, groups: Tensor, order: Tensor, counts: Tensor, cap: int) -> Tensor:
        return kernels_for(boxes, always_float32=True).survivors(self, boxes, groups, order, counts, cap)
