"""Parts of the plain model in a form that can be traced, or that OpenVINO runs faster. The results are the same."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from timm.layers import unfreeze_batch_norm_2d
from timm.models import swin_transformer
from torch import Tensor, nn

from fpn_det.deploy.operators import LOWEST_SCORE, places, pool, suppress
from fpn_det.deploy.swin import OnnxSwinBlock
from fpn_det.errors import UserError
from fpn_det.models.backbone import Backbone
from fpn_det.models.box_head import BoxHead
from fpn_det.models.dense import DenseOutputs
from fpn_det.models.detector import Selection
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.models.fpn import FPN
from fpn_det.models.layers import FrozenBatchNorm2d
from fpn_det.models.mask_rcnn import MaskRCNN
from fpn_det.models.rpn import RPNHead
from fpn_det.ops.nms import NMS
from fpn_det.ops.roi_align import PyramidRoIAlign
from fpn_det.structures import Detections, Images, Proposals

GROUPS_IN_A_ROW = 8


class OnnxBackbone(Backbone):
    def normalise(self, images: Images) -> Tensor:
        """`prepare` has done so, before the padding."""
        return images.pixels.permute(0, 3, 1, 2)


class OnnxFrozenNorm(FrozenBatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        """The exporter folds BatchNorm into the convolution before it, but not a scale and a shift."""
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class OnnxFPN(FPN):
    def enlarge(self, coarser: Tensor, size: Sequence[int]) -> Tensor:
        """Padded sides halve exactly, and OpenVINO enlarges in int8 only by a constant factor."""
        return F.interpolate(coarser, scale_factor=2.0, mode=self.upsample)


class OnnxNMS(NMS):
    def forward(self, boxes: Tensor, scores: Tensor, groups: Tensor, valid: Tensor, cap: int) -> tuple[Tensor, Tensor]:
        boxes = torch.where(valid[..., None], boxes, 0)
        # Each group moves to a cell of its own. In a grid, not a line: small coordinates keep float32's digits.
        row = (groups / GROUPS_IN_A_ROW).floor()
        cells = torch.stack([groups - GROUPS_IN_A_ROW * row, row] * 2, 2)
        index = suppress(boxes + cells * boxes.max(), torch.where(valid, scores, LOWEST_SCORE), self.iou, cap)[None]
        return index.clamp(min=0), index >= 0


class OnnxRoIAlign(PyramidRoIAlign):
    def forward(self, pyramid: Sequence[Tensor], boxes: Tensor) -> Tensor:
        levels = self.levels(pyramid, boxes[0])
        bins = pool(list(pyramid), boxes[0], levels, self.finest, self.size, self.sampling_ratio, self.aligned)
        return bins.permute(0, 2, 3, 1)[None]


class OnnxRPNHead(RPNHead):
    """The two 1x1 convolutions are one, which reads the large hidden map once."""

    def rearrange(self) -> None:
        self.both = copy.deepcopy(self.deltas)
        for name, parameter in self.both.named_parameters():
            parameter.data = torch.cat([self.objectness.get_parameter(name), parameter])

    def read_out(self, hidden: Tensor) -> DenseOutputs:
        both = self.both(hidden).permute(0, 2, 3, 1)
        anchors = self.objectness.out_channels
        return DenseOutputs(both[..., :anchors].flatten(1), both[..., anchors:].reshape(1, -1, 4))


class OnnxBoxHead(BoxHead):
    def rearrange(self) -> None:
        self.fc1.weight.data = self.fc1.weight.unflatten(1, (-1, self.channels)).mT.flatten(1)[..., None, None]

    def first_layer(self, rois: Tensor) -> Tensor:
        """Channel by channel, as ONNX lays a RoI out, and as a 1x1 convolution, which OpenVINO runs faster."""
        row = rois.flatten(1)[None, None].permute(0, 3, 1, 2)
        return F.relu(F.conv2d(row, self.fc1.weight, self.fc1.bias)).permute(0, 2, 3, 1).flatten(0, 2)


class OnnxSelection(Selection):
    def limit(self, score_floor: Tensor, thresholds: Tensor) -> None:
        """Both become constants of the graph."""
        self.settings = replace(self.settings, score_threshold=score_floor)  # type: ignore[arg-type]
        self.thresholds = [thresholds]  # torch warns of a bare tensor that is assigned in a trace

    def forward(self, candidates: Detections) -> Detections:
        """The thresholds come first, so that what they drop takes no room under the cap."""
        passes = candidates.scores >= self.thresholds[0][candidates.labels]
        return super().forward(candidates._replace(valid=candidates.valid & passes))


class OnnxMaskRCNN(MaskRCNN):
    def find(self, pyramid: list[Tensor], images: Images) -> tuple[Proposals, Detections]:
        """Only the rows that are valid go on, and always the first, so that no layer meets an empty batch."""
        proposals, found = FasterRCNN.find(self, pyramid, images)
        rows = places(found.valid[0] | (torch.arange(found.valid.shape[1]) == 0))
        boxes, scores, labels, valid = (part.index_select(1, rows) for part in found[:4])
        logits = self.mask_head(self.mask_pool(self.pooled(pyramid), boxes)[0], labels[0])
        return proposals, Detections(boxes, scores, labels, valid, logits.sigmoid()[None])


SWAPS: dict[type, type] = {
    Backbone: OnnxBackbone,
    FrozenBatchNorm2d: OnnxFrozenNorm,
    swin_transformer.SwinTransformerBlock: OnnxSwinBlock,
    FPN: OnnxFPN,
    NMS: OnnxNMS,
    PyramidRoIAlign: OnnxRoIAlign,
    RPNHead: OnnxRPNHead,
    BoxHead: OnnxBoxHead,
    Selection: OnnxSelection,
    MaskRCNN: OnnxMaskRCNN,
}


def make_traceable(model: nn.Module) -> None:
    """Change a plain model in place. It can then be exported, and no longer run."""
    unfreeze_batch_norm_2d(model).eval()  # timm's own frozen layers, which have an activation inside
    for module in list(model.modules()):
        if hasattr(module, "window_size") and type(module).__module__ != swin_transformer.__name__:
            raise UserError(
                "model.backbone.name: of the backbones that attend in windows, only Swin V1 can be exported for images "
                "of any size. Use the checkpoint itself, or train with another, such as resnet50."
            )
        module.__class__ = SWAPS.get(type(module), type(module))
        if isinstance(module, OnnxRPNHead | OnnxBoxHead):
            module.rearrange()
