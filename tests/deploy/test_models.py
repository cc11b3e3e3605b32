"""Every kind of model that the schema builds can be exported, and passes the check on both runtimes."""

from pathlib import Path

import onnx
import pytest
import timm
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from timm.models.swin_transformer_v2 import SwinTransformerV2Block

from fpn_det import api
from fpn_det.config.settings import Overrides, compose
from fpn_det.deploy.sizes import ResizedSize
from fpn_det.deploy.swaps import make_traceable
from fpn_det.errors import UserError
from fpn_det.inference.runtimes.exported import read_exported
from fpn_det.models.build import build_model
from fpn_det.ops.resize import resized_shape
from fpn_det.records import Classes
from fpn_det.schema import Settings
from fpn_det.schema.input import InputSettings
from fpn_det.weights.checkpoint import Checkpoint
from tests.models.small import CLASSES, lively_model, small_settings

KINDS = {
    "torchvision v2": "input.rounding=torchvision model.anchors.convention=torchvision model.roi.aligned=false "
    "model.neck.norm=frozen model.rpn.convs=2 model.roi.convs=2 model.roi.fcs=1 model.roi.norm=batch "
    "model.roi.unused_classes=3 model.detect.min_side=0.01",
    "detectron2 c4": "input.rounding=nearest input.antialias=true model.neck.kind=c4 model.roi.head=conv5 "
    "model.roi.sampling_ratio=0 model.backbone.stride_in_1x1=true",
    "other parts": "model.neck.upsample=bilinear model.neck.p6=conv model.neck.norm=group model.rpn.shared=false "
    "model.roi.sampling_ratio=0 model.roi.class_agnostic=true",
    "cascade": "model.kind=mask_rcnn model.roi.cascade_ious=[0.5,0.6,0.7]",
    "proposals": "model.kind=rpn model.neck.kind=finest",
    "convnext": "model.backbone.name=test_convnext model.neck.kind=no_top_down",
    "mobilenet": "model.backbone.name=mobilenetv3_small_050",
    "swin": "model.backbone.name=swin_for_tests",
    "efficientnet": "model.backbone.name=test_efficientnet model.neck.kind=c5",
}


@timm.models.register_model
def swin_for_tests(**options):
    return timm.models.swin_tiny_patch4_window7_224(embed_dim=12, depths=(1, 1, 2, 1), **options)


def write_model(overrides, kind="faster_rcnn"):
    base = Settings(model=small_settings("test_resnet", kind), input=InputSettings([97], 200))
    settings = compose(None, Overrides.read(overrides.split()), base)
    torch.manual_seed(0)
    model = build_model(settings.model, 1) if settings.model.proposals_only else lively_model(settings.model).float()
    count = 1 if settings.model.proposals_only else CLASSES
    weights, classes = model.state_dict(), Classes(tuple(map(str, range(count))), tuple(range(count)))
    Checkpoint(Path("model.pt"), weights, settings.model, settings.input, classes).write()
    return "model.pt"


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_exported(kind):
    saved = read_exported(api.export(write_model(KINDS[kind])))
    assert saved.runtimes == (("onnxruntime",) if saved.input_settings.antialias else ("openvino", "onnxruntime"))


@pytest.mark.long
def test_retinanet_is_exported():
    file = api.export(write_model("model.retina.convs=1", "retinanet"))
    assert read_exported(file).runtimes == ("openvino", "onnxruntime")
    assert [output.name for output in onnx.load(file).graph.output] == ["boxes", "scores", "labels"]


def test_other_windows_than_swins_are_refused():
    with pytest.raises(UserError, match="only Swin V1"):
        make_traceable(SwinTransformerV2Block(8, (8, 8), 1))


@pytest.fixture(scope="module")
def torchvision_size():
    return ResizedSize(InputSettings([800], 1333, rounding="torchvision"))


@given(st.integers(1, 600), st.integers(1, 9), st.integers(1, 9))
@example(97, 1, 1)
def test_torchvisions_float64_rounding_is_met_without_float64(torchvision_size, unit, rows, columns):
    height, width = unit * rows, unit * columns  # simple ratios, since only a whole result can fall short
    size = torchvision_size(torch.empty(height, width, 0))
    assert tuple(size.tolist()) == resized_shape(height, width, 800, 1333, "torchvision")
