"""RetinaNet and Mask R-CNN. tests/parity holds both to torchvision's."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import roi_align, sigmoid_focal_loss

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.cpu.ops import focal
from fpn_det.fast.kernels import Kernels
from fpn_det.models.losses import FocalLoss
from fpn_det.ops.masks import crop_masks
from tests.models.small import lively_model, losses_and_gradients, random_batch, small_settings, with_masks
from tests.ops.random_boxes import seeds

close = partial(assert_close, rtol=1e-8, atol=1e-10)


def model_of(kind, norm=None, dtype=torch.float64):
    settings = small_settings("test_resnet", kind)
    settings.mask.norm = settings.retina.norm = norm
    settings.mask.class_agnostic = bool(norm)
    settings.detect.max_detections = 40
    return lively_model(settings, dtype)


@pytest.mark.parametrize("counts", [(5, 3), (0, 0)])
@pytest.mark.parametrize("norm", [None, "group"])
@pytest.mark.parametrize("kind", ["retinanet", "mask_rcnn"])
def test_the_fast_path_keeps_losses_gradients_and_detections(kind, norm, counts):
    plain, (batch, _) = model_of(kind, norm), with_masks(random_batch(counts=counts))
    fast = accelerate(copy.deepcopy(plain))
    losses, gradients = losses_and_gradients(plain, batch)
    # Several processes wait for every weight's gradient, with or without objects.
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients.values())
    close(losses_and_gradients(fast, batch), (losses, gradients))
    found = plain.eval().detect(batch.images)
    assert found.valid.sum() > Kernels.masks_at_once
    close(fast.eval().detect(batch.images), found)


@pytest.mark.parametrize("kind", ["retinanet", "mask_rcnn"])
def test_under_autocast_results_stay_float32_and_no_gradient_is_lost(kind):
    model, (batch, _) = accelerate(model_of(kind, dtype=torch.float32)), with_masks(random_batch(dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        losses, (boxes, scores, *_, masks) = model(batch), model.detect(batch.images)
    sum(losses.values()).backward()
    assert {value.dtype for value in [*losses.values(), boxes, scores, masks] if value is not None} == {torch.float32}
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters() if weight.requires_grad)


def test_an_object_without_a_mask_is_not_taught_as_empty():
    model, (batch, _) = model_of("mask_rcnn"), with_masks(random_batch(((96, 150),), (1,)))
    masks = batch.targets.masks
    unmasked = batch._replace(targets=batch.targets._replace(masks=masks._replace(windows=0 * masks.windows)))
    losses = model(batch)
    assert losses["mask"] > 0
    close(model(unmasked), losses | {"mask": 0 * losses["mask"]})


@given(seeds, st.booleans())
def test_crops_of_windows_are_those_of_whole_masks(seed, aligned):
    torch.manual_seed(seed)
    batch = random_batch(((40, 57), (33, 21)), (3, 3))
    limits = batch.images.sizes.flip(1).repeat(1, 2)
    grown = batch.targets.boxes + torch.randint(20, (2, 3, 4)) * torch.tensor([-1, -1, 1, 1])  # some reach the edge
    batch, whole = with_masks(
        batch._replace(targets=batch.targets._replace(boxes=grown.clamp(min=0).minimum(limits[:, None])))
    )
    owners = torch.stack([torch.randint(2, [9]), torch.randint(3, [9])], 1)
    rois = (1.2 * torch.rand(9, 2, 2).double()).clamp(max=1).sort(1).values.flatten(1) * limits[owners[:, 0]]
    crops = crop_masks(batch.targets.masks, batch.images.sizes, owners, rois, 7, aligned)
    for crop, (image, number), roi in zip(crops, owners, rois, strict=True):
        height, width = batch.images.sizes[image]
        bitmap = whole[image, number, :height, :width].double()
        close(crop, roi_align(bitmap[None, None], [roi[None]], 7, aligned=aligned)[0, 0])


@given(seeds, st.integers(1, 90), st.integers(1, 7), st.sampled_from([0, 0.5, 2]), st.booleans())
def test_the_focal_loss_and_its_gradient_are_torchvisions(seed, anchors, classes, gamma, fast):
    torch.manual_seed(seed)
    logits = (4 * torch.randn(2, anchors, classes).double()).requires_grad_()
    labels, weights = torch.randint(-1, classes, (2, anchors)), torch.rand(2, anchors).double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(focal, "PIECE", 50)
        ours = 3 * (accelerate if fast else copy.copy)(FocalLoss(0.25, gamma))(logits, labels, weights)
    wanted = (labels[..., None] == torch.arange(classes)).double()
    theirs = 3 * (weights[..., None] * sigmoid_focal_loss(logits, wanted, 0.25, gamma)).sum()
    close([ours, *torch.autograd.grad(ours, logits)], [theirs, *torch.autograd.grad(theirs, logits)])


def test_retinanets_candidates_are_each_levels_best_pairs():
    model, images = model_of("retinanet"), random_batch().images
    seen = []
    model.select.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].scores))
    model.detect(images)
    levels = [model.head([features]).logits.flatten(1) for features in model.pyramid(images)]
    close(seen[0], torch.cat([own.topk(min(100, own.shape[1])).values for own in levels], 1).sigmoid())
