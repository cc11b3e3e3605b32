"""Whole models on the kernels, against the plain ones."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.gpu.capture import with_room
from fpn_det.structures import to_device
from tests.fast.gpu.devices import DEVICE, needs_gpu, slow_in_interpreter
from tests.fast.gpu.tiny import tiny_batch, tiny_model, tiny_settings
from tests.models.small import KINDS, lively_model, losses_and_gradients, random_batch, small_settings


def assert_same_step(plain, batch):
    fast = accelerate(copy.deepcopy(plain))
    losses, gradients = losses_and_gradients(fast, with_room(batch))
    wanted, slopes = losses_and_gradients(plain, batch)
    assert_close(losses, wanted, rtol=1e-4, atol=1e-6)
    for name, slope in slopes.items():
        assert torch.dist(gradients[name], slope) <= 1e-3 * slope.norm() + 1e-7, name
    return fast


@pytest.mark.parametrize("counts", [(3, 2), (0,)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_has_the_plain_losses_and_gradients_and_finds_the_same(kind, counts):
    plain, batch = tiny_model(kind), tiny_batch(counts)
    fast = assert_same_step(plain, batch)
    found = plain.eval().detect(batch.images)
    assert found.valid.all()
    assert_close(fast.eval().detect(batch.images), found, rtol=1e-3, atol=1e-4)


def with_bottlenecks(settings):
    settings.backbone.name, settings.backbone.stride_in_1x1 = "resnet14t", True


def with_norms_that_train(settings):
    settings.backbone.norm, settings.backbone.frozen_stages = "batch", 0
    settings.neck.norm, settings.neck.upsample, settings.mask.norm = "group", "bilinear", "batch"


def with_other_heads(settings):
    settings.rpn.convs, settings.roi.convs, settings.roi.norm, settings.roi.sampling_ratio = 2, 1, "frozen", 0


def with_separate_heads(settings):
    settings.rpn.shared, settings.neck.p6, settings.roi.class_agnostic = False, "conv", True


@pytest.mark.parametrize(
    "change", [slow_in_interpreter(with_bottlenecks), with_norms_that_train, with_other_heads, with_separate_heads]
)
def test_variants_have_the_plain_losses_and_gradients(change):
    change(settings := tiny_settings("mask_rcnn"))
    assert_same_step(lively_model(settings, torch.float32).to(DEVICE), tiny_batch())


@needs_gpu
def test_in_float64_a_gpu_gives_the_cpus_losses_gradients_and_detections():
    plain, batch = lively_model(small_settings()), random_batch()
    fast, there = accelerate(copy.deepcopy(plain)).to(DEVICE), to_device(batch, DEVICE)
    close = partial(assert_close, rtol=1e-8, atol=1e-10, check_device=False)
    close(losses_and_gradients(fast, there), losses_and_gradients(plain, batch))
    close(fast.detect(there.images), plain.detect(batch.images))
