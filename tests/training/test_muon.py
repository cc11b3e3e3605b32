import pytest
import torch
from torch.testing import assert_close

from fpn_det.models.build import build_model
from fpn_det.models.outputs import Output
from fpn_det.schema.training import OptimSettings
from fpn_det.training.optim import muon
from fpn_det.training.optim.optimizer import Optimizer
from tests.models.small import small_settings


def orthogonalise(x):
    return muon.whiteners([x[None]])[0][0] @ x


@pytest.mark.parametrize("shape", [(16, 300), (64, 64), (60, 7), (1, 5)])
@pytest.mark.parametrize("weakest", [1, 1e-2, 1e-9])
def test_singular_values_follow_the_polynomial_and_their_vectors_stay(shape, weakest):
    torch.manual_seed(0)
    u, s, v = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    s = s * weakest ** torch.linspace(0, 1, len(s))
    x, s = u * s @ v, s / s.norm()
    for _ in range(muon.ITERATIONS):
        s = sum(c * s**power for c, power in zip(muon.POLYNOMIAL, (1, 3, 5), strict=True))
    assert_close(orthogonalise(x), u * s @ v)
    assert torch.dist(orthogonalise(x.float()), u * s @ v) < 0.02 * s.norm()


def test_a_gradient_of_zeros_gives_no_update():
    assert not orthogonalise(torch.zeros(4, 9)).any()


def test_three_steps_are_those_of_torchs_muon_on_each_block_of_rows():
    torch.manual_seed(0)
    starts = [torch.randn(128, 8, 3, 3), torch.randn(64, 100), torch.randn(96, 20, 1, 1)]

    def blocks(tensors):
        return [
            part.flatten(1) for tensor, count in zip(tensors, (2, 1, 2), strict=True) for part in tensor.chunk(count)
        ]

    ours, theirs = [start.clone() for start in starts], [block.clone() for block in blocks(starts)]
    momenta = [torch.zeros_like(start) for start in starts]
    scale = muon.RMS / 0.2  # torch's figure
    reference = torch.optim.Muon(theirs, 0.1 * scale, 0.05 / scale, muon.MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        gradients = [torch.randn_like(start) for start in starts]
        for weight, gradient in zip(ours + theirs, gradients + blocks(gradients), strict=True):
            weight.grad = gradient.clone()
        muon.muon(ours, [weight.grad for weight in ours], momenta, lr=0.1, weight_decay=0.05)
        reference.step()
    for own, other, start in zip(blocks(ours), theirs, blocks(starts), strict=True):
        assert torch.dist(own, other) < 0.03 * torch.dist(own, start)  # torch's is in bfloat16


def test_it_leaves_outputs_norms_and_the_backbones_largest_layers_to_adamw():
    model = build_model(small_settings(), 2)
    weights = {name for name, weight in model.named_parameters() if weight.requires_grad and not name.endswith("bias")}
    left = weights - Optimizer(model, OptimSettings(name="muon")).by_muon
    outputs = ["rpn.head.objectness", "rpn.head.deltas", "roi_head.head.classes", "roi_head.head.deltas"]
    largest = [f"backbone.body.layer4.{block}.conv{conv}" for block in (0, 1) for conv in (1, 2)]
    assert left == {f"{layer}.weight" for layer in outputs + largest}


def test_a_resumed_run_keeps_each_weights_rule_when_a_head_declares_other_outputs():
    model = build_model(small_settings("test_resnet"), 2)
    began = Optimizer(model, OptimSettings(name="muon"))
    model.roi_head.head.output_layers = {"fc2": Output()}
    resumed = Optimizer(model, OptimSettings(name="muon"))
    assert resumed.groups != began.groups
    resumed.load_state_dict(began.state_dict())
    assert resumed.groups == began.groups
