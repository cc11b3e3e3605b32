"""`init=` and `finetune`: the weights bring their architecture, and classes of the same name keep their rows."""

import logging
import socket
from dataclasses import replace
from pathlib import Path
from urllib.error import URLError

import pytest
import timm
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fpn_det
from fpn_det.config.chosen import chosen_keys
from fpn_det.config.settings import Overrides
from fpn_det.data.generated import SHAPES, write_shapes
from fpn_det.errors import UserError
from fpn_det.models.box_head import BoxHead
from fpn_det.models.build import build_model
from fpn_det.models.mask_head import MaskHead
from fpn_det.models.retinanet import RetinaHead
from fpn_det.models.weight_groups import components_of
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.training.run.initialise import follow_init, initial_weights
from fpn_det.weights.checkpoint import Checkpoint, read_checkpoint
from fpn_det.weights.transfer import adopt_weights
from tests.models.small import KINDS, small_settings
from tests.weights import peers

QUICK = [
    *("device=cpu", "fast=false", "data.workers=0", "input.short_sides=[64]", "input.max_side=64"),
    *("train.batch_size=1", "train.max_steps=1", "optim=sgd", "train.optim.lr=1e-30", "train.ema_decay=0"),
    *("model.roi.samples=8", "model.rpn.test_proposals=8", "model.backbone.frozen_stages=5"),
]
V2_FILE = "fasterrcnn_resnet50_fpn_v2_coco-dd69338a.pth"


