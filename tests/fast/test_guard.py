"""The code that a user reads and edits decides the result."""

import copy
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fpn_det
from fpn_det.fast import guard, originals
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.cpu import support
from fpn_det.fast.cpu.ops import convolve
from fpn_det.fast.gpu.capture import obstacle
from fpn_det.models import backbone, fpn, layers, losses, mask_head, resnet, retinanet, rpn
from fpn_det.ops import matching, nms, roi_align
from tests.models.small import KINDS, lively_model, losses_and_gradients, random_batch, small_settings, with_masks

close = partial(assert_close, rtol=1e-8, atol=1e-10)
BATCH, _ = with_masks(random_batch(((40, 70), (33, 50)), (3, 2)))


@pytest.fixture(autouse=True)
def nothing_said_yet():
    guard.say_once.cache_clear()


def pair(kind="mask_rcnn", name="resnet18", norm="frozen"):
    settings = small_settings(name, kind)
    settings.neck.norm, settings.roi.samples, settings.mask.convs = norm, 16, 1
    plain = lively_model(settings)
    return plain, accelerate(copy.deepcopy(plain))


def test_the_digests_are_those_of_the_code():
    assert originals.FILE.read_text() == originals.listing(), "Bring the fast path into line, and run `make originals`."


@pytest.mark.parametrize("kind", KINDS)
def test_an_untouched_model_is_fast_throughout(kind, caplog):
    _, fast = pair(kind)
    fast(BATCH), fast.detect(BATCH.images)
    assert not [message for message in caplog.messages if not message.startswith("Compiling kernels")]
    assert not obstacle(fast)


def scaled(function):
    return lambda *arguments: 0.9 * function(*arguments)


def each_scaled(function):
    return lambda *arguments: [0.9 * part for part in function(*arguments)]


EDITS = [
    (rpn.RPNHead, "hidden", lambda _: lambda self, features: F.gelu(self.conv(features))),
    (rpn.RPNHead, "guess", lambda old: lambda self, level, features: old(self, level, (level + 1) * features)),
    (resnet.BasicBlock, "forward", scaled),
    (resnet.ResNet, "forward", each_scaled),
    (backbone.Backbone, "normalise", scaled),
    (layers.FrozenBatchNorm2d, "forward", scaled),
    (layers.ConvNorm, "forward", scaled),
    (fpn.FPN, "enlarge", scaled),
    (mask_head.MaskHead, "forward", scaled),
    (roi_align.PyramidRoIAlign, "forward", scaled),
    (matching, "pairwise_iou", scaled),
    (nms.NMS, "survivors", lambda _: lambda self, boxes, groups, order, counts, cap: order % 2 == 0),
    (retinanet.RetinaHead, "tower", scaled),
    (losses.FocalLoss, "cost", scaled),
]


@pytest.mark.parametrize(("owner", "name", "edit"), EDITS, ids=[f"{owner.__name__}.{name}" for owner, name, _ in EDITS])
def test_an_edit_takes_effect_and_is_said_once(owner, name, edit, monkeypatch, caplog):
    plain, fast = pair("retinanet" if owner in (retinanet.RetinaHead, losses.FocalLoss) else "mask_rcnn")
    before = fast(BATCH)
    monkeypatch.setattr(owner, name, edit(getattr(owner, name)))
    after = losses_and_gradients(fast, BATCH)
    close(after, losses_and_gradients(plain, BATCH))
    assert abs(sum(after[0].values()) - sum(before.values())) > 1e-6
    assert caplog.messages and len(set(caplog.messages)) == len(caplog.messages)
    assert all(f"`{name}` has been edited" in message for message in caplog.messages)
    assert name in obstacle(fast)


def test_an_edit_of_the_source_file_takes_effect(tmp_path):
    shutil.copytree(Path(fpn_det.__file__).parent, tmp_path / "fpn_det", ignore=shutil.ignore_patterns("__pycache__"))
    file = tmp_path / "fpn_det/models/rpn.py"
    file.write_text(file.read_text().replace("F.relu(", "F.gelu("))
    program = """if True:
        import torch
        from fpn_det.fast.accelerate import accelerate
        from fpn_det.models.rpn import RPNHead
        head, x = RPNHead(3, 1), torch.randn(1, 3, 4, 4)
        torch.testing.assert_close(accelerate(head).hidden(x), torch.nn.functional.gelu(head.conv(x)))
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "`hidden` has been edited, so RPNHead runs as it is written" in done.stderr


@pytest.mark.parametrize(("kind", "name"), [("mask_rcnn", "resnet14t"), ("retinanet", "resnet18")])
@pytest.mark.parametrize("part", [0, 1, 2])
def test_every_hook_fires_and_sees_what_the_plain_model_shows(kind, name, part):
    """A third of the modules at a time, so that each hook has fast neighbours."""
    results = []
    for model in pair(kind, name):
        seen = []

        def look(path, _, given, output, seen=seen):
            seen.append((path, output.detach().clone() if torch.is_tensor(output) and "nms" not in path else None))

        for path, module in list(model.named_modules())[part::3]:
            module.register_forward_hook(partial(look, path))
        results.append((losses_and_gradients(model, BATCH), sorted(seen, key=lambda pair: pair[0])))
    (theirs, wanted), (ours, found) = results
    assert [path for path, _ in found] == [path for path, _ in wanted]
    close([ours, [output for _, output in found]], [theirs, [output for _, output in wanted]])


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def other_layers(model):
    torch.manual_seed(0)
    model.backbone.body.layer3[0].conv2.__class__ = model.neck.laterals[0].__class__ = Doubled
    model.backbone.body.layer2[1].conv1.padding_mode = "reflect"
    model.rpn.head.conv = nn.Conv2d(32, 32, 3, padding=2, dilation=2).double()
    model.mask_head.enlarge = nn.ConvTranspose2d(16, 16, 4, stride=2, padding=1).double()
    model.backbone.body.act1 = nn.GELU()


def a_method_of_one_layer(model):
    model.rpn.head.hidden = lambda features: model.rpn.head.conv(features).tanh()


def recomputed_stages(model):
    for stage in model.backbone.body.layer2, model.backbone.body.layer3:
        stage.forward = partial(checkpoint, stage.forward, use_reentrant=False)


@pytest.mark.parametrize("change", [other_layers, a_method_of_one_layer, recomputed_stages])
def test_changes_to_one_model_take_effect(change, monkeypatch):
    monkeypatch.setattr(convolve, "LARGE_OUTPUT", 0)
    plain, fast = pair(name="resnet50" if change is recomputed_stages else "resnet18", norm=None)
    change(plain), change(fast)
    close(losses_and_gradients(fast, BATCH), losses_and_gradients(plain, BATCH))


@pytest.mark.skipif(not support.is_enabled(), reason="the CPU kernels do not run on this platform")
@pytest.mark.parametrize("missing", ["numba", "llvmlite"])
def test_without_the_compiler_torch_takes_over_and_one_line_says_so(missing, tmp_path):
    program = f"""if True:
        import sys; sys.modules[{missing!r}] = None
        import copy, torch
        from fpn_det.fast.accelerate import accelerate
        from tests.models.small import *
        plain = lively_model(small_settings())
        both = (losses_and_gradients(model, random_batch()) for model in (accelerate(copy.deepcopy(plain)), plain))
        torch.testing.assert_close(*both)
    """
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [line] = done.stderr.splitlines()
    assert line.startswith("Using torch's own operators") and missing in line
