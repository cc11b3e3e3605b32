"""Stochastic depth."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fpn_det.errors import UserError
from fpn_det.models.backbone import Backbone
from fpn_det.models.drop_path import DropPath, with_dropping
from fpn_det.structures import map_tensors
from tests.models.small import lively_model, random_batch, small_settings


def test_layers_drop_independently_at_their_probabilities_and_keep_the_mean():
    layers = [DropPath(0.1), DropPath(0.5)]
    ones = torch.ones(20_000, 2, 1)
    outputs = with_dropping(layers, torch.arange(len(ones)), lambda: [layer(ones) for layer in layers])
    results = torch.stack(outputs).mean((2, 3))
    assert_close((results == 0).float().mean(1), torch.tensor([0.1, 0.5]), rtol=0, atol=0.01)
    assert_close(results.mean(1), torch.ones(2), rtol=0, atol=0.02)
    assert torch.corrcoef(results)[0, 1].abs() < 0.02
    assert layers[1](ones) is ones


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_skips_the_same_images_in_the_backward_pass(reentrant):
    layer = DropPath(0.5)
    ones = torch.ones(64, requires_grad=True)
    [kept] = with_dropping(
        [layer], torch.arange(64), lambda: [checkpoint(lambda x: layer(x).square(), ones, use_reentrant=reentrant) + 0]
    )
    kept.sum().backward()
    assert set(kept.tolist()) == {0, 4}
    assert_close(ones.grad, 2 * kept)
    assert layer.eval()(ones) is ones


@pytest.mark.parametrize("name", ["resnet18", "test_convnext"])
def test_what_an_image_skips_follows_from_its_seed_alone(name):
    settings = small_settings(name)
    settings.backbone.drop_path = 0.8
    model = lively_model(settings).train()
    seen = []
    model.neck.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][-1]))
    batch = random_batch(((32, 64),) * 2)
    with torch.no_grad():
        model(batch)
        model(map_tensors(lambda tensor: tensor[1:], batch))
        model(batch._replace(seeds=batch.seeds + 2))
        model.eval()(batch)
        model.detect(batch.images)
    together, alone, reseeded, evaluated, detected = seen
    assert_close(together[1:], alone, rtol=1e-12, atol=1e-12)
    assert not torch.equal(together, reseeded)
    assert torch.equal(evaluated, detected)


def test_a_resnet_keeps_its_weights_names():
    assert list(Backbone("resnet18", drop_path=0.1).state_dict()) == list(Backbone("resnet18").state_dict())


def test_a_family_without_it_is_refused():
    with pytest.raises(UserError, match="drop_path"):
        Backbone("densenet121", drop_path=0.1)
