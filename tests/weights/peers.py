"""torchvision's real models with lively weights, and the files that the three libraries would write of them."""

import re

import numpy as np
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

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
]
# So that the scores depend on the image even after four more convolutions, and boxes stay near their anchors.
GAINS = {"box_head": 1.7, "cls_score": 2, "bbox_pred": 0.3}
TO_OLD_TORCHVISION = [(r"(_blocks\.\d)\.0\.", r"\1."), (r"^rpn\.head\.conv\.0\.0", "rpn.head.conv")]


def renamed(weights, rules):
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, key): weight for key, weight in weights.items()}
    return weights


def background_last(weights):
    """As detectron2 and mmdetection have it, and without a box."""
    return {
        key: weight.roll(-1, 0) if "predictor.cls_score" in key else weight[4:] if "predictor.bbox" in key else weight
        for key, weight in weights.items()
    }


def small_peer(backbone="resnet18", classes=3, anchors=None, **arguments):
    """On the meta device: `enliven` or `blank` gives it numbers. The heads are narrow, to keep the files small."""
    with torch.device("meta"):
        body = resnet_fpn_backbone(backbone_name=backbone, weights=None, trainable_layers=5)
        head, predictor = TwoMLPHead(256 * 49, 16), FastRCNNPredictor(16, classes + 1)
    anchors = anchors or AnchorGenerator([[32], [64], [128], [256], [512]], [[0.5, 1, 2]] * 5)
    return detection.FasterRCNN(body, box_head=head, box_predictor=predictor, rpn_anchor_generator=anchors, **arguments)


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
    return found["boxes"].numpy(), found["scores"].numpy(), found["labels"].numpy()


def distances(found, ids, expected):
    """For each expected detection, how far the nearest box of its class is, and how far off its score."""
    boxes, scores, labels = expected
    gaps = np.abs(boxes[:, None] - found.boxes).max(2)
    gaps[labels[:, None] != np.array(ids)[found.labels]] = np.inf
    return gaps.min(1), np.abs(scores - found.scores[gaps.argmin(1)])


def assert_same_detections(found, ids, expected):
    boxes, scores = distances(found, ids, expected)
    assert len(boxes) >= 20 and len(set(expected[2])) > 1
    assert np.mean((boxes < 0.01) & (scores < 1e-4)) >= 0.98  # a near-tie in NMS may fall the other way
