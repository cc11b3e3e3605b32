"""A cascade's weights: from other libraries, and through `init=`."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fpn_det.errors import UserError
from fpn_det.models.build import build_model
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.schema.conversion import ConvertSettings
from fpn_det.weights.checkpoint import Checkpoint
from fpn_det.weights.importers.reading import convert_weights
from fpn_det.weights.transfer import adopt_architecture, adopt_weights
from tests.models.small import lively_model, small_settings
from tests.weights.test_importing import detectron2, mmdetection

IOUS = [0.5, 0.6, 0.7]
HEADS = "roi_head.head", "roi_head.later.0.head", "roi_head.later.1.head"
CONFIG = """
model = dict(
    type='CascadeRCNN',
    roi_head=dict(type='CascadeRoIHead', stage_loss_weights=[1, 0.5, 0.25], bbox_head=[
        dict(bbox_coder=dict(target_stds=[0.1, 0.1, 0.2, 0.2])),
        dict(bbox_coder=dict(target_stds=[0.1, 0.2, 0.3, 0.4]), loss_cls=dict(use_sigmoid=False)),
        dict(bbox_coder=dict(target_stds=[0.033, 0.033, 0.067, 0.067]))]),
    train_cfg=dict(rcnn=[
        dict(assigner=dict(pos_iou_thr=0.4)), dict(assigner=dict(pos_iou_thr=0.5)), dict(assigner=dict(pos_iou_thr=0.6))
    ]))
"""


def in_three_stages(weights, modules):
    """The libraries put a list in the place of each of these modules. The weights of stage t count up from t."""
    staged = {}
    for key, weight in weights.items():
        if not re.match(modules, key):
            staged[key] = weight
            continue
        for t in range(3):
            numbers = t + torch.arange(weight.numel()).view(weight.shape) / weight.numel()
            staged[re.sub(modules, rf"\g<0>.{t}", key)] = numbers
    return staged


def mmdetection_cascade(**meta):
    file = mmdetection(masks=True, **meta)
    return file | {"state_dict": in_three_stages(file["state_dict"], r"roi_head\.(bbox|mask)_head")}


@pytest.fixture
def convert(tmp_path):
    def convert(content, **told):
        torch.save(content, tmp_path / "theirs.pth")
        return convert_weights(tmp_path / "theirs.pth", ConvertSettings(), told)

    return convert


def test_detectron2s_cascade_is_read(convert):
    single = {key: weight[:4] if "bbox_pred" in key else weight for key, weight in detectron2(masks=True).items()}
    theirs = in_three_stages(single, r"roi_heads\.box_(head|predictor)")
    ours = convert(theirs)
    roi = ours.model_settings.roi
    assert ours.model_settings.title == "Cascade Mask R-CNN"
    assert (roi.cascade_ious, roi.cascade_average, roi.class_agnostic) == (IOUS, "scores", True)
    for t, head in enumerate(HEADS):
        by_pixel = theirs[f"roi_heads.box_head.{t}.fc1.weight"].view(16, 256, 7, 7).permute(0, 2, 3, 1)
        assert torch.equal(ours.model[f"{head}.fc1.weight"], by_pixel.flatten(1))
        assert torch.equal(ours.model[f"{head}.classes.bias"], theirs[f"roi_heads.box_predictor.{t}.cls_score.bias"])
        assert torch.equal(ours.model[f"{head}.deltas.bias"], theirs[f"roi_heads.box_predictor.{t}.bbox_pred.bias"])
    with pytest.raises(UserError, match=r"cascade_ious=\[\] does not fit.*3 box head"):
        convert(theirs, **{"model.roi.cascade_ious": []})


@pytest.mark.parametrize(
    ("meta", "ious", "second_stds"),
    [({"cfg": CONFIG}, [0.4, 0.5, 0.6], [0.1, 0.2, 0.3, 0.4]), ({}, IOUS, [0.05, 0.05, 0.1, 0.1])],
)
def test_mmdetections_cascade_is_read(convert, caplog, meta, ious, second_stds):
    file = mmdetection_cascade(**meta)
    theirs = file["state_dict"]
    ours = convert(file)
    roi = ours.model_settings.roi
    assert (roi.cascade_ious, roi.cascade_average, roi.class_agnostic) == (ious, "logits", False)
    for t, stds in enumerate([[0.1, 0.1, 0.2, 0.2], second_stds, [0.033, 0.033, 0.067, 0.067]]):
        coder = torch.tensor([10.0, 10, 5, 5]) * (t + 1)
        for tensor in "weight", "bias":
            wanted = theirs[f"roi_head.bbox_head.{t}.fc_reg.{tensor}"].view(3, 4, -1) * torch.tensor(stds)[:, None]
            assert_close(ours.model[f"{HEADS[t]}.deltas.{tensor}"].view(3, 4, -1) / coder[:, None], wanted)
    assert torch.equal(ours.model["mask_head.masks.bias"], theirs["roi_head.mask_head.2.conv_logits.bias"])
    assert "masks will differ" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("use_sigmoid=False", "use_sigmoid=True", "use_sigmoid"),
        ("'CascadeRCNN'", "'HybridTaskCascade'", "HybridTaskCascade"),
        ("[0.1, 0.2, 0.3, 0.4]", "[0.1]", "target_stds for stage 2"),
    ],
)
def test_a_cascade_of_another_kind_is_refused(convert, old, new, words):
    with pytest.raises(UserError, match=words):
        convert(mmdetection_cascade(cfg=CONFIG.replace(old, new)))


def settings_with(ious):
    model = small_settings("test_resnet")
    return Settings(model=replace(model, roi=replace(model.roi, cascade_ious=ious)))


def trained(ious):
    settings = settings_with(ious)
    weights = lively_model(settings.model, torch.float32).state_dict()
    return Checkpoint(Path("old.pt"), weights, settings.model, settings.input, Classes(tuple("abcd"), (0, 1, 2, 3)))


@pytest.mark.parametrize(
    ("old", "new", "sources"),
    [([], IOUS, [0, 0, 0]), (IOUS[:2], IOUS, [0, 1, 1]), (IOUS, IOUS, [0, 1, 2]), (IOUS, [], [0])],
)
def test_init_gives_each_stage_trained_weights_for_the_classes_that_stay(old, new, sources):
    source = trained(old)
    settings = adopt_architecture(settings_with(new), source, ["model.roi.cascade_ious"])
    model = build_model(settings.model, 2)
    weights = adopt_weights(model, settings, Classes(("new", "c"), (0, 1)), source)
    model.load_state_dict(weights)
    for t, s in enumerate(sources):
        ours, theirs = (
            {name.removeprefix(head): weight for name, weight in all_weights.items()}
            for all_weights, head in ((weights, HEADS[t]), (source.model, HEADS[s]))
        )
        assert torch.equal(ours[".fc1.weight"], theirs[".fc1.weight"])
        assert torch.equal(ours[".classes.weight"][1:], theirs[".classes.weight"][[2, 4]])
        assert_close(ours[".deltas.weight"][4:] / (t + 1), theirs[".deltas.weight"][8:12] / (s + 1))


def test_a_cascades_weights_bring_their_stages():
    assert adopt_architecture(settings_with([]), trained(IOUS), []).model.roi.cascade_ious == IOUS
