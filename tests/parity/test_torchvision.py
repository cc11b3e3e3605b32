"""With the same weights, conventions and samples, the model is torchvision's, in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.peer import build_peer, first_label, to_peer, with_peer_conventions
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.cpu import support
from fpn_det.models import roi_head, rpn
from fpn_det.ops.boxes import box_area
from fpn_det.ops.sampling import sample_matches
from fpn_det.schema.input import InputSettings
from tests.models.small import CLASSES, lively_model, losses_and_gradients, random_batch, small_settings, with_masks

LOSSES = {
    "rpn_class": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "roi_class": "loss_classifier",
    "roi_box": "loss_box_reg",
    "mask": "loss_mask",
    "retina_class": "classification",
    "retina_box": "bbox_regression",
}


@pytest.fixture(
    params=["resnet18 faster_rcnn", "resnet50 faster_rcnn", "resnet18 mask_rcnn", "resnet18 retinanet", "retinanet v2"]
)
def settings(request):
    if request.param != "retinanet v2":
        return with_peer_conventions(small_settings(*request.param.split()))
    first = with_peer_conventions(small_settings(kind="retinanet"))
    return replace(
        first, neck=replace(first.neck, p6="c5"), retina=replace(first.retina, norm="group", box_loss="giou")
    )


@pytest.fixture(params=["plain", "fast", "fast without CPU kernels"])
def twins(request, settings, monkeypatch):
    ours = lively_model(settings)
    peer = build_peer(settings, InputSettings(), CLASSES).double()
    peer.load_state_dict(to_peer(ours.state_dict(), settings))
    peer.transform.resize = lambda image, target: (image, target)
    peer.transform.image_mean, peer.transform.image_std = ours.backbone.mean.tolist(), ours.backbone.std.tolist()
    if request.param.endswith("kernels"):
        monkeypatch.setattr(support, "is_enabled", lambda: False)
    return ours if request.param == "plain" else accelerate(ours), peer


def peer_images(batch):
    pixels, sizes = batch.images
    return [
        image[:height, :width].permute(2, 0, 1).double() for image, (height, width) in zip(pixels, sizes, strict=True)
    ]


def replay(own_sampler, sample, matches):
    """A sampler for torchvision that repeats our choice, after checking that its own could have made it."""

    def sampler(labels):
        positives, negatives = [], []
        for image, label in enumerate(labels):
            # torchvision has no padding. Ours is neither positive nor negative, and among RoIs only padding is that.
            real = matches.positive[image] | matches.negative[image] | (len(label) == matches.positive.shape[1])
            assert torch.equal(matches.positive[image, real], label > 0)
            assert torch.equal(matches.negative[image, real], label == 0)
            chosen = torch.zeros_like(real).index_fill(0, sample.chosen[image, sample.valid[image]], True)[real]
            positives.append(chosen & (label > 0))
            negatives.append(chosen & (label == 0))
        for ours, theirs in zip((positives, negatives), own_sampler(labels), strict=True):
            assert [mask.sum() for mask in ours] == [mask.sum() for mask in theirs]
        return positives, negatives

    return sampler


def test_losses_and_gradients_are_torchvisions(twins, settings, monkeypatch):
    ours, peer = twins
    batch, bitmaps = with_masks(random_batch(sizes=((64, 120), (50, 70), (90, 81)), counts=(5, 0, 3)))
    for module, stage in (rpn, "rpn"), (roi_head, "roi_heads"):

        def recording(matches, *arguments, name=stage):
            sample, stage = sample_matches(matches, *arguments), getattr(peer, name)
            stage.fg_bg_sampler = replay(stage.fg_bg_sampler, sample, matches)
            return sample

        monkeypatch.setattr(module, "sample_matches", recording)
    losses, gradients = losses_and_gradients(ours, batch)

    # torchvision's objectness labels are float32 whatever the model is, and would round that loss.
    entropy = F.binary_cross_entropy_with_logits
    monkeypatch.setattr(F, entropy.__name__, lambda logits, labels, **how: entropy(logits, labels.double(), **how))
    targets = [
        {"boxes": boxes[valid], "labels": labels[valid] + first_label(settings), "masks": masks[valid, :height, :width]}
        for boxes, labels, valid, masks, (height, width) in zip(
            *batch.targets[:3], bitmaps, batch.images.sizes, strict=True
        )
    ]
    expected = peer.train()(peer_images(batch), targets)
    sum(expected.values()).backward()

    assert_close({LOSSES[name]: loss for name, loss in losses.items()}, expected, rtol=1e-11, atol=0)
    assert all(gradient.abs().max() > 0 for gradient in gradients.values())
    wanted = {name: weight.grad for name, weight in peer.named_parameters() if weight.requires_grad}
    assert_close(to_peer(gradients, settings), wanted, rtol=1e-8, atol=1e-11)


def test_detections_are_torchvisions(twins, settings):
    ours, peer = twins
    batch = random_batch()
    peer.transform.postprocess = lambda detections, *_: detections  # it would rescale by 1, in float32
    with torch.no_grad():
        expected = peer.eval()(peer_images(batch))
    found = ours.detect(batch.images)
    columns = {"boxes": found.boxes, "scores": found.scores, "labels": found.labels + first_label(settings)}
    if settings.has_masks:
        columns["masks"] = found.masks[:, :, None]
    for image, (valid, wanted) in enumerate(zip(found.valid, expected, strict=True)):
        assert valid.sum() > 20 and len(found.labels[image].unique()) > 1
        real = box_area(wanted["boxes"]) > 0  # its RetinaNet also reports boxes that were clipped to nothing
        assert_close(
            {name: column[image, valid] for name, column in columns.items()},
            {name: column[real] for name, column in wanted.items()},
            rtol=0,
            atol=1e-9,
        )
