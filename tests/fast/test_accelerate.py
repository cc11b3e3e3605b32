import copy
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.cpu import kernels, pool, support
from fpn_det.fast.cpu.ops import convolve
from fpn_det.ops.nms import NMS
from fpn_det.structures import to_device
from tests.models.small import lively_model, losses_and_gradients, random_batch, small_settings

close = partial(assert_close, rtol=1e-8, atol=1e-10)


def plain_and_fast(backbone="resnet18", dtype=torch.float64, norm=None):
    settings = small_settings(backbone)
    settings.backbone.norm = norm
    plain = lively_model(settings, dtype)
    return plain, accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize(
    ("backbone", "norm"),
    [
        ("resnet18", "batch"),
        ("resnet10t", "frozen"),  # a deep stem, and pooling in the shortcuts
        ("seresnet18", "frozen"),  # blocks that the fast ones must not replace
        ("mobilenetv3_small_050", "frozen"),
        ("convnext_atto", "frozen"),
    ],
)
def test_other_backbones_keep_their_results(backbone, norm):
    plain, fast = plain_and_fast(backbone, norm=norm)
    assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)
    close(losses_and_gradients(fast, random_batch()), losses_and_gradients(plain, random_batch()))


@pytest.mark.parametrize("rows", [1, 2, 5, 31])
def test_the_stem_in_bands_is_the_whole_stem(rows, monkeypatch):
    monkeypatch.setattr(kernels, "BAND_PIXELS", 0)
    monkeypatch.setattr(kernels, "FEWEST_ROWS", rows)
    (plain, fast), images = plain_and_fast(), random_batch(((128, 40), (101, 33))).images
    close(fast.backbone(images)[0], plain.backbone(images)[0])


@pytest.mark.skipif(not support.is_enabled(), reason="the CPU kernels do not run on this platform")
def test_a_large_pass_keeps_a_third_less_for_the_same_gradients(monkeypatch):
    monkeypatch.setattr(pool, "ROOM", 0)
    monkeypatch.setattr(convolve, "saving_is_hooked", lambda: False)  # this test's hooks only look
    model, batch = accelerate(lively_model(small_settings("resnet50"))), random_batch(((64, 96),), (3,))
    saved, kept, results = [], [], []
    for large in 2**30, 0:
        monkeypatch.setattr(convolve, "LARGE_OUTPUT", large)
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            results.append(losses_and_gradients(model, batch))
        weights = {weight.data_ptr() for weight in model.parameters()}
        kept.append(
            sum({x.data_ptr(): x.numel() for x in saved if x.ndim == 4 and x.data_ptr() not in weights}.values())
        )
    assert_close(*results, rtol=0, atol=0)
    assert kept[1] < 0.7 * kept[0]


def test_prepared_weights_follow_every_change_of_the_real_ones(monkeypatch):
    monkeypatch.setattr(pool, "ROOM", 2**40)
    plain, fast = plain_and_fast()
    batch = random_batch()

    def step(model):
        losses_and_gradients(model, batch)
        torch.optim.SGD(model.parameters(), 0.01, fused=True).step()

    def rescale(model):
        model.backbone.body.layer3[0].bn1.running_var.mul_(2)

    def reload(model):
        model.load_state_dict({name: 1.01 * value for name, value in model.state_dict().items()})

    def average(model):
        for weight in model.parameters():
            weight.data.mul_(0.99)

    def share(model):
        average(model.share_memory())

    for change in step, rescale, reload, average, share, lambda model: model.float().double():
        with torch.inference_mode():
            fast.pyramid(batch.images)
        change(plain), change(fast)
        close(fast.propose_and_detect(batch.images)[0], plain.propose_and_detect(batch.images)[0])
    close(losses_and_gradients(fast, batch), losses_and_gradients(plain, batch))


def test_under_autocast_boxes_stay_float32_and_no_gradient_is_lost():
    model, batch = plain_and_fast(dtype=torch.float32)[1], random_batch(dtype=torch.float32)
    expected, _ = losses_and_gradients(model, batch)
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        losses, found = model(batch), model.detect(batch.images)
    sum(losses.values()).backward()
    assert {value.dtype for value in [*losses.values(), found.boxes, found.scores]} == {torch.float32}
    assert_close(losses["rpn_class"], expected["rpn_class"], rtol=0.05, atol=0)
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters() if weight.requires_grad)


def test_outside_nms_a_step_neither_reads_a_value_nor_leaves_its_device(monkeypatch):
    """Fake tensors hold no values, so a read raises; so does mixing devices."""
    monkeypatch.setattr(NMS, "survivors", lambda self, boxes, groups, order, counts, cap: order >= 0)
    device = torch.device("meta")
    model, batch = (
        plain_and_fast(dtype=torch.float32)[1].to(device),
        to_device(random_batch(dtype=torch.float32), device),
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        losses, found = model(batch), model.detect(batch.images)
        gradients = torch.autograd.grad(sum(losses.values()), [w for w in model.parameters() if w.requires_grad])
    assert {value.device for value in [*losses.values(), *found[:4], *gradients]} == {device}
