"""What `export` writes, and when it writes nothing."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import fpn_det
from fpn_det.cli import main
from fpn_det.commands import export as command
from fpn_det.inference.runtimes import exported as runtime
from fpn_det.inference.runtimes.exported import read_exported
from tests.deploy.conftest import NAMES, THRESHOLDS
from tests.weights.test_format_2 import write_boxes


def export(checkpoint, *overrides):
    return main(["export", str(checkpoint.path), "output=new.onnx", *overrides])


def test_the_file_has_the_fixed_interface_and_standard_operators(exported, mask_exported):
    model = onnx.load(mask_exported)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    [image] = model.graph.input
    assert image.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert [axis.dim_param or axis.dim_value for axis in image.type.tensor_type.shape.dim] == ["height", "width", 3]
    sides = {part.name: [axis.dim_value for axis in part.type.tensor_type.shape.dim[1:]] for part in model.graph.output}
    assert list(sides.items()) == [("boxes", [4]), ("scores", []), ("labels", []), ("masks", [28, 28])]
    assert [path.name for path in exported.parent.glob("*model*")] == ["model.onnx"]


def test_metadata_keeps_names_as_they_are_and_no_path(exported, checkpoint, folder):
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(exported).metadata_props}
    assert (metadata["class_names"], metadata["class_ids"]) == (list(NAMES), [3, 4])
    assert metadata["thresholds"] == list(THRESHOLDS)
    saved = read_exported(exported)
    assert (saved.model_settings, saved.input_settings) == (checkpoint.model_settings, checkpoint.input_settings)
    assert saved.runtimes == ("openvino", "onnxruntime")
    for place in folder, Path(fpn_det.__file__).parent, Path(torch.__file__).parent:
        assert str(place).encode() not in saved.content


@pytest.mark.parametrize("weight", ["roi_head.head.deltas.bias", "roi_head.head.classes.bias", "masks.bias"])
def test_a_wrong_graph_is_refused_even_where_nothing_is_detected(mask_checkpoint, traced, weight, capsys):
    for tensor in traced["mask_rcnn"].graph.initializer:
        values = onnx.numpy_helper.to_array(tensor).copy()
        if tensor.name == "score_floor":
            values[:] = 1
        elif tensor.name.endswith(weight):
            values[0] += 0.5
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    assert export(mask_checkpoint, "model.detect.score_threshold=1") == 2
    assert "does not give the checkpoint's results" in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_where_openvino_differs_the_file_is_for_onnxruntime_alone(checkpoint, traced, monkeypatch):
    def shifted(*arguments):
        session = runtime.SESSIONS["onnxruntime"](*arguments)
        return lambda pixels: [part + shift for part, shift in zip(session(pixels), (1, 0, 0), strict=True)]

    monkeypatch.setitem(runtime.SESSIONS, "openvino", shifted)
    assert export(checkpoint) == 0
    assert fpn_det.load("new.onnx").network.runtime == "onnxruntime"
    with pytest.raises(fpn_det.UserError, match="not on openvino"):
        fpn_det.load("new.onnx", runtime="openvino")


@pytest.fixture
def unchecked(traced, monkeypatch):
    monkeypatch.setattr(command, "_check", lambda *_: ("openvino", "onnxruntime"))


@pytest.mark.parametrize(("asked", "lowest"), [([], THRESHOLDS), (["predict.threshold=0.1"], (0.1, 0.1))])
def test_thresholds_are_built_in_on_request(checkpoint, exported, boxes_root, unchecked, asked, lowest, capsys):
    assert export(checkpoint, "export.thresholds=true", *asked) == 0
    image, whole = boxes_root / "val" / "7.bmp", fpn_det.load(exported, runtime="onnxruntime")
    [found], [expected] = fpn_det.load("new.onnx", runtime="onnxruntime")(image), whole(image, lowest)
    assert 0 < len(found) < len(whole(image)[0])
    assert np.array_equal(found.boxes, expected.boxes)
    assert main(["eval", "new.onnx", f"data.root={boxes_root}"]) == 2
    assert "AP would be too low" in capsys.readouterr().err


def test_only_an_earlier_export_is_replaced(checkpoint, unchecked, capsys):
    assert export(checkpoint) == export(checkpoint) == 0
    Path("new.onnx").write_bytes(replace(read_exported(Path("new.onnx")), thresholds=(0.6, 0.7)).dump())
    assert export(checkpoint) == 2
    assert read_exported(Path("new.onnx")).thresholds == (0.6, 0.7)
    Path("new.onnx").write_text("somebody's own")
    assert export(checkpoint) == 2
    assert "not an earlier export" in capsys.readouterr().err
    assert Path("new.onnx").read_text() == "somebody's own"


def test_checkpoints_of_one_name_do_not_share_a_default_file(checkpoint, unchecked):
    copies = [replace(checkpoint, path=Path(version, "run/best.pt")) for version in ("v1", "v2")]
    for copy in copies:
        copy.write()
    names = [fpn_det.api.export(copy.path).name for copy in (*copies, copies[1])]
    assert names == ["run-best.onnx", "run-best-2.onnx", "run-best-2.onnx"]


def test_an_export_reads_and_scores_data_as_its_checkpoint_does(checkpoint, unchecked):
    root = write_boxes(Path("crowds"))
    labels = root / "annotations/instances_val.json"
    document = json.loads(labels.read_text())
    document["annotations"][0]["iscrowd"] = 1
    labels.write_text(json.dumps(document))
    data = checkpoint.run_settings["data"] | {"crowds_as_objects": True, "skip_bad_images": True}
    copy = replace(checkpoint, path=Path("crowds.pt"), run_settings=checkpoint.run_settings | {"data": data})
    copy.write()
    assert export(copy) == 0
    assert read_exported(Path("new.onnx")).settings.data.skip_bad_images
    theirs, ours = (
        fpn_det.evaluate(path, ["data.root=crowds", "eval.report=false"]) for path in (copy.path, "new.onnx")
    )
    assert [row["objects"] for row in ours["per_class"].values()] == [1, 1]
    assert ours["AP"] == pytest.approx(theirs["AP"], abs=1e-3)


def test_thresholds_from_other_settings_are_named(checkpoint, unchecked, caplog, capsys):
    assert export(checkpoint, "input.test_side=96") == 0
    assert "chosen with other settings" in caplog.text + capsys.readouterr().err


def test_int8_is_printed_beside_float_and_can_be_scored(mask_checkpoint, boxes_root, unchecked, capsys):
    assert export(mask_checkpoint, "export.int8=true", f"data.root={boxes_root}", "export.max_ap_loss=0.3") == 0
    rows = {" ".join(words[:2]): words[2:] for words in map(str.split, capsys.readouterr().out.splitlines())}
    exact_ap50 = float(rows["float32 openvino"][1])
    for name in runtime.SESSIONS:
        ap, ap50, _, mask_ap, *_ = map(float, rows[f"int8 {name}"])
        metrics = fpn_det.evaluate(
            "new.onnx", [f"data.root={boxes_root}", "eval.report=false", f"export.runtime={name}"]
        )
        assert (ap, mask_ap) == pytest.approx((metrics["AP"], metrics["segm"]["AP"]), abs=1e-3)
        assert ap50 == pytest.approx(exact_ap50, abs=0.1) and min(ap50, metrics["segm"]["AP50"]) > 0.1
    detectors = [fpn_det.load("new.onnx", runtime=name) for name in runtime.SESSIONS]
    first, second = (detector(boxes_root / "val" / "7.bmp")[0] for detector in detectors)
    assert first.scores[0] == pytest.approx(second.scores[0], abs=0.05)
    nodes = onnx.load("new.onnx").graph.node
    makers = {name: node.op_type for node in nodes for name in node.output}
    assert {makers.get(node.input[1]) for node in nodes if "Conv" in node.op_type} == {"DequantizeLinear"}
    assert {node.domain for node in nodes} == {""}
    # Nothing is rounded between a layer and the boxes, their levels or the outputs.
    exact = {node.input[1] for node in nodes if node.op_type == "RoiAlign"} | {"boxes", "scores", "masks"}
    exact |= {node.input[0] for node in nodes if node.op_type == "NonZero"}
    for node in reversed(nodes):
        if exact.intersection(node.output) and node.op_type not in ("Conv", "Gemm", "MatMul", "Shape"):
            assert node.op_type != "DequantizeLinear", node.name
            exact.update(node.input)


@pytest.mark.parametrize("name", runtime.SESSIONS)
def test_int8_that_loses_too_much_on_any_runtime_is_not_written(
    checkpoint, boxes_root, unchecked, name, monkeypatch, capsys
):
    from fpn_det.deploy import quantisation

    def blind_to_int8(file, fast, open_session=runtime.SESSIONS[name]):
        session, kept = open_session(file, fast), 0 if b"this is int8" in file.content else None
        return lambda pixels: [part[:kept] for part in session(pixels)]

    monkeypatch.setitem(runtime.SESSIONS, name, blind_to_int8)
    monkeypatch.setattr(
        quantisation, "quantise", lambda model, _: setattr(model, "doc_string", "this is int8") or model
    )
    assert export(checkpoint, "export.int8=true", f"data.root={boxes_root}", "export.max_ap_loss=0.01") == 2
    assert "export.max_ap_loss" in capsys.readouterr().err
    assert not Path("new.onnx").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["output=best.bin"], "ends in .onnx"),
        (["input.extra_test_sides=[96]"], "input.extra_test_sides=[]"),
        (["export.int8=true", "data.root=null"], "data.root=DIR"),
        (["predict.threshold=0.5"], "export.thresholds=true"),
    ],
)
def test_mistakes_are_named_before_any_work(checkpoint, overrides, message, monkeypatch, capsys):
    monkeypatch.setattr("fpn_det.deploy.graph.trace", None)
    assert main(["export", str(checkpoint.path), *overrides]) == 2
    assert message in capsys.readouterr().err


def test_weights_that_are_not_finite_are_refused(checkpoint, capsys):
    weights = checkpoint.model | {"rpn.head.conv.bias": checkpoint.model["rpn.head.conv.bias"] * torch.nan}
    (broken := replace(checkpoint, path=Path("broken.pt"), model=weights)).write()
    assert export(broken) == 2
    assert "rpn.head.conv.bias" in capsys.readouterr().err


def test_a_missing_extra_is_named(checkpoint, exported, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert export(checkpoint) == main(["predict", str(exported), "."]) == 2
    assert capsys.readouterr().err.count(".[export]") == 2
