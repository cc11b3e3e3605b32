"""From a RoI's pooled features to its mask (Mask R-CNN paper, figure 4, right)."""

import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.models.layers import convolution
from fpn_det.models.outputs import ClassOutput, Output
from fpn_det.ops.boxes import full_precision, take
from fpn_det.schema.roi import MaskSettings


class MaskHead(nn.Module):
    """Four 3x3 convolutions, one that doubles the size, and a mask for each class."""

    def __init__(self, channels: int, num_classes: int, settings: MaskSettings) -> None:
        super().__init__()
        width = settings.channels
        inputs = [channels, *[width] * (settings.convs - 1)]
        self.convs = nn.ModuleList(convolution(count, width, 3, settings.norm) for count in inputs)
        self.enlarge = nn.ConvTranspose2d(width, width, 2, stride=2)
        self.masks = nn.Conv2d(width, 1 if settings.class_agnostic else num_classes, 1)
        self.output_layers: dict[str, Output] = {"masks": ClassOutput(class_agnostic=settings.class_agnostic)}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        nn.init.normal_(self.masks.weight, std=settings.predictor_std or width**-0.5)

    def forward(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """[R, size, size, C] and [R] -> [R, 2 size, 2 size] logits of each RoI's own class."""
        hidden = pooled.permute(0, 3, 1, 2)
        for conv in self.convs:
            hidden = F.relu(conv(hidden))
        logits = self.masks(F.relu(self.enlarge(hidden)))
        return full_precision(take(logits, self.outputs_of(labels)[:, None])[:, 0])

    def outputs_of(self, labels: Tensor) -> Tensor:
        """Where the classes share one mask, that serves every label."""
        return labels.clamp(max=self.masks.out_channels - 1)
