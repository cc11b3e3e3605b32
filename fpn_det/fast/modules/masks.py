"""Fast forms of the mask branch."""

from typing import cast

import torch
from torch import Tensor, nn

from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.guard import can_bypass, is_unedited, restates
from fpn_det.fast.modules.heads import SharedPyramid
from fpn_det.fast.modules.layers import conv, is_plain_conv, linear
from fpn_det.models.losses import mask_loss
from fpn_det.models.mask_head import MaskHead
from fpn_det.models.mask_rcnn import MaskRCNN
from fpn_det.models.roi_head import Regions
from fpn_det.ops.boxes import full_precision
from fpn_det.structures import Detections, Masks


class FastMaskRCNN(SharedPyramid, MaskRCNN):
    """On a GPU the head takes a fixed number of RoIs, padding included, so that the host need not count them."""

    @restates("mask_logits")
    def mask_branch_loss(self, maps: list[Tensor], regions: Regions, masks: Masks, sizes: Tensor) -> Tensor:
        if not self._has_fixed_shapes(maps):
            return super().mask_branch_loss(maps, regions, masks, sizes)
        settings = self.roi_head.settings
        most = max(int(settings.samples * settings.positive_fraction), 1)  # positives come first
        boxes, labels, target, used = (
            part[:, :most] for part in (regions.boxes, regions.labels, regions.sample.target, self.used(regions, masks))
        )
        logits = self._all_logits(maps, boxes, labels)
        image = torch.arange(len(target), device=target.device)[:, None].expand_as(target)
        owners = torch.stack([image, target], 2).flatten(0, 1)
        rois = (boxes * used[..., None]).flatten(0, 1)  # an empty one takes no time to crop
        wanted = kernels_for(rois).crop_masks(masks, sizes, owners, rois, logits.shape[-1], self.mask_pool.aligned)
        return mask_loss(logits, wanted, used.flatten())

    @restates("mask_logits")
    def masks_of(self, maps: list[Tensor], found: Detections) -> Tensor:
        if not self._has_fixed_shapes(maps):
            return super().masks_of(maps, found)
        masks = self._all_logits(maps, found.boxes, found.labels).sigmoid().unflatten(0, found.valid.shape)
        return torch.where(found.valid[..., None, None], masks, 0)

    def _all_logits(self, maps: list[Tensor], boxes: Tensor, labels: Tensor) -> Tensor:
        step = max(kernels_for(boxes).masks_at_once // len(boxes), 1) if not self.training else boxes.shape[1]
        parts = [
            self.mask_head(self.mask_pool(maps, own).flatten(0, 1), classes.flatten()).unflatten(0, classes.shape)
            for own, classes in zip(boxes.split(step, 1), labels.split(step, 1), strict=True)
        ]
        return torch.cat(parts, 1).flatten(0, 1)

    def _has_fixed_shapes(self, maps: list[Tensor]) -> bool:
        return kernels_for(maps[0]).fixed_shapes and self.can_pad_rois()

    def can_pad_rois(self) -> bool:
        return not mixes_rois(self.mask_head)


def mixes_rois(head: nn.Module) -> bool:
    """Whether padding could change the result for the real RoIs, as it would a BatchNorm's statistics."""
    known = isinstance(head, FastMaskHead) and is_unedited(head, MaskHead, "forward")
    return not known or any(
        isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in head.modules()
    )


def _has_plain_ending(head: MaskHead) -> bool:
    layer = head.enlarge
    if type(layer) is not nn.ConvTranspose2d or layer.bias is None or not is_plain_conv(head.masks, 1):
        return False
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.output_padding, layer.dilation, layer.groups
    return geometry == ((2, 2), (2, 2), (0, 0), (0, 0), (1, 1), 1) and can_bypass(layer)


class FastMaskHead(MaskHead):
    @restates(only_if=_has_plain_ending)
    def forward(self, pooled: Tensor, labels: Tensor) -> Tensor:
        if not self.training and len(pooled) > (most := kernels_for(pooled).masks_at_once):
            return torch.cat(list(map(self.forward, pooled.split(most), labels.split(most))))
        hidden = pooled.permute(0, 3, 1, 2)
        for layer in self.convs:
            hidden = conv(hidden, layer, relu=True)
        # The transposed convolution makes four pixels of each, so it is a linear layer four times as wide.
        weight = self.enlarge.weight.permute(2, 3, 1, 0).flatten(0, 2)
        bias = cast(Tensor, self.enlarge.bias).repeat(4)
        fours = linear(hidden.permute(0, 2, 3, 1), weight, bias, relu=True)
        # Only each RoI's own class is computed. A product picks its filter: an index has a slow gradient on a GPU.
        filters = self.masks.weight.flatten(1)
        biases = cast(Tensor, self.masks.bias)
        own = (self.outputs_of(labels)[:, None] == torch.arange(len(biases), device=labels.device)).to(biases.dtype)
        logits = (own @ filters)[:, None] @ fours.unflatten(3, (4, -1)).flatten(1, 3).mT + (own @ biases)[:, None, None]
        return full_precision(logits.view(*pooled.shape[:3], 2, 2).transpose(2, 3).flatten(3).flatten(1, 2))
