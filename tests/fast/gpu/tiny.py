"""Models and batches that are small enough for the interpreter."""

import torch

from fpn_det.fast.accelerate import accelerate
from fpn_det.schema.training import OptimSettings, TrainSettings
from fpn_det.structures import to_device
from fpn_det.training.step import TrainStep
from tests.fast.gpu.devices import DEVICE
from tests.models.small import lively_model, random_batch, small_settings, with_masks


def tiny_settings(kind):
    settings = small_settings("test_resnet", kind)
    settings.neck.channels = settings.roi.hidden = 16
    settings.rpn.samples, settings.roi.samples, settings.roi.pool_size = 6, 8, 2
    settings.rpn.train_candidates = settings.rpn.train_proposals = 30
    settings.rpn.test_candidates = settings.rpn.test_proposals = settings.detect.max_detections = 6
    settings.mask.pool_size, settings.mask.convs, settings.retina.convs = 3, 1, 1
    return settings


def tiny_model(kind):
    return lively_model(tiny_settings(kind), torch.float32).to(DEVICE)


def tiny_batch(counts=(3, 2), seed=0, width=60):
    """Of one padded shape for one `width`, whatever else is asked for."""
    batch, _ = with_masks(random_batch(((32, width - seed), (27, 41))[: len(counts)], counts, torch.float32))
    pixels = batch.images.pixels.roll(seed, 1)
    return to_device(batch._replace(images=batch.images._replace(pixels=pixels), seeds=batch.seeds + seed), DEVICE)


def new_step(kind, optimiser, precision, batch_size=1, fast=True):
    optim = OptimSettings(optimiser, 1e-3, batch_size, clip_norm=10)
    train = TrainSettings(batch_size=batch_size, precision=precision, optim=optim)
    step = TrainStep(accelerate(tiny_model(kind)) if fast else tiny_model(kind), train, DEVICE)
    step.upload = list  # the batches are on the device
    return step
