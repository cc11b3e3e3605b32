"""With the same weights, conventions and samples, the model is torchvision's, in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fpn_det.benchmark.peer import build_peer, to_peer, with_peer_conventions
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.cpu import support
from fpn_det.models import roi_head, rpn
from fpn_det.ops.sampling import sample_matches
from fpn_det.schema.model import InputSettings
from tests.models.small import CLASSES, lively_model, losses_and_gradients, random_batch, small_settings

LOSSES = {
    "rpn_class": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "roi_class": "loss_classifier",
    "roi_box": "loss_box_reg",
}


@pytest.fixture(params=["resnet18", "resnet50"])
def backbone(request):
    return request.param


@pytest.fixture(params=["plain", "fast", "fast without CPU kernels"])
def twins(request, backbone, monkeypatch):
    settings = with_peer_conventions(small_settings(backbone))
    ours = lively_model(settings)
    peer = build_peer(settings, InputSettings(), CLASSES).double()
    peer.load_state_dict(to_peer(ours.state_dict(), settings))
    peer.transform.resize = lambda image, target: (image, target)
    peer.transform.image_mean, peer.transform.image_std = ours.backbone.mean.tolist(), ours.backbone.std.tolist()
    if request.param.endswith("kernels"):
        monkeypatch.setattr(support, "ENABLED", False)
    return ours if request.param == "plain" else accelerate(ours), peer, settings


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


def test_losses_and_gradients_are_torchvisions(twins, monkeypatch):
    ours, peer, settings = twins
    batch = random_batch()
    for module, stage in (rpn, peer.rpn), (roi_head, peer.roi_heads):

        def recording(matches, *arguments, stage=stage):
            sample = sample_matches(matches, *arguments)
            stage.fg_bg_sampler = replay(stage.fg_bg_sampler, sample, matches)
            return sample

        monkeypatch.setattr(module, "sample_matches", recording)
    losses, gradients = losses_and_gradients(ours, batch)

    # torchvision's objectness labels are float32 whatever the model is, and would round that loss.
    entropy = F.binary_cross_entropy_with_logits
    monkeypatch.setattr(F, "binary_cross_entropy_with_logits", lambda logits, labels: entropy(logits, labels.double()))
    targets = [{"boxes": b[valid], "labels": k[valid] + 1} for b, k, valid in zip(*batch.targets[:3], strict=True)]
    expected = peer.train()(peer_images(batch), targets)
    sum(expected.values()).backward()

    assert_close({LOSSES[name]: loss for name, loss in losses.items()}, expected, rtol=1e-11, atol=0)
    assert all(gradient.abs().max() > 0 for gradient in gradients.values())
    wanted = {name: weight.grad for name, weight in peer.named_parameters() if weight.requires_grad}
    assert_close(to_peer(gradients, settings), wanted, rtol=1e-8, atol=1e-11)


def test_detections_are_torchvisions(twins):
    ours, peer, _ = twins
    batch = random_batch()
    peer.transform.postprocess = lambda detections, *_: detections  # it would rescale by 1, in float32
    with torch.no_grad():
        expected = peer.eval()(peer_images(batch))
    for (boxes, scores, labels, valid), wanted in zip(
        zip(*ours.detect(batch.images), strict=True), expected, strict=True
    ):
        assert valid.sum() > 20 and len(labels.unique()) > 1
        assert_close(
            {"boxes": boxes[valid], "scores": scores[valid], "labels": labels[valid] + 1}, wanted, rtol=0, atol=1e-9
        )
