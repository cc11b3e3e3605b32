"""Compile every kernel that the three detectors launch, for one kind of card, without a GPU. Nothing is run.

Prints each kernel's largest use of shared memory as JSON: python -m tests.fast.gpu.compile_all 90 bfloat16
"""

import json
import sys
from collections import defaultdict
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.counts import pretending
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.gpu.ops import tiles
from fpn_det.fast.gpu.trial import small_convnext_block
from fpn_det.models.build import build_model
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.training import OptimSettings, TrainSettings
from fpn_det.training.step import TrainStep
from tests.models.small import random_batch, with_masks


class Driver:
    def __init__(self, card):
        self.get_current_target = lambda: GPUTarget("cuda", card, 32)
        self.get_current_device = lambda: card
        self.get_current_stream = lambda device: 0


def launches(precision):
    batch, _ = with_masks(random_batch(((64, 64),), (2,), torch.float32))
    with pretending() as listed:
        for kind, backbone in ("mask_rcnn", "resnet50"), ("retinanet", "resnet18"):
            settings = ModelSettings(kind)
            settings.backbone.name, settings.roi.samples, settings.roi.hidden = backbone, 16, 64
            train = TrainSettings(batch_size=1, precision=precision, optim=OptimSettings("muon"), ema_decay=0)
            TrainStep(accelerate(build_model(settings, 16)), train, torch.device("cpu"))([batch])
        with torch.autocast("cpu", getattr(torch, precision), precision != "float32"):
            y = accelerate(small_convnext_block())(torch.zeros(2, 96, 8, 8, requires_grad=True))
        y.sum().backward()
    return listed


def shared_memory(card, precisions):
    triton.runtime.driver.set_active(Driver(card))
    most = defaultdict(int)
    with mock.patch.object(tiles, "capability", lambda device: divmod(card, 10)):
        for precision in precisions:
            for kernel, grid, arguments, options in launches(precision):
                compiled = kernel.function.run(*arguments, grid=grid, warmup=True, **options)
                most[kernel.name] = max(most[kernel.name], compiled.metadata.shared)
    return most


if __name__ == "__main__":
    print(json.dumps(shared_memory(int(sys.argv[1]), sys.argv[2:])))
