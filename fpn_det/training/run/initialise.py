"""What a new run starts from: its weights, and the settings that follow from the data and the device."""

import logging
from collections.abc import Collection
from dataclasses import replace

import torch

from fpn_det.data.sizes import largest_input
from fpn_det.data.tiles import detection_cap
from fpn_det.errors import UserError
from fpn_det.models.build import with_detection_cap
from fpn_det.models.detector import PyramidDetector
from fpn_det.models.weight_groups import ANCHOR_KEYS, BACKBONE
from fpn_det.records import Classes, Split
from fpn_det.schema import Settings
from fpn_det.schema.changes import describe_changes
from fpn_det.schema.model import DETECTOR_KEYS
from fpn_det.training.optim.backbone_rates import with_backbone_rates
from fpn_det.weights.checkpoint import Checkpoint
from fpn_det.weights.imagenet import load_imagenet_weights
from fpn_det.weights.importers.layouts import Weights
from fpn_det.weights.importers.reading import read_weights
from fpn_det.weights.transfer import adopt_architecture, adopt_weights, has_whole_backbone, shared_components

log = logging.getLogger(__name__)

CPU_PASS_PIXELS = 2 * 800 * 1333
GPU_BYTES_PER_PIXEL = 3000  # a cautious estimate for ResNet-50 in half precision


def follow_init(
    asked: Settings, chosen: Collection[str], saved: Checkpoint | None
) -> tuple[Settings, Checkpoint | None]:
    """The settings with the architecture of `init`, and its weights if the run is new."""
    if saved:  # it has that architecture already, and the file may be gone by now
        return adopt_architecture(asked, saved, chosen) if saved.settings and saved.settings.init else asked, None
    if not asked.init:
        return asked, None
    init = read_weights(asked.init, asked, [key for key in ANCHOR_KEYS if key in chosen])
    if shared_components(asked.model, init) == [BACKBONE] and not any(key in chosen for key in DETECTOR_KEYS):
        theirs = init.model_settings
        raise UserError(
            f"init={asked.init} is a {theirs.title} model, and this run is not. Add {theirs.choice} to train one, "
            f"or {asked.model.choice} to take only the backbone."
        )
    settings = adopt_architecture(asked, init, chosen)
    if taken := describe_changes(asked, settings):
        log.info(f"These settings were changed to match the init weights: {'; '.join(taken.values())}.")
    return settings, init


def fit_to_data_and_device(
    settings: Settings, train: Split, val: Split, device: torch.device, saved: Settings | None
) -> Settings:
    """Raise the caps on boxes to suit the data, and fix the size of a forward pass and the backbone's learning rates.

    The splits are in tiles, where the run has them.
    """
    if device.type == "cuda":
        pixels = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_PIXEL
    else:
        pixels = CPU_PASS_PIXELS
    fitting = max(pixels // largest_input(train, settings.input), 1)
    micro_batch = settings.train.micro_batch or (saved and saved.train.micro_batch) or fitting
    cap = max(train.detection_cap, detection_cap(val, settings.input, settings.eval.max_detections))
    optim = with_backbone_rates(settings.train.optim, settings.model, saved.train.optim if saved else None)
    return replace(
        settings,
        init=settings.init or (saved.init if saved and settings.resume else None),
        resume=None,
        model=with_detection_cap(settings.model, cap),
        train=replace(settings.train, micro_batch=min(micro_batch, settings.train.batch_size), optim=optim),
    )


def initial_weights(model: PyramidDetector, settings: Settings, classes: Classes, init: Checkpoint | None) -> Weights:
    """Those of `init`, or else ImageNet's in the backbone and random ones after it."""
    if not (init and has_whole_backbone(init, model, settings.model)):
        load_imagenet_weights(model.backbone, settings.model.backbone)
    return adopt_weights(model, settings, classes, init) if init else model.state_dict()