@pytest.fixture
def train(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        assert socket.getdefaulttimeout() <= 10
        raise URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", unreachable)
    root = write_shapes(tmp_path / "shapes", {"train": 2, "val": 1})
    return lambda config, *keys: fpn_det.train(
        config, [*QUICK, f"data.root={root}", f"output={tmp_path / 'run'}", *keys]
    )


def test_a_foreign_file_brings_its_architecture_and_the_run_resumes(train, tmp_path):
    theirs, path = peers.enliven(peers.small_peer()).state_dict(), tmp_path / "theirs.pth"
    torch.save(theirs, path)
    keys = f"init={path}", f"convert.classes=[a,b,{list(SHAPES)[1]}]", "model.roi.sampling_ratio=1"
    run = train(None, *keys)
    model = yaml.safe_load((run.output / "config.yaml").read_text())["model"]
    assert (model["backbone"]["name"], model["anchors"]["convention"]) == ("resnet18", "torchvision")
    assert (model["roi"]["hidden"], model["roi"]["aligned"], model["roi"]["sampling_ratio"]) == (16, False, 1)
    rows = read_checkpoint(run.last).model["roi_head.head.classes.weight"]
    torch.testing.assert_close(rows[[1, -1]], theirs["roi_heads.box_predictor.cls_score.weight"][[3, 0]])

    path.unlink()
    assert read_checkpoint(train(None, *keys, "train.max_steps=2").last).step == 2
    with pytest.raises(UserError, match=r"roi\.aligned was False and is now True"):
        train(None, *keys, "train.max_steps=2", "model.roi.aligned=true")


@pytest.mark.parametrize(
    ("config", "key", "words"),
    [("laptop", "seed=0", "neck.channels was 256"), (None, "model.roi.hidden=1024", "hidden was 16 and is now 1024")],
)
def test_a_clash_with_what_was_asked_for_is_an_error(train, tmp_path, config, key, words):
    torch.save(peers.blank(peers.small_peer()), tmp_path / "theirs.pth")
    with pytest.raises(UserError, match=f"do not fit.*{words}.*Remove those keys"):
        train(config, f"init={tmp_path / 'theirs.pth'}", key)
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_finetune_goes_through_torchvisions_cache(train, tmp_path):
    with pytest.raises(UserError, match=f"no route.*save it as .*{V2_FILE}.*init=FILE.*laptop"):
        train("finetune")
    assert socket.getdefaulttimeout() is None
    cached = tmp_path / "torch" / "hub" / "checkpoints" / V2_FILE
    cached.write_bytes(b"half")
    with pytest.raises(UserError, match=r"is damaged\. Delete it"):
        train("finetune")
    torch.save(peers.enliven(peers.small_peer(classes=90)).state_dict(), cached)
    last = read_checkpoint(train("finetune").last)
    assert (last.model_settings.roi.hidden, len(last.model["roi_head.head.classes.bias"])) == (16, len(SHAPES) + 1)
    with pytest.raises(UserError, match="no weights called torchvision:vgg16"):
        train(None, "init=torchvision:vgg16", f"output={tmp_path / 'other'}")


def test_chosen_keys_are_the_users_and_not_the_defaults(tmp_path):
    def chosen(config, *overrides):
        return chosen_keys(config, Overrides.read(overrides)) & {
            key for part in components_of(Settings().model) for key in part.keys
        }

    (tmp_path / "mine.yaml").write_text("model: {neck: {channels: 256}}")
    assert chosen(None) == chosen("finetune") == set()
    assert chosen(tmp_path / "mine.yaml") == {"model.neck.channels"}
    assert chosen(None, "model=resnet50", "model.anchors.ratios.0=1") >= {"model.backbone.name", "model.anchors.ratios"}
    assert "model.roi.hidden" in chosen("laptop")


NAMES = st.lists(st.sampled_from("abcdeA"), min_size=1, unique=True).map(lambda n: Classes(tuple(n), tuple(n)))


def heads(kind, classes, unused=0, class_agnostic=False):
    """A model that has only its heads."""
    settings = small_settings("test_resnet", kind)
    settings.roi.unused_classes = unused
    settings.roi.class_agnostic = settings.mask.class_agnostic = class_agnostic
    model = nn.Module()
    if kind == "retinanet":
        model.head = RetinaHead(2, 3, len(classes), settings.retina)
    else:
        model.roi_head = nn.ModuleDict({"head": BoxHead(2, len(classes), settings.roi)})
        model.mask_head = MaskHead(2, len(classes), settings.mask)
    return Settings(model=settings), model


@given(NAMES, NAMES, st.integers(0, 2), st.sampled_from(["mask_rcnn", "retinanet"]))
def test_rows_follow_their_names(old, new, unused, kind):
    def biases(classes, unused, value):
        rows = torch.tensor([value(name) for name in classes.names])
        if kind == "retinanet":
            return {"head.classes.bias": torch.cat([rows, 2 * rows, 3 * rows])}  # of three anchors
        return {
            "roi_head.head.classes.bias": torch.cat([rows, torch.full([unused], -1.0), torch.tensor([value("~")])]),
            "roi_head.head.deltas.bias": rows.repeat_interleave(4),
            "mask_head.masks.bias": rows,
        }

    settings, model = heads(kind, new)
    model.load_state_dict(biases(new, 0, lambda _: 0.0), strict=False)
    trained = heads(kind, old, unused)[1].state_dict() | biases(old, unused, lambda name: float(ord(name)))
    adopted = adopt_weights(model, settings, new, Checkpoint(Path(), trained, settings.model, settings.input, old))
    expected = biases(new, 0, lambda name: float(ord(name)) * (name in (*old.names, "~")))
    torch.testing.assert_close({name: adopted[name] for name in expected}, expected)


@pytest.mark.parametrize("old", KINDS)
@pytest.mark.parametrize("new", KINDS)
def test_another_kind_of_detector_gives_the_parts_that_both_have(old, new, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fpn_det")
    asked, theirs, classes = (
        Settings(model=small_settings(kind=new)),
        small_settings("test_resnet", old),
        Classes(("a",), (1,)),
    )
    theirs.neck.channels, theirs.mask.norm, theirs.retina.convs, asked.init = 16, "group", 1, str(tmp_path / "old.pt")
    trained = {name: torch.full_like(weight, 7) for name, weight in build_model(theirs, 1).state_dict().items()}
    Checkpoint(Path(asked.init), trained, theirs, asked.input, classes).write()

    settings, first = follow_init(asked, ["model.kind"], None)
    weights = initial_weights(build_model(settings.model, 1), settings, classes, first)
    anew = {name.split(".")[0] for name, weight in weights.items() if (weight != 7).any()}
    assert settings.model.kind == new and (f"model.kind={old}, and this run has model.kind={new}" in caplog.text) == (
        old != new
    )
    if theirs.has_rpn == settings.model.has_rpn:
        assert anew == ({"mask_head"} if (old, new) == ("faster_rcnn", "mask_rcnn") else set())
        assert (settings.model.mask.norm == "group") == (old == new == "mask_rcnn")
    else:
        assert anew == {name.split(".")[0] for name in weights} - {"backbone"}
        assert settings.model.neck == asked.model.neck


def test_a_foreign_retinanet_is_trained_only_on_request(train, tmp_path):
    theirs, path = peers.enliven(peers.retinanet()).state_dict(), tmp_path / "theirs.pth"
    torch.save(theirs, path)
    keys = f"init={path}", f"convert.classes=[N/A,b,{list(SHAPES)[1]}]"
    with pytest.raises(UserError, match=r"is a RetinaNet.*Add model\.kind=retinanet"):
        train("finetune", *keys)
    rows = read_checkpoint(train("finetune", *keys, "model.kind=retinanet").last).model["head.classes.bias"]
    torch.testing.assert_close(rows.view(9, -1)[:, 1], theirs["head.classification_head.cls_logits.bias"][2::3])


def test_a_shared_box_or_mask_is_kept_whatever_the_classes():
    old, new = Classes(("a",), (1,)), Classes(("b", "c"), (1, 2))
    settings, model = heads("mask_rcnn", new, class_agnostic=True)
    shared = {"roi_head.head.deltas.bias": torch.arange(4.0), "mask_head.masks.bias": torch.ones(1)}
    trained = heads("mask_rcnn", old, class_agnostic=True)[1].state_dict() | shared
    adopted = adopt_weights(model, settings, new, Checkpoint(Path(), trained, settings.model, settings.input, old))
    torch.testing.assert_close({name: adopted[name] for name in shared}, shared)


def test_a_conv5_head_after_an_rpn_alone_starts_from_imagenet(tmp_path):
    imagenet, settings, classes = timm.create_model("test_resnet").state_dict(), Settings(), Classes(("a",), (1,))
    torch.save(imagenet, file := tmp_path / "imagenet.pth")
    model = settings.model
    model.backbone.name, model.backbone.weights, model.neck.kind, model.roi.head = (
        "test_resnet",
        str(file),
        "c4",
        "conv5",
    )
    alone = replace(model, kind="rpn")
    source = Checkpoint(Path(), build_model(alone, 1).state_dict(), alone, settings.input, classes)
    weights = initial_weights(build_model(model, 1), settings, classes, source)
    assert torch.equal(weights["backbone.last_stage.layer4.0.conv1.weight"], imagenet["layer4.0.conv1.weight"])
    assert torch.equal(weights["backbone.body.conv1.0.weight"], source.model["backbone.body.conv1.0.weight"])
