"""Small models and batches for tests."""

import torch

from fpn_det.models.build import build_model
from fpn_det.ops.resize import stack_images
from fpn_det.schema.model import ModelSettings
from fpn_det.structures import Batch, Masks, Targets

CLASSES = 4


KINDS = "faster_rcnn", "mask_rcnn", "retinanet"


def small_settings(backbone="resnet18", kind="faster_rcnn"):
    settings = ModelSettings(kind)
    settings.backbone.name = backbone
    settings.neck.channels = settings.roi.hidden = 32
    settings.anchors.sizes = [[8.0], [16.0], [32.0], [64.0], [128.0]]
    settings.rpn.train_candidates, settings.rpn.train_proposals = 200, 300
    settings.rpn.test_candidates, settings.rpn.test_proposals = 100, 150
    settings.detect.max_detections = 300
    settings.roi.samples, settings.roi.canonical_side = 64, 32.0
    settings.mask.channels, settings.retina.candidates = 16, 100
    if kind == "retinanet":
        settings.neck.first_level, settings.neck.p6 = 3, "conv"
        settings.anchors.sizes = [[size, size * 5 // 4, size * 3 // 2] for size in (16.0, 32.0, 64.0, 128.0, 256.0)]
    return settings


def lively_model(settings, dtype=torch.float64):
    """Random weights under which every layer matters: no zero scale, no unit statistic, no timid output layer."""
    torch.manual_seed(0)
    model = build_model(settings, CLASSES)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("bias", "running_mean")):
                tensor.normal_(0, 0.1)
            elif name.endswith(("weight", "running_var")) and tensor.ndim == 1:
                tensor.uniform_(0.5, 0.9)
            elif name.endswith("weight"):
                tensor.normal_(0, tensor[0].numel() ** -0.5)
            if name.endswith("classes.weight"):
                tensor *= 0.3  # so that no one class takes all
    return model.to(dtype)


def random_batch(sizes=((96, 150), (120, 101)), counts=(5, 3), dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    images = stack_images([torch.randint(256, (*size, 3), dtype=torch.uint8, generator=generator) for size in sizes])
    shape, extent = (len(sizes), max(*counts, 1)), images.sizes.flip(1)[:, None]
    sides = 6 + torch.rand(*shape, 1, generator=generator) ** 2 * (extent - 10)
    corners = torch.rand(*shape, 2, generator=generator) * (extent - sides)
    valid = torch.arange(shape[1]) < torch.tensor(counts)[:, None]
    boxes = torch.cat([corners, corners + sides], 2) * valid[..., None]
    targets = Targets(boxes.to(dtype), torch.randint(CLASSES, shape, generator=generator), valid)
    return Batch(images, targets, torch.arange(len(sizes)) + 7)


def with_masks(batch):
    """Each object gets a speckled mask that fills its box. Also returns the whole [B, G, H, W] bitmaps."""
    boxes, generator = batch.targets.boxes, torch.Generator().manual_seed(2)
    windows = torch.cat([boxes[..., :2].floor(), boxes[..., 2:].ceil()], 2).long()
    whole = torch.zeros(*boxes.shape[:2], *batch.images.pixels.shape[1:3], dtype=torch.uint8)
    packed = []
    for bitmaps, own in zip(whole, windows.tolist(), strict=True):
        cuts = [bitmap[y1:y2, x1:x2] for bitmap, (x1, y1, x2, y2) in zip(bitmaps, own, strict=True)]
        packed.append(torch.cat([cut.bernoulli_(0.7, generator=generator).flatten() for cut in cuts]))
    masks = Masks(torch.nn.utils.rnn.pad_sequence(packed, batch_first=True), windows)
    return batch._replace(targets=batch.targets._replace(masks=masks)), whole


def losses_and_gradients(model, batch):
    model.zero_grad()
    losses = model(batch)
    sum(losses.values()).backward()
    return losses, {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
