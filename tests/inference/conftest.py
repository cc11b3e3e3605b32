import pytest
import torch

import fpn_det
from fpn_det.data.generated import SHAPES, write_shapes
from fpn_det.models.build import build_model
from fpn_det.records import Classes
from fpn_det.schema.anchors import RetinaSettings, RPNSettings
from fpn_det.schema.input import InputSettings
from fpn_det.schema.model import DetectSettings, ModelSettings
from fpn_det.schema.pyramid import BackboneSettings, NeckSettings
from fpn_det.schema.roi import MaskSettings, RoISettings
from fpn_det.weights.checkpoint import Checkpoint


def write_tiny(folder, kind):
    """Random weights: the detections are arbitrary, but there are many, and they depend on the pixels."""
    settings = ModelSettings(
        kind,
        backbone=BackboneSettings("test_resnet", pretrained=False),
        neck=NeckSettings(channels=8, first_level=3, p6="conv") if kind == "retinanet" else NeckSettings(channels=8),
        rpn=RPNSettings(test_candidates=40, test_proposals=40),
        roi=RoISettings(hidden=16),
        mask=MaskSettings(convs=1, channels=8),
        retina=RetinaSettings(convs=1, candidates=40),
        detect=DetectSettings(max_detections=20),
    )
    torch.manual_seed(0)
    model = build_model(settings, len(SHAPES))
    for layer in (model.rpn if settings.has_rpn else model).head.modules():
        if isinstance(layer, torch.nn.Conv2d):  # spread the scores, so that rounding does not reorder them
            torch.nn.init.kaiming_uniform_(layer.weight, a=3)
    if settings.has_rpn:
        torch.nn.init.normal_(model.roi_head.head.classes.weight, std=1)
    else:
        torch.nn.init.normal_(model.head.classes.weight, std=1)
        torch.nn.init.zeros_(model.head.classes.bias)
    classes = Classes(tuple(SHAPES), (1, 2, 3, 4))
    Checkpoint(folder / "best.pt", model.state_dict(), settings, InputSettings([64], 128), classes).write()
    return folder / "best.pt"


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("run"), "faster_rcnn")


@pytest.fixture(scope="session")
def tiny_retinanet(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("run"), "retinanet")


@pytest.fixture(scope="session")
def tiny_mask_rcnn(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("run"), "mask_rcnn")


@pytest.fixture
def detector(tiny_checkpoint):
    return fpn_det.load(tiny_checkpoint, "cpu")


@pytest.fixture
def shapes_root(tmp_path):
    return write_shapes(tmp_path / "shapes", {"train": 2, "val": 21})


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
