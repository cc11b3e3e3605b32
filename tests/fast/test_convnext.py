"""ConvNeXt on the CPU's kernels, against timm's own code."""

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from timm.layers import Mlp
from torch import nn
from torch.testing import assert_close

from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.cpu import support
from fpn_det.fast.derived import Convolution
from fpn_det.fast.dispatch import kernels_for
from fpn_det.fast.kernels import TORCH
from fpn_det.fast.modules.convnext import FastConvNeXtBlock
from fpn_det.models.convnext import ConvNeXtBlock, LayerNorm2d
from fpn_det.models.drop_path import DropPath
from fpn_det.models.timm_convnext import adopt_convnext
from tests.ops.random_boxes import seeds

needs_kernels = pytest.mark.skipif(not support.is_enabled(), reason="needs the CPU's kernels")


def timms(conv_mlp=False):
    torch.manual_seed(0)
    options = {"depths": (1, 2, 1, 1), "dims": (16, 32, 48, 16), "conv_mlp": conv_mlp, "drop_path_rate": 0.5}
    network = timm.create_model("convnext_tiny", features_only=True, **options).double().eval()
    for weight in network.parameters():
        nn.init.normal_(weight, std=0.5)
    return network


def ours(conv_mlp=False):
    network = timms(conv_mlp)
    for stage in network.stages_0, network.stages_1, network.stages_2, network.stages_3:
        for block in stage.blocks:
            block.drop_path = DropPath(0.5)
    adopt_convnext(network)
    return network


def results(work, inputs):
    """The output, and the gradients of the inputs."""
    output = work()
    slope = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype)
    return [output, *torch.autograd.grad(output, inputs, slope)]


def maps_and_gradients(network):
    x = torch.randn(2, 3, 32, 96, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return results(lambda: torch.cat([level.flatten() for level in network(x)]), list(network.parameters()))


@pytest.mark.parametrize("conv_mlp", [False, True])
def test_plain_and_fast_give_timms_maps_and_gradients(conv_mlp):
    theirs, plain, fast = timms(conv_mlp), ours(conv_mlp), accelerate(ours(conv_mlp))
    assert list(fast.state_dict()) == list(theirs.state_dict())
    assert sum(isinstance(block, FastConvNeXtBlock) for block in fast.modules()) == 5
    for network in theirs, plain, fast:
        drop_path = network.stages_1.blocks[1].drop_path
        drop_path.scales = torch.tensor([0.0, 2.0])
    theirs.stages_1.blocks[1].drop_path.forward = lambda x: x * drop_path.scales.view(2, 1, 1, 1)
    expected = maps_and_gradients(theirs)
    for network in plain, fast:
        assert_close(maps_and_gradients(network), expected, rtol=1e-9, atol=1e-9)


def test_a_network_stays_timms_where_its_code_does_something_else(monkeypatch):
    monkeypatch.setattr(Mlp, "forward", lambda self, x: self.fc2(self.act(self.fc1(x)) ** 2))
    assert not any(isinstance(layer, ConvNeXtBlock | LayerNorm2d) for layer in ours().modules())


@pytest.mark.parametrize("change", ["mlp", "mlp.fc1", "mlp.act", "drop_path", "norm", "conv_dw", "relu", "code"])
def test_a_hooked_or_edited_block_runs_as_it_is_written(change, monkeypatch):
    plain, fast = (network.stages_0.blocks[0] for network in (ours(), accelerate(ours())))
    x = torch.randn(1, 16, 5, 4, dtype=torch.float64)
    before = fast(x)
    for block in plain, fast:
        if change == "relu":
            block.mlp.act = nn.ReLU()
        elif change == "code":
            monkeypatch.setattr(DropPath, "forward", lambda _, x: -x)
        else:
            block.get_submodule(change).register_forward_hook(lambda _, __, output: -output)
    assert_close(fast(x), plain(x))
    assert not torch.allclose(fast(x), before)


@needs_kernels
@settings(max_examples=12)
@given(seeds, st.integers(1, 2), st.integers(1, 35), st.integers(1, 35), st.sampled_from([16, 112]))
@example(0, 2, 17, 33, 112)
def test_the_kernels_in_float32(seed, count, height, width, channels):
    torch.manual_seed(seed)
    x, y = (torch.randn(count, height, width, channels, requires_grad=True) for _ in range(2))
    bias, gamma = (torch.randn(channels, requires_grad=True) for _ in range(2))
    weight = torch.randn(channels, 1, 7, 7, requires_grad=True)
    layer = Convolution(weight, bias, padding=(3, 3), groups=channels)
    scales = torch.rand(count)
    for work, inputs in [
        (lambda kernels: kernels.convolve(x.permute(0, 3, 1, 2), layer, None, False), [x, weight, bias]),
        (lambda kernels: kernels.layer_norm(x + 3, gamma, bias, 0.1), [x, gamma, bias]),
        (lambda kernels: kernels.gelu(3 * x, bias), [x, bias]),
        (lambda kernels: kernels.add_branch(x, y, bias, gamma, scales), [x, y, bias, gamma]),
    ]:
        found, expected = (results(lambda k=k, work=work: work(k), inputs) for k in (kernels_for(x), TORCH))
        assert isinstance(found[0].grad_fn, torch.autograd.function.BackwardCFunction), "torch did the work"
        for own, other in zip(found, expected, strict=True):
            assert_close(own, other, rtol=0, atol=1e-5 * max(other.abs().max().item(), 1))


@needs_kernels
def test_gelu_is_exact_to_float32_and_keeps_nan():
    x = torch.cat([torch.linspace(-12, 12, 16_000), torch.tensor([1e30, -1e30, 0, torch.nan] * 4)]).view(-1, 16)
    assert_close(
        kernels_for(x).gelu(x.clone(), torch.zeros(16)),
        F.gelu(x.double()).float(),
        rtol=2e-7,
        atol=3e-7,
        equal_nan=True,
    )
