"""Fast forms of RetinaNet's head and loss."""

from torch import Tensor, nn

from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.guard import restates
from fpn_det.fast.modules.layers import conv, widened_conv
from fpn_det.models.losses import FocalLoss
from fpn_det.models.retinanet import RetinaHead


class FastRetinaHead(RetinaHead):
    @restates()
    def tower(self, features: Tensor, convs: nn.ModuleList, output: nn.Conv2d) -> Tensor:
        for layer in convs:
            features = conv(features, layer, relu=True)
        return widened_conv(features, output).permute(0, 2, 3, 1)


class FastFocalLoss(FocalLoss):
    @restates("cost")
    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return kernels_for(logits).focal_loss(self, logits, labels, weights)
