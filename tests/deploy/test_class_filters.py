"""`predict.classes` and thresholds in an exported file."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import fpn_det
from fpn_det import api
from fpn_det.deploy.graph import with_constant
from fpn_det.errors import UserError
from fpn_det.inference.loading import open_detector, read_model

CAP = 8
IMAGE = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)


def with_small_cap(path):
    """The same graph with no floor, and with the one constant that is its cap lowered, which spares a trace."""
    saved, model = read_model(path), onnx.load(path)
    detect = saved.model_settings.detect
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype == np.int64 and values.ravel().tolist() == [detect.max_detections]:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.full_like(values, CAP), tensor.name))
    settings = replace(saved.model_settings, detect=replace(detect, max_detections=CAP))
    return replace(saved, content=with_constant(model, "score_floor", -1), model_settings=settings)


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
def test_other_classes_take_no_room_under_the_cap(exported, runtime, caplog):
    saved = with_small_cap(exported)
    [everything] = open_detector(saved, runtime=runtime)(IMAGE)
    assert len(everything) == CAP
    label = np.bincount(everything.labels, minlength=2).argmin()
    name, under_the_cap = saved.classes.names[label], everything[everything.labels == label]
    [found] = open_detector(saved, runtime=runtime, classes=[name])(IMAGE)
    assert set(found.names) == {name}
    assert len(found) > len(under_the_cap)
    assert found[: len(under_the_cap)].boxes.tolist() == under_the_cap.boxes.tolist()
    assert "max_detections" not in caplog.text

    [older] = open_detector(replace(saved, filters_before_cap=False), runtime=runtime, classes=[name])(IMAGE)
    assert older.boxes.tolist() == under_the_cap.boxes.tolist()
    assert "max_detections" in caplog.text


def test_no_score_passes_a_built_in_threshold_of_one(checkpoint, traced):
    replace(checkpoint, path=checkpoint.path.with_name("quiet.pt"), thresholds=(1.0, 0.5)).write()
    path = api.export(checkpoint.path.with_name("quiet.pt"), ["output=quiet.onnx", "export.thresholds=true"])
    [constant] = (tensor for tensor in onnx.load(path).graph.initializer if tensor.name == "thresholds")
    assert onnx.numpy_helper.to_array(constant).tolist() == [np.inf, 0.5]
    assert fpn_det.load(path).thresholds == (1.0, 0.5)


def test_the_filters_are_not_silently_left_out_of_an_export(checkpoint):
    with pytest.raises(UserError, match="agnostic_nms cannot be exported"):
        api.export(checkpoint.path, ["predict.agnostic_nms=true"])
