import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.testing import assert_close
from torchvision.ops import FeaturePyramidNetwork

import fpn_det
from fpn_det.errors import UserError
from fpn_det.fast.accelerate import accelerate
from fpn_det.models.build import build_backbone, with_detection_cap
from fpn_det.schema.model import ModelSettings
from fpn_det.schema.pyramid import BackboneSettings
from fpn_det.weights.imagenet import load_imagenet_weights
from tests.models.small import lively_model, losses_and_gradients, random_batch, small_settings


@pytest.fixture(params=["plain", "fast"])
def model(request):
    model = lively_model(small_settings("test_resnet"), torch.float32)
    return accelerate(model) if request.param == "fast" else model


def odd_maps():
    return [torch.randn(2, channels, *size) for channels, size in [(4, (37, 21)), (8, (19, 11)), (12, (10, 6))]]


def test_the_fpn_alone_is_torchvisions_on_odd_sizes():
    ours, theirs, maps = fpn_det.FPN([4, 8, 12], 16), FeaturePyramidNetwork([4, 8, 12], 16), odd_maps()
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    assert_close(ours(maps), list(theirs(dict(enumerate(maps))).values()))


def test_p6_and_bilinear_upsampling_are_options():
    maps = odd_maps()
    *_, p5, p6 = fpn_det.FPN([4, 8, 12], 16, p6="subsample")(maps)
    assert torch.equal(p6, p5[..., ::2, ::2])
    neck = fpn_det.FPN([4, 8, 12], 16, upsample="bilinear", p6="conv")
    _, p4, p5, p6 = neck(maps)
    top_down = F.interpolate(neck.laterals[2](maps[2]), (19, 11), mode="bilinear")
    assert_close(p4, neck.outputs[1](neck.laterals[1](maps[1]) + top_down))
    assert_close(p6, F.conv2d(p5, neck.p6.weight, neck.p6.bias, stride=2, padding=1))


@pytest.mark.parametrize("sizes", [((64, 90), (70, 40)), ((1, 1), (3, 200))])
def test_images_without_objects_give_finite_losses_and_every_gradient(model, sizes):
    losses, gradients = losses_and_gradients(model, random_batch(sizes, (0, 0), torch.float32))
    assert losses["rpn_class"] > 0 and losses["rpn_box"] == losses["roi_box"] == 0
    assert all(value.isfinite().all() for value in [*losses.values(), *gradients.values()])


def test_a_weight_that_is_not_a_number_reaches_the_losses(model):
    with torch.no_grad():
        next(model.backbone.parameters())[0] = torch.nan
    losses, _ = losses_and_gradients(model, random_batch(dtype=torch.float32))
    assert all(loss.isnan() for loss in losses.values())


def test_an_images_detections_do_not_depend_on_its_batch(model):
    images = random_batch(((90, 120), (96, 128))).images
    together, alone = model.double().eval().detect(images), model.detect(images._make(part[1:] for part in images))
    assert_close([part[1:] for part in together[:4]], list(alone[:4]))


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50", "resnet101"])
def test_by_default_the_stem_the_first_stage_and_all_batchnorm_are_frozen(name):
    with torch.device("meta"):
        body = build_backbone(BackboneSettings(name)).body
    trained = [key for key, weight in body.named_parameters() if weight.requires_grad]
    assert {key.split(".")[0] for key in trained} == {"layer2", "layer3", "layer4"}
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in body.modules())


def test_a_backbone_from_random_weights_trains_whole():
    body = build_backbone(BackboneSettings("test_resnet", pretrained=False)).body
    assert all(weight.requires_grad for weight in body.parameters()) and isinstance(body.bn1, torch.nn.BatchNorm2d)


@pytest.mark.parametrize("name", ["test_resnet", "mobilenetv3_small_050"])
def test_a_local_file_gives_the_classifiers_features_and_a_wrong_one_is_refused(name, tmp_path):
    classifier, images = timm.create_model(name).eval(), random_batch().images
    weights = classifier.state_dict()
    settings = BackboneSettings(name, weights=str(tmp_path / "weights.safetensors"))
    backbone = build_backbone(settings)
    save_file(weights, settings.weights)
    load_imagenet_weights(backbone, settings)
    assert_close(backbone(images)[-1], classifier.forward_features(backbone.normalise(images)))

    save_file(dict(list(weights.items())[1:]), settings.weights)
    with pytest.raises(UserError, match=r"weights\.safetensors"):
        load_imagenet_weights(backbone, settings)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_scripts_checkpoint_gives_the_backbone_in_either_of_torchs_formats(zipped, tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    settings = BackboneSettings("test_resnet", weights=str(tmp_path / "weights.pth"))
    saved = {"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in weights.items()}}
    torch.save(saved, settings.weights, _use_new_zipfile_serialization=zipped)
    backbone = build_backbone(settings)
    load_imagenet_weights(backbone, settings)
    assert torch.equal(backbone.body.conv1[0].weight, weights["conv1.0.weight"])


@pytest.mark.parametrize("name", ["resnet5", "resnet50.no_such_weights", "hf-hub:timm/resnet18", "test_vit"])
def test_an_unusable_backbone_is_named(name):
    with pytest.raises(UserError, match=r"model\.backbone\.name"):
        build_backbone(BackboneSettings(name))


def test_caps_rise_only_for_crowded_data():
    assert with_detection_cap(ModelSettings(), 100) == ModelSettings()
    crowded = with_detection_cap(ModelSettings(), 300)
    assert (crowded.detect.max_detections, crowded.rpn.test_proposals, crowded.rpn.test_candidates) == (300, 3000, 3000)
