"""An exported file in use: by fpn_det on either runtime, and by a program of the user's."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

import fpn_det
from fpn_det.cli import main
from fpn_det.deploy.agreement import NEAR_TIES, count_unmatched
from fpn_det.inference.runtimes.exported import read_exported
from tests.deploy.conftest import NAMES, THRESHOLDS, winograd_everywhere

MANUAL = Path(__file__).parents[2] / "docs" / "deploy.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)


@pytest.fixture(scope="module", params=[("openvino", True), ("openvino", False), ("onnxruntime", True)], ids=str)
def detector(mask_exported, request):
    with winograd_everywhere():
        return fpn_det.load(mask_exported, runtime=request.param[0], fast=request.param[1])


@pytest.fixture(scope="module")
def plain(mask_checkpoint):
    return fpn_det.load(mask_checkpoint.path, "cpu", fast=False)


def unmatched(*pair):
    return count_unmatched(*pair)


@pytest.fixture(scope="module")
def photo(boxes_root):
    pixels = np.array(Image.open(boxes_root / "val" / "7.bmp"))
    return (pixels + np.random.default_rng(0).normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)


def run_python(program, home):
    """As a user would: with none of our switches set, and a home of its own."""
    home.mkdir()
    environment = {
        "HOME": str(home),
        "PATH": os.environ["PATH"],
        "PYTHONUTF8": "1",
        "PYTHONPATH": str(MANUAL.parents[1]),
    }
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_any_size_gives_the_checkpoints_boxes_and_masks(detector, plain, photo):
    sizes = np.exp(np.random.default_rng(0).uniform(2.5, 6.5, (20, 2))).astype(int).tolist()
    images = [cv2.resize(photo, size) for size in sizes]
    pairs = list(zip(plain(images), detector(images), strict=True))
    total = sum(len(expected) + len(found) for expected, found in pairs)
    assert total > 100
    assert sum(unmatched(*pair) for pair in pairs) <= NEAR_TIES * total
    for (width, height), (_, found) in zip(sizes, pairs, strict=True):
        assert (found.boxes >= 0).all() and (found.boxes <= [width, height] * 2).all()
        assert (np.diff(found.scores) <= 0).all()


@pytest.mark.parametrize("shape", [(70, 90), (1, 1), (1, 3000)])
def test_a_blank_image_gives_empty_arrays(detector, shape):
    outputs = detector.network.session(np.full((*shape, 3), 110, np.uint8))
    assert [(part.shape, part.dtype) for part in outputs] == [
        ((0, 4), np.float32),
        ((0,), np.float32),
        ((0,), np.int64),
        ((0, 28, 28), np.float32),
    ]


def test_every_kind_of_image_file_is_read_as_for_the_checkpoint(detector, plain, photo):
    picture = Image.fromarray(photo)
    files = {"L.png": "L", "P.png": "P", "RGBA.png": "RGBA", "CMYK.jpg": "CMYK"}
    for name, mode in files.items():
        picture.convert(mode).save(name)
    cv2.imwrite("16.png", photo[..., ::-1].astype(np.uint16) << 8)
    names = [*files, "16.png"]
    expected, found = plain(names), detector(names)
    assert not sum(map(unmatched, expected, found))
    assert len(found[-1]) and not unmatched(found[-1], detector(photo)[0])


def test_eval_gives_the_checkpoints_figures(mask_checkpoint, mask_exported, boxes_root):
    overrides = [f"data.root={boxes_root}", "fast=false", "eval.report=false"]
    expected, found = (fpn_det.evaluate(path, overrides) for path in (mask_checkpoint.path, mask_exported))
    assert found["AP"] == pytest.approx(expected["AP"], abs=1e-3) and found["AP50"] > 0.1
    assert found["segm"]["AP"] == pytest.approx(expected["segm"]["AP"], abs=1e-3) and found["segm"]["AP50"] > 0.1
    assert tuple(found["per_class"]) == NAMES


def test_predict_uses_the_stored_thresholds_without_torch_or_telemetry(exported, boxes_root, tmp_path):
    image = boxes_root / "val" / "7.bmp"
    program = f"""if True:
        import sys, fpn_det
        fpn_det.predict({str(exported)!r}, {str(image)!r}, ["output=found", "predict.pictures=false"])
        fpn_det.load({str(exported)!r}, runtime="onnxruntime")({str(image)!r})
        import openvino_telemetry
        print("torch" in sys.modules, openvino_telemetry.Telemetry.opted_out_by_env())
    """
    assert run_python(program, tmp_path / "home").split()[-2:] == ["False", "True"]
    assert not list((tmp_path / "home").iterdir())
    written = json.loads(Path("found/predictions.json").read_text("utf-8"))
    [expected] = fpn_det.load(exported)(image, THRESHOLDS)
    assert len(written["annotations"]) == len(expected) > 0
    assert [(category["name"], category["id"]) for category in written["categories"]] == list(
        zip(NAMES, (3, 4), strict=True)
    )


def test_a_signal_is_handled_after_detectors_were_freed_in_any_order(exported, tmp_path):
    program = f"""if True:
        import signal, fpn_det
        signal.signal(signal.SIGINT, lambda *_: print("handled"))
        first, second = fpn_det.load({str(exported)!r}), fpn_det.load({str(exported)!r})
        del first, second
        signal.raise_signal(signal.SIGINT)
    """
    assert run_python(program, tmp_path / "home").split() == ["handled"]


def test_the_manuals_example_runs(exported, photo, tmp_path):
    example = EXAMPLES[0]
    assert len([line for line in example.splitlines() if line]) <= 10
    shutil.copy(exported, "cells.onnx")
    Image.fromarray(photo).save("photo.jpg", quality=95)
    guard = "import sys; sys.modules['torch'] = sys.modules['fpn_det'] = None\n"
    rows = [line.rsplit(" ", 5) for line in run_python(guard + example, tmp_path / "home").splitlines()]
    [expected] = fpn_det.load(exported)("photo.jpg", THRESHOLDS)
    assert [row[0] for row in rows] == expected.names != []
    assert np.array([row[2:] for row in rows], float) == pytest.approx(expected.boxes, abs=0.01)
    assert not list((tmp_path / "home").iterdir())


def test_the_manuals_pasting_gives_our_masks(detector, photo):
    [found], names = detector(photo), {"cv2": cv2, "np": np}
    exec(EXAMPLES[1], names)
    pasted = np.array([names["paste"](*pair, *photo.shape[:2]) for pair in zip(found.maps, found.boxes, strict=True)])
    assert (pasted != found.masks).sum() < 0.005 * found.masks.sum()


def test_thresholds_can_be_changed_and_nothing_else_does(exported):
    before = read_exported(exported)
    Path("changed.onnx").write_bytes(replace(before, thresholds=(0.6, 0.7)).dump())
    after = read_exported(Path("changed.onnx"))
    assert after.thresholds == (0.6, 0.7)
    assert replace(after, thresholds=THRESHOLDS).dump() == before.content


def without(key):
    def spoil(content):
        model = onnx.load_from_string(content)
        onnx.helper.set_model_props(
            model, {entry.key: entry.value for entry in model.metadata_props if entry.key != key}
        )
        return model.SerializeToString()

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[: len(content) // 2], "is damaged"),
        (lambda content: b"", "lacks the class names"),
        (without("fpn_det_format"), "lacks the class names"),
        (without("input"), "`input`"),
    ],
)
def test_a_damaged_or_foreign_file_is_named(exported, spoil, message, capsys):
    Path("other.onnx").write_bytes(spoil(exported.read_bytes()))
    assert main(["predict", "other.onnx", "."]) == 2
    error = capsys.readouterr().err
    assert message in error and "other.onnx" in error
