"""Tracing takes seconds, so the tests share one trace of one small trained model."""

import lzma
from dataclasses import replace

import onnx
import pytest

from fpn_det import api
from fpn_det.export import graph
from fpn_det.records import Classes
from fpn_det.weights.checkpoint import read_checkpoint
from tests.weights.test_format_1 import STORED, write_boxes

NAMES = ("café <b> ${x}", "=1+1")
THRESHOLDS = (0.2, 0.3)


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
def boxes_root(folder):
    return write_boxes(folder / "boxes")


@pytest.fixture(scope="session")
def exported(checkpoint, folder):
    return api.export(checkpoint.path, [f"output={folder / 'model.onnx'}"])


@pytest.fixture
def traced(exported, monkeypatch):
    """The graph that the next export takes for its trace. A test may spoil it."""
    model = onnx.load(exported)
    monkeypatch.setattr(graph, "trace", lambda checkpoint: model)
    return model


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
