"""From a RoI's pooled features to its class and its box."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from fpn_det.models.layers import convolution
from fpn_det.models.outputs import ClassOutput, Output
from fpn_det.ops.boxes import full_precision
from fpn_det.schema.roi import RoISettings


class BoxPredictor(nn.Module):
    """A score for each class and for background, and a box for each class, from one vector for each RoI."""

    def __init__(self, width: int, num_classes: int, settings: RoISettings) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.classes = nn.Linear(width, num_classes + settings.unused_classes + 1)
        self.deltas = nn.Linear(width, 4 if settings.class_agnostic else 4 * num_classes)
        self.output_layers: dict[str, Output] = {
            "classes": ClassOutput(background=True),
            "deltas": ClassOutput(per_class=4, class_agnostic=settings.class_agnostic),
        }
        for layer, std in (self.classes, 0.01), (self.deltas, 0.001):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """[B, N, size, size, C] -> [B, N, K + 1] logits and [B, N, K, 4] deltas."""
        vectors = self.describe(pooled.flatten(0, 1).permute(0, 3, 1, 2)).unflatten(0, pooled.shape[:2])
        deltas = full_precision(self.deltas(vectors)).unflatten(2, (-1, 4))
        return full_precision(self.classes(vectors)), deltas.expand(-1, -1, self.num_classes, -1)

    def describe(self, rois: Tensor) -> Tensor:
        """[R, C, size, size] -> [R, width]"""
        raise NotImplementedError


class BoxHead(BoxPredictor):
    """The paper's two fully connected layers. Later recipes have four convolutions and one such layer."""

    def __init__(self, channels: int, num_classes: int, settings: RoISettings) -> None:
        hidden = settings.hidden
        super().__init__(hidden, num_classes, settings)
        self.channels = channels
        self.convs = nn.ModuleList(convolution(channels, channels, 3, settings.norm) for _ in range(settings.convs))
        self.fc1 = nn.Linear(settings.pool_size**2 * channels, hidden)
        self.fc2 = nn.Linear(hidden, hidden) if settings.fcs == 2 else None
        for conv in self.convs.modules():
            if isinstance(conv, nn.Conv2d):
                nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
        for layer in filter(None, [self.fc1, self.fc2]):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)

    def describe(self, rois: Tensor) -> Tensor:
        for conv in self.convs:
            rois = F.relu(conv(rois))
        hidden = self.first_layer(rois)
        return hidden if self.fc2 is None else F.relu(self.fc2(hidden))

    def first_layer(self, rois: Tensor) -> Tensor:
        """It reads a RoI by row, column and channel."""
        return F.relu(self.fc1(rois.permute(0, 2, 3, 1).flatten(1)))


class Conv5Head(BoxPredictor):
    """The C4 baseline's head: the backbone's last stage on each RoI, and then an average (He et al., 2016)."""

    def __init__(self, last_stage: Callable[[Tensor], Tensor], width: int, num_classes: int, settings: RoISettings):
        super().__init__(width, num_classes, settings)
        self.last_stage = last_stage

    def describe(self, rois: Tensor) -> Tensor:
        return self.last_stage(rois).mean((2, 3))
