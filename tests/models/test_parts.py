"""Parts from outside the package. tests/runs/test_manual.py trains the manual's."""

import re

import pytest
from torch import nn

from fpn_det.errors import UserError
from fpn_det.models import parts
from fpn_det.models.box_head import BoxHead
from fpn_det.models.build import build_model
from fpn_det.models.fpn import FPN
from fpn_det.models.mask_head import MaskHead
from fpn_det.models.retinanet import RetinaHead
from fpn_det.models.rpn import RPNHead
from fpn_det.schema.model import CustomSettings, ModelSettings
from fpn_det.schema.pyramid import NeckSettings
from fpn_det.schema.roi import RoISettings
from tests.models.small import small_settings

STAND_INS = [
    ("faster_rcnn", "neck", FPN),
    ("retinanet", "neck", FPN),
    ("faster_rcnn", "rpn_head", RPNHead),
    ("faster_rcnn", "box_head", BoxHead),
    ("mask_rcnn", "mask_head", MaskHead),
    ("retinanet", "retina_head", RetinaHead),
]


@pytest.fixture
def build(monkeypatch):
    def with_part(kind, key, base, **methods):
        monkeypatch.setattr(parts, "_offered", {})
        settings = small_settings("test_resnet", kind)
        setattr(settings.custom, key, parts.part(type("Mine", (base,), methods)).__name__)
        settings.neck.norm = "batch"
        return build_model(settings, 3)

    return with_part


@pytest.mark.parametrize(("kind", "key", "base"), STAND_INS)
def test_a_sound_part_is_used_and_its_trial_leaves_no_trace(build, kind, key, base):
    model = build(kind, key, base)
    [mine] = (module for module in model.modules() if type(module).__name__ == "Mine")
    assert all(module.training for module in mine.modules())
    assert not any(count for name, count in model.state_dict().items() if name.endswith("num_batches_tracked"))


@pytest.mark.parametrize(
    "spoil",
    [lambda maps: maps[:4], lambda maps: maps[::-1], lambda maps: [own[:, :8] for own in maps], lambda maps: maps[0]],
    ids=["four maps", "coarsest first", "narrow", "one tensor"],
)
def test_a_neck_with_other_maps_is_refused(build, spoil):
    with pytest.raises(UserError, match=re.escape("into ([1, 32, 16, 24], [1, 32, 8, 12], ")):
        build("faster_rcnn", "neck", FPN, forward=lambda self, maps: spoil(FPN.forward(self, maps)))


def test_a_part_of_another_base_or_with_other_arguments_is_refused(build):
    with pytest.raises(UserError, match=r"must derive from .*DenseHead"):
        build("faster_rcnn", "rpn_head", nn.Module)
    with pytest.raises(UserError, match="must take in_channels_list, out_channels"):
        build("faster_rcnn", "neck", nn.Module, __init__=lambda self, inputs, outputs: None)


@pytest.mark.parametrize(
    ("key", "choices", "cause"),
    [
        ("mask_head", {}, "model.kind=faster_rcnn"),
        ("retina_head", {"kind": "mask_rcnn"}, "model.kind=mask_rcnn"),
        ("rpn_head", {"kind": "retinanet"}, "model.kind=retinanet"),
        ("box_head", {"kind": "rpn"}, "model.kind=rpn"),
        ("neck", {"neck": NeckSettings("c5")}, "model.neck.kind=c5"),
        ("box_head", {"neck": NeckSettings("c4"), "roi": RoISettings(head="conv5")}, "model.roi.head=conv5"),
    ],
)
def test_a_part_that_would_not_be_used_is_refused(key, choices, cause):
    with pytest.raises(ValueError, match=cause):
        ModelSettings(custom=CustomSettings(**{key: "Mine"}), **choices)
