"""What a new run starts from: its weights, and the settings that follow from the data and the device."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from fpn_det.data.loader import largest_input
from fpn_det.errors import UserError
from fpn_det.models.backbone import load_imagenet_weights
from fpn_det.models.build import with_detection_cap
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.records import Classes, Split
from fpn_det.schema import Settings
from fpn_det.training.resume import describe_changes
from fpn_det.weights.checkpoint import find_misfits, read_checkpoint

log = logging.getLogger(__name__)

CPU_PASS_PIXELS = 2 * 800 * 1333
GPU_BYTES_PER_PIXEL = 3000  # a cautious figure for ResNet-50 in half precision
CLASS_LAYERS = ("roi_head.head.classes.", "roi_head.head.deltas.")


def settle(settings: Settings, train: Split, val: Split, device: torch.device, saved: Settings | None) -> Settings:
    """Raise the caps on boxes to suit the data, and fix the size of a forward pass, once for the whole run."""
    if device.type == "cuda":
        pixels = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_PIXEL
    else:
        pixels = CPU_PASS_PIXELS
    fitting = max(pixels // largest_input(train, settings.input.short_sides, settings.input.max_side), 1)
    micro_batch = settings.train.micro_batch or (saved and saved.train.micro_batch) or fitting
    cap = max(train.detection_cap, settings.eval.max_detections or val.detection_cap)
    return replace(
        settings,
        init=settings.init or (saved.init if saved and settings.resume else None),
        resume=None,
        model=with_detection_cap(settings.model, cap),
        train=replace(settings.train, micro_batch=min(micro_batch, settings.train.batch_size)),
    )


def initial_weights(model: FasterRCNN, settings: Settings, classes: Classes) -> dict[str, Tensor]:
    """Those of `init`, or else ImageNet's in the backbone and random ones after it."""
    if not settings.init:
        load_imagenet_weights(model.backbone, settings.model.backbone)
        return model.state_dict()
    source, weights = read_checkpoint(settings.init), model.state_dict()
    kept = ("num_batches_tracked",)  # frozen BatchNorm has no such counter
    wanted = {name: weight for name, weight in weights.items() if not name.endswith(kept)}
    if source.classes.names != classes.names:
        log.info(f"{source.path} knows other classes, so the last layer starts anew.")
        wanted = {name: weight for name, weight in wanted.items() if not name.startswith(CLASS_LAYERS)}
    unused = [name for name in source.model if name not in weights and not name.endswith(kept)]
    if misfits := find_misfits(wanted, source.model) + unused:
        changes = "; ".join(describe_changes(source.model_settings, settings.model, "model.").values())
        raise UserError(
            f"The weights of init={source.path} do not fit this model: {misfits[0]} is one of {len(misfits)} that "
            f"differ. Use the preset that they were trained with. {changes}"
        )
    return weights | {name: source.model[name] for name in wanted}
