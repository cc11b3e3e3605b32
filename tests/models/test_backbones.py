"""Our ResNet against timm's, and timm's other families as backbones."""

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from fpn_det.errors import UserError
from fpn_det.fast.accelerate import accelerate
from fpn_det.models import resnet
from fpn_det.models.backbone import Backbone
from fpn_det.models.build import build_model
from fpn_det.records import Classes
from fpn_det.schema.input import InputSettings
from fpn_det.weights.checkpoint import Checkpoint, _Undrawn, read_checkpoint
from tests.models.small import CLASSES, losses_and_gradients, random_batch, small_settings


def shapes(module):
    return [(name, weight.shape) for name, weight in module.state_dict().items()]


def trained(backbone):
    return [name for name, weight in backbone.body.named_parameters() if weight.requires_grad]


@pytest.mark.parametrize("name", resnet.RESNETS)
def test_our_resnets_have_timms_layers_and_pixel_statistics(name):
    with torch.device("meta"):
        ours = resnet.resnet(name)
        assert shapes(ours.network) == shapes(timm.create_model(name, features_only=True))
    for tagged in (known for known in resnet.NAMES if known.partition(".")[0] == name):
        source = timm.get_pretrained_cfg(tagged)
        assert (source.mean, source.std) == (ours.mean, ours.std)


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "test_resnet"])
def test_resnets_start_as_timms_do_and_give_its_maps(name):
    torch.manual_seed(0)
    ours, theirs = Backbone(name, 0, False), timm.create_model(name, features_only=True)
    for own, other in zip(ours.body.parameters(), theirs.parameters(), strict=True):
        assert_close(torch.std_mean(own), torch.std_mean(other), rtol=0.15, atol=0.015 if own.ndim > 1 else 0)
        if own.ndim == 1:
            nn.init.uniform_(other, 0.1, 0.5)
    ours.body.load_state_dict(theirs.state_dict())
    images = random_batch(((40, 64),) * 2).images
    assert_close(ours(images), theirs(ours.normalise(images))[1:], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "stem", "first_stage"),
    [
        ("resnet18", "conv1", "layer1"),
        ("mobilenetv3_small_050", "conv_stem", "blocks.0"),
        ("test_convnext", "stem_", "stages_0"),
    ],
)
def test_the_stem_freezes_first_and_then_c2(name, stem, first_stage):
    everything = trained(Backbone(name, 0))
    for stages, starts in (1, stem), (2, (stem, first_stage)):
        assert trained(Backbone(name, stages)) == [weight for weight in everything if not weight.startswith(starts)]
    assert trained(Backbone(name, 5)) == []


def test_a_frozen_stage_keeps_its_statistics_and_its_activations():
    torch.manual_seed(0)
    backbone, images = Backbone("mobilenetv3_small_050", 2, frozen_norm=False), random_batch().images
    plain = timm.create_model("mobilenetv3_small_050", features_only=True).eval()
    plain.load_state_dict(plain.state_dict() | backbone.body.state_dict())
    assert_close(backbone.train()(images)[0], plain(backbone.normalise(images))[1])
    assert any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules())


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_other_families_train_save_and_detect_at_any_size(name, tmp_path):
    torch.manual_seed(0)
    settings = small_settings(name)
    model = accelerate(build_model(settings, CLASSES))
    losses, gradients = losses_and_gradients(model, random_batch(((40, 70),), (2,), torch.float32))
    assert all(value.isfinite().all() for value in [*losses.values(), *gradients.values()])
    classes = Classes(tuple("abcd"), (1, 2, 3, 4))
    Checkpoint(tmp_path / "model.pt", model.state_dict(), settings, InputSettings(), classes).write()
    loaded = read_checkpoint(tmp_path / "model.pt").build()
    for size in (250, 30), (20, 20):
        images = random_batch((size,), (1,)).images
        with torch.no_grad():
            assert_close(loaded.pyramid(images), model.eval().pyramid(images), rtol=1e-3, atol=1e-3)


def test_a_family_that_draws_truncated_normals_loads():
    """Loading skips the random draws, and such a draw repeats until its numbers are in range."""
    with _Undrawn():
        weight = nn.init.trunc_normal_(torch.full([50], torch.nan))
    assert weight.abs().max() <= 2


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("test_vit", r"strides \[16, 16, 16\]"),
        ("efficientformerv2_s0", "does not take images of any size"),
        ("mobilevitv2_050", "anchors would be misplaced"),
    ],
)
def test_a_model_that_cannot_serve_is_refused_with_the_reason(name, reason):
    with pytest.raises(UserError, match=rf"model\.backbone\.name: .*{name}.*{reason}"):
        Backbone(name)
