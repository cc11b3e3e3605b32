"""torchvision's real models with lively weights, and the files that the three libraries would write of them."""

import re

import numpy as np
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

# Written from each library's module definitions, apart from the importer's own map and in the other direction.
TO_DETECTRON2 = [
    (r"^backbone\.body\.(conv1|bn1)", r"backbone.bottom_up.stem.\1"),
    (r"^backbone\.body\.layer(\d)", lambda m: f"backbone.bottom_up.res{int(m[1]) + 1}"),
    (r"\.bn(\d)", r".conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
    (r"fpn\.inner_blocks\.(\d)\.0", lambda m: f"fpn_lateral{int(m[1]) + 2}"),
    (r"fpn\.layer_blocks\.(\d)\.0", lambda m: f"fpn_output{int(m[1]) + 2}"),
    (r"^rpn\.head\.conv\.0\.0", "proposal_generator.rpn_head.conv"),
    (r"^rpn\.head\.cls_logits", "proposal_generator.rpn_head.objectness_logits"),
    (r"^rpn\.head\.bbox_pred", "proposal_generator.rpn_head.anchor_deltas"),
    (r"fc6", "fc1"),
    (r"fc7", "fc2"),
    (r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}"),
    (r"mask_predictor\.conv5_mask", "mask_head.deconv"),
    (r"mask_predictor\.mask_fcn_logits", "mask_head.predictor"),
]
TO_MMDETECTION = [
    (r"^backbone\.body", "backbone"),
    (r"^backbone\.fpn\.inner_blocks\.(\d)\.0", r"neck.lateral_convs.\1.conv"),
    (r"^backbone\.fpn\.layer_blocks\.(\d)\.0", r"neck.fpn_convs.\1.conv"),
    (r"^rpn\.head\.conv\.0\.0", "rpn_head.rpn_conv"),
    (r"^rpn\.head\.cls_logits", "rpn_head.rpn_cls"),
    (r"^rpn\.head\.bbox_pred", "rpn_head.rpn_reg"),
    (r"^roi_heads\.box_head\.fc6", "roi_head.bbox_head.shared_fcs.0"),
    (r"^roi_heads\.box_head\.fc7", "roi_head.bbox_head.shared_fcs.1"),
    (r"^roi_heads\.box_predictor\.cls_score", "roi_head.bbox_head.fc_cls"),
    (r"^roi_heads\.box_predictor\.bbox_pred", "roi_head.bbox_head.fc_reg"),
    (r"^roi_heads\.mask_head\.(\d)\.0", r"roi_head.mask_head.convs.\1.conv"),
    (r"^roi_heads\.mask_predictor\.conv5_mask", "roi_head.mask_head.upsample"),
    (r"^roi_heads\.mask_predictor\.mask_fcn_logits", "roi_head.mask_head.conv_logits"),
]
# So that the scores depend on the image even after four more convolutions, and boxes stay near their anchors.
GAINS = {"box_head": 1.7, "cls_score": 2, "bbox_pred": 0.3, "bbox_reg": 0.3, "mask": 2}
TO_OLD_TORCHVISION = [
    (r"(_blocks\.\d)\.0\.", r"\1."),
    (r"^rpn\.head\.conv\.0\.0", "rpn.head.conv"),
    (r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}"),
    (r"_head\.conv\.(\d)\.0", lambda m: f"_head.conv.{2 * int(m[1])}"),
]


def renamed(weights, rules):
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, key): weight for key, weight in weights.items()}
    return weights


def background_last(weights):
    """As detectron2 and mmdetection have it, and without a box or a mask."""

    def moved(key, weight):
        if "predictor.cls_score" in key:
            return weight.roll(-1, 0)
        return weight[4:] if "predictor.bbox" in key else weight[1:] if "mask_fcn_logits" in key else weight

    return {key: moved(key, weight) for key, weight in weights.items()}


def small_peer(backbone="resnet18", classes=3, anchors=None, masks=False, **arguments):
    """On the meta device: `enliven` or `blank` gives it numbers. The heads are narrow, to keep the files small."""
    with torch.device("meta"):
        body = resnet_fpn_backbone(backbone_name=backbone, weights=None, trainable_layers=5)
        arguments |= {"box_head": TwoMLPHead(256 * 49, 16), "box_predictor": FastRCNNPredictor(16, classes + 1)}
        if masks:
            arguments |= {
                "mask_head": MaskRCNNHeads(256, [8, 8], 1),
                "mask_predictor": MaskRCNNPredictor(8, 8, classes + 1),
            }
    anchors = anchors or AnchorGenerator([[32], [64], [128], [256], [512]], [[0.5, 1, 2]] * 5)
    return (detection.MaskRCNN if masks else detection.FasterRCNN)(body, rpn_anchor_generator=anchors, **arguments)


def retinanet(backbone="resnet18", outputs=3, **arguments):
    """As `retinanet_resnet50_fpn` builds it for trained weights."""
    with torch.device("meta"):
        levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
        body = resnet_fpn_backbone(backbone_name=backbone, weights=None, trainable_layers=5, **levels)
        head = detection.retinanet.RetinaNetHead(256, 9, outputs)
    return detection.RetinaNet(body, outputs, head=head, **arguments)


def blank(model):
    """Weights of the right shapes that take no room in a file."""
    return {key: torch.full((), 0.01).expand(weight.shape) for key, weight in model.state_dict().items()}


def enliven(model, seed=0):
    """Random weights under which every layer matters, and detections are many and far from ties."""
    generator = torch.Generator().manual_seed(seed)
    model.to_empty(device="cpu")
    for name, tensor in model.state_dict().items():
        if name.endswith("num_batches_tracked"):
            tensor.zero_()
        elif name.endswith(("bias", "running_mean")):
            tensor.uniform_(-0.15, 0.15, generator=generator)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 0.9, generator=generator)
        else:
            gain = next((gain for part, gain in GAINS.items() if part in name), 1)
            bound = gain * (3 / tensor[0].numel()) ** 0.5
            tensor.uniform_(-bound, bound, generator=generator)
    return model.eval()


def detect(model, pixels):
    with torch.no_grad():
        [found] = model([torch.from_numpy(pixels.copy()).permute(2, 0, 1) / 255])
    return {name: column.numpy() for name, column in found.items()}


def assert_same_detections(found, ids, expected):
    """Each expected detection has one of its class with its box, its score and its mask."""
    gaps = np.abs(expected["boxes"][:, None] - found.boxes).max(2)
    gaps[expected["labels"][:, None] != np.array(ids)[found.labels]] = np.inf
    nearest = gaps.argmin(1)
    same = (gaps.min(1) < 0.01) & (np.abs(expected["scores"] - found.scores[nearest]) < 1e-4)
    if "masks" in expected:
        soft = expected["masks"][:, 0]
        assert (soft > 0.5).any((1, 2)).mean() > 0.2
        same &= ((found.masks[nearest] == (soft > 0.5)) | (np.abs(soft - 0.5) < 1e-3)).all((1, 2))
    assert len(same) >= 20 and len(set(expected["labels"])) > 1
    assert same.mean() >= 0.98  # a near-tie in NMS may fall the other way
