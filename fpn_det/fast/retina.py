"""Fast forms of RetinaNet's head and loss."""

from torch import Tensor, nn

from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.layers import conv_relu, widened_conv
from fpn_det.models.losses import FocalLoss
from fpn_det.models.retinanet import RetinaHead


class FastRetinaHead(RetinaHead):
    def tower(self, features: Tensor, convs: nn.ModuleList, output: nn.Conv2d) -> Tensor:
        for layer in convs:
            features = conv_relu(features, layer)
        return widened_conv(features, output).permute(0, 2, 3, 1)


class FastFocalLoss(FocalLoss):
    def forward(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        return kernels_for(logits).focal_loss(self, logits, labels, weights)
