"""Layer-wise decay of the learning rate, and each family's own settings."""

from dataclasses import asdict, replace

import pytest
import torch

from fpn_det.config.settings import Overrides, compose
from fpn_det.models.build import build_model
from fpn_det.schema.training import OptimSettings
from fpn_det.training.optim.backbone_rates import with_backbone_rates
from fpn_det.training.optim.optimizer import Optimizer
from tests.models.small import small_settings


def settled(*overrides, saved=None):
    settings = compose("laptop", Overrides.read(overrides))
    optim = with_backbone_rates(settings.train.optim, settings.model, saved)
    return optim.backbone_lr_factor, optim.layer_decay, optim.muon_in_backbone


@pytest.mark.parametrize(
    ("name", "later_blocks"),
    [
        ("test_resnet", {"conv1.0": 4, "layer1.0.conv1": 3, "layer3.0.downsample.1": 1, "layer4.0.bn2": 0}),
        (
            "test_convnext",  # of 1, 2, 4 and 2 blocks
            {"stem_0": 9, "stages_1.downsample.1": 8, "stages_2.blocks.1.mlp.fc1": 4, "stages_3.blocks.1.norm": 0},
        ),
    ],
)
def test_each_block_steps_by_a_fraction_of_the_next_ones_step(name, later_blocks):
    settings = small_settings(name)
    settings.backbone.pretrained = False
    model = build_model(settings, 2).double()
    optimizer = Optimizer(model, OptimSettings(backbone_lr_factor=0.3, layer_decay=0.5, weight_decay=0))
    for weight in model.parameters():
        weight.data.zero_()
        weight.grad = torch.ones_like(weight)
    optimizer.step(torch.tensor(1.0, dtype=torch.float64), None, None)
    for layer, count in later_blocks.items():
        assert model.backbone.body.get_submodule(layer).weight.mean().item() == pytest.approx(-0.3 * 0.5**count)
    assert model.neck.laterals[0].weight.mean().item() == -1


def test_the_backbone_can_stay_on_adamw():
    model = build_model(small_settings("test_resnet"), 2)
    everywhere = Optimizer(model, OptimSettings(name="muon")).by_muon
    after_it = Optimizer(model, OptimSettings(name="muon", muon_in_backbone=False)).by_muon
    assert after_it == {name for name in everywhere if not name.startswith("backbone.")} != everywhere


def test_unset_keys_follow_the_family():
    assert settled("optim=adamw") == (1, 1, True)
    assert settled("optim=adamw", "model=convnext_tiny") == (0.3, 0.85, False)
    assert settled("optim=adamw", "model=convnext_tiny", "model.backbone.pretrained=false") == (1, 1, True)
    assert settled("model.backbone.name=convnext_small", "train.optim.layer_decay=1") == (0.35, 1, False)


def test_a_run_from_before_these_keys_continues_without_them():
    began = OptimSettings(name="muon", backbone_lr_factor=1.0)
    settings = small_settings("convnext_tiny")
    continued = with_backbone_rates(replace(began, backbone_lr_factor=None), settings, began)
    assert asdict(continued) == asdict(began)
    optimizer = Optimizer(build_model(small_settings("test_convnext"), 2), continued)
    assert {group.lr_factor for group in optimizer.groups} == {1}
    assert any(name.startswith("backbone.") for name in optimizer.by_muon)


def test_a_key_that_is_no_longer_given_does_not_take_the_saved_value():
    """Or a run with another value would be reported as the default's."""
    assert settled(saved=OptimSettings(backbone_lr_factor=0.35, layer_decay=0.5, muon_in_backbone=False)) == settled()
