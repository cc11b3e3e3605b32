import copy

import pytest
import torch
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fpn_det.models.outputs import Output
from fpn_det.schema.training import OptimSettings, TrainSettings
from fpn_det.structures import Batch, Images, Targets
from fpn_det.training.optim.muon import muon
from fpn_det.training.parallel import _swap_norms
from fpn_det.training.step import TrainStep

CPU = torch.device("cpu")


class Crosswise(torch.autograd.Function):
    """Hands back a gradient that is not laid out as a channels-last weight is."""

    forward = staticmethod(lambda _, weight: weight.clone())
    backward = staticmethod(lambda _, gradient: gradient.contiguous())


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5))
        self.neck = nn.Conv2d(5, 5, 3, padding=1)
        self.deltas = nn.Conv2d(5, 4, 3, bias=False)
        nn.init.normal_(self.deltas.weight)
        self.output_layers = {"deltas": Output()}

    head = property(lambda self: self.deltas.weight)

    def forward(self, batch):
        features = self.neck(self.backbone(batch.images.pixels.permute(0, 3, 1, 2)))
        return {"loss": nn.functional.conv2d(features, Crosswise.apply(self.head)).float().square().mean()}


def batch(seed):
    pixels, rest = torch.randn(2, 9, 9, 3, generator=torch.Generator().manual_seed(seed)), torch.zeros(2)
    return Batch(Images(pixels, rest), Targets(rest, rest, rest), rest)


def settings(name, **more):
    optim = OptimSettings(name, 0.01, 2, backbone_lr_factor=0.5, weight_decay=0.1, clip_norm=5)
    return TrainSettings(optim=optim, **more)


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_fused_steps_on_channels_last_weights_equal_plain_ones(name):
    model, plain = Toy().to(memory_format=torch.channels_last), Toy()
    step = TrainStep(model, settings(name), CPU)
    groups = [
        {"params": [plain.backbone[0].weight], "lr": 0.005},
        {"params": [*plain.backbone[1].parameters()], "lr": 0.005, "weight_decay": 0},
        {"params": [plain.head, plain.neck.bias], "lr": 0.01},
        {"params": [plain.neck.weight], "lr": 0.01},
    ]
    kind, more = (torch.optim.SGD, {"momentum": 0.9}) if name == "sgd" else (torch.optim.AdamW, {})
    by_muon = {plain.backbone[0].weight, plain.neck.weight} if name == "muon" else set()
    optimizer = kind([group for group in groups if group["params"][0] not in by_muon], weight_decay=0.1, **more)
    momenta = {weight: torch.zeros_like(weight) for weight in by_muon}
    for seed in range(4):
        version = model.head._version
        report = step([batch(seed)])
        plain.zero_grad()
        plain(batch(seed))["loss"].backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 5)
        optimizer.step()
        for weight, lr in ((group["params"][0], group["lr"]) for group in groups if group["params"][0] in by_muon):
            muon([weight.detach()], [weight.grad], [momenta[weight]], lr, 0.1)
        assert model.head._version > version
        torch.testing.assert_close(report["gradient_norm"], norm, rtol=1e-4, atol=0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_saved_state_continues_in_another_memory_layout(name):
    first = TrainStep(Toy(), settings(name), CPU)
    second = TrainStep(Toy().to(memory_format=torch.channels_last), settings(name), CPU)
    for seed in range(3):
        first([batch(seed)])
    second.load_state_dict(first.inference_weights(), first.state_dict(), 3)
    for step in first, second:
        step([batch(3)])
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())
    torch.testing.assert_close(second.inference_weights(), first.inference_weights())


def test_the_average_follows_closely_at_first_and_then_at_its_decay():
    step, wanted = TrainStep(Toy(), settings("sgd", ema_decay=0.2), CPU), None
    for seed, decay in enumerate([0, 1 / 10, 2 / 11, 0.2, 0.2]):
        step([batch(seed)])
        now = copy.deepcopy(step.model.state_dict())
        now = {name: now[name] for name in ("deltas.weight", "backbone.1.running_var")}
        wanted = {name: decay * (wanted or now)[name] + (1 - decay) * now[name] for name in now}
    torch.testing.assert_close({name: step.inference_weights()[name] for name in wanted}, wanted)


@pytest.mark.parametrize("name", ["sgd", "muon"])
def test_the_loss_scaler_skips_an_overflow_and_goes_on(name):
    step = TrainStep(Toy(), settings(name, precision="float16"), CPU)
    step.scaler.load_state_dict(step.scaler.state_dict() | {"scale": 2.0**22})
    start = step.model.head.detach().clone()
    assert step([batch(0)])["gradient_norm"] == 0
    assert torch.equal(step.model.head, start)
    assert any(step([batch(0)])["gradient_norm"] > 0 for _ in range(12))
    assert 0 < torch.dist(step.model.head, start) < 0.2


@pytest.mark.parametrize(("name", "precision"), [("sgd", "float16"), ("adamw", "bfloat16"), ("muon", "bfloat16")])
def test_a_step_reads_no_value_on_the_host(name, precision):
    called = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    step, batches = TrainStep(Toy(), settings(name, precision=precision), CPU), [batch(0), batch(1)]
    with Watch():
        step(batches)
    assert called & {"_fused_sgd_", "_fused_adamw_"}
    assert not called & {"_local_scalar_dense", "nonzero", "equal"}


def test_sync_batch_norm_keeps_the_weights_and_a_layers_activation():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Sequential(BatchNormAct2d(3)), nn.BatchNorm2d(3).eval())
    before = dict(model.named_parameters())
    _swap_norms(model)
    assert [type(model[0]), type(model[1][0]), type(model[2])] == [nn.SyncBatchNorm, SyncBatchNormAct, nn.BatchNorm2d]
    assert all(weight is before[name] for name, weight in model.named_parameters())
