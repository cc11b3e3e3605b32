"""Tracing takes seconds, so the tests share one trace of one small trained model, with and without masks."""

import json
import lzma
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import onnx
import pytest
import torch
from onnxscript import optimizer

from fpn_det import api
from fpn_det.deploy import graph
from fpn_det.inference.runtimes import openvino_winograd as openvino_graph
from fpn_det.models.build import build_model
from fpn_det.records import Classes
from fpn_det.schema.roi import MaskSettings
from fpn_det.weights.checkpoint import read_checkpoint
from tests.weights.test_format_2 import STORED, write_boxes

NAMES = ("café <b> ${x}", "=1+1")
THRESHOLDS = (0.2, 0.3)


@contextmanager
def winograd_everywhere(side=6):
    """The tests' models are too small for it to be chosen."""
    with patch.object(openvino_graph, "gains_on"), patch.object(openvino_graph, "choose_side") as asked:
        asked.return_value = side
        yield asked


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("export")


@pytest.fixture(scope="session")
def checkpoint(folder):
    """Trained on `boxes_root`, and with thresholds."""
    (folder / "stored.pt").write_bytes(lzma.decompress(STORED.read_bytes()))
    stored = read_checkpoint(folder / "stored.pt")
    stored.run_settings["data"] |= {"root": str(folder / "boxes"), "rename": {"red": NAMES[0], "grün": NAMES[1]}}
    saved = replace(stored, path=folder / "best.pt", classes=Classes(NAMES, (3, 4)), thresholds=THRESHOLDS)
    saved.write()
    return saved


@pytest.fixture(scope="session")
def mask_checkpoint(checkpoint, folder):
    """The same, with a random mask head that fills most of a box."""
    settings = replace(checkpoint.model_settings, kind="mask_rcnn", mask=MaskSettings(convs=1, channels=8))
    torch.manual_seed(0)
    weights = build_model(settings, len(NAMES)).state_dict() | checkpoint.model
    weights["mask_head.masks.bias"] += 1
    saved = replace(checkpoint, path=folder / "mask.pt", model=weights, model_settings=settings)
    saved.write()
    return saved


@pytest.fixture(scope="session")
def boxes_root(folder):
    """Each object's mask is its box."""
    root = write_boxes(folder / "boxes")
    for file in (root / "annotations").iterdir():
        document = json.loads(file.read_text())
        for thing in document["annotations"]:
            x, y, w, h = thing["bbox"]
            thing["segmentation"] = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        file.write_text(json.dumps(document))
    return root


@pytest.fixture(scope="session")
def mask_exported(mask_checkpoint, folder):
    return api.export(mask_checkpoint.path, [f"output={folder / 'mask.onnx'}"])


@pytest.fixture(scope="session")
def exported(checkpoint, mask_exported, folder):
    model = onnx.load(mask_exported)
    model.graph.output.pop()
    optimizer.remove_unused_nodes(model)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(graph, "trace", lambda checkpoint: model)
        return api.export(checkpoint.path, [f"output={folder / 'model.onnx'}"])


@pytest.fixture
def traced(exported, mask_exported, monkeypatch):
    """By kind, the graph that the next export takes for its trace. A test may spoil it."""
    models = {"faster_rcnn": onnx.load(exported), "mask_rcnn": onnx.load(mask_exported)}
    monkeypatch.setattr(graph, "trace", lambda checkpoint: models[checkpoint.model_settings.kind])
    return models


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
