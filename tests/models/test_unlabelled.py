"""Losses on images that do not label every class."""

import math

import pytest
import torch

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.gpu.capture import with_room
from fpn_det.models.losses import FocalLoss, class_loss, without_unlabelled
from fpn_det.ops.sampling import Sample
from tests.models.small import CLASSES, lively_model, losses_and_gradients, random_batch, small_settings


def with_unlabelled(batch, *rows):
    return batch._replace(targets=batch.targets._replace(unlabelled=torch.tensor(rows)))


def test_a_negative_roi_is_background_or_of_an_unlabelled_class():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().repeat(2, 3, 1).requires_grad_()
    positive = torch.tensor([[True, False, False]] * 2)
    valid = torch.tensor([[True, True, False]] * 2)
    labels = torch.ones(2, 3, dtype=torch.int64)
    unlabelled = torch.tensor([[False, True, True], [False, False, False]])
    loss = class_loss(logits, labels, Sample(labels, labels, positive, valid), unlabelled)
    assert loss.item() == pytest.approx(-math.log(0.2 * 0.9 * 0.2 * 0.4) / 4)
    loss.backward()
    expected = [0.1, 0.2 - 0.2 / 0.9, 0.3 - 0.3 / 0.9, 0.4 - 0.4 / 0.9]
    assert (4 * logits.grad[0, 1]).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_a_negative_anchor_costs_nothing_in_an_unlabelled_class(fast, gamma):
    logits = torch.tensor([[[0.2, 0.7], [0.4, 0.9]]]).logit().requires_grad_()
    labels = torch.tensor([[0, -1]])
    loss = accelerate(FocalLoss(0.25, gamma)) if fast else FocalLoss(0.25, gamma)
    total = loss(without_unlabelled(logits, labels >= 0, torch.tensor([[True, False]])), labels, torch.ones(1, 2))
    terms = 0.25 * 0.8**gamma * math.log(0.2), 0.75 * 0.7**gamma * math.log(0.3), 0.75 * 0.9**gamma * math.log(0.1)
    assert total.item() == pytest.approx(-sum(terms), rel=1e-5)
    total.backward()
    assert logits.grad.sign().tolist() == [[[-1, 1], [0, 1]]]


@pytest.mark.parametrize(("kind", "term"), [("faster_rcnn", "roi_class"), ("retinanet", "retina_class")])
def test_only_the_class_loss_changes_and_the_fast_path_agrees(kind, term):
    model = lively_model(small_settings(kind=kind), torch.float32)
    batch = random_batch(((64, 64), (64, 48)), dtype=torch.float32)
    partial = with_unlabelled(batch, [True, False, True, False], [False] * CLASSES)
    with torch.no_grad():
        full = model(batch)
        torch.testing.assert_close(model(with_unlabelled(batch, *[[False] * CLASSES] * 2)), full)
    losses, gradients = losses_and_gradients(model, partial)
    assert [name for name in full if losses[name].item() != pytest.approx(full[name].item(), rel=1e-5)] == [term]
    assert losses[term] < full[term]

    fast_losses, fast_gradients = losses_and_gradients(accelerate(model), with_room(partial))
    torch.testing.assert_close(fast_losses, losses, rtol=1e-4, atol=1e-5)
    for name in (name for name in gradients if name.endswith("classes.bias")):
        torch.testing.assert_close(fast_gradients[name], gradients[name], rtol=1e-3, atol=1e-5)
