import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as tries
from hypothesis import strategies as st

import fpn_det
from fpn_det.data.generated import write_shapes
from fpn_det.data.tiles import lay_grid
from fpn_det.inference.detector import NetworkInput
from fpn_det.inference.instances import Instances
from fpn_det.inference.loading import open_detector, read_model
from fpn_det.inference.stitching import stitch
from tests.inference.blobs import blob_detector, paint
from tests.test_cli import TINY


def boxes_of(found):
    return sorted(found.boxes.tolist())


def instances(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Instances(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


@pytest.mark.parametrize(
    "boxes",
    [
        pytest.param([[80, 10, 95, 30]], id="within the overlap"),
        pytest.param([[90, 10, 120, 30]], id="on a seam"),
        pytest.param([[85, 85, 115, 115]], id="on a corner"),
        pytest.param([[40, 10, 140, 30]], id="larger than the overlap"),
        pytest.param([[10, 20, 240, 230]], id="larger than four tiles"),
        pytest.param([[60, 10, 100, 30], [100, 10, 140, 30]], id="touching on a seam"),
        pytest.param([[50, 10, 88, 30], [88, 10, 140, 30]], id="touching within the overlap"),
        pytest.param([[40, 10, 140, 30], [40, 30, 140, 50]], id="touching across a seam"),
        pytest.param([[20, 20, 200, 200], [80, 80, 95, 95]], id="one inside another"),
        pytest.param([], id="none"),
    ],
)
def test_each_object_is_found_once_and_whole(boxes):
    [found] = blob_detector(tile=100, tile_overlap=0.25)(paint(250, 250, boxes))
    assert boxes_of(found) == boxes


@tries(max_examples=20)
@given(st.integers(0, 2**32), st.integers(32, 120), st.sampled_from([0.02, 0.1, 0.25, 0.5]))
def test_an_image_paved_with_touching_objects_gives_them_all_back(seed, tile, overlap):
    random = np.random.default_rng(seed)
    height, width = random.integers(20, 260, 2).tolist()
    ys, xs = (np.unique([0, *random.integers(0, side, 5), side]).tolist() for side in (height, width))
    boxes = [[xs[i], ys[j], xs[i + 1], ys[j + 1]] for i in range(len(xs) - 1) for j in range(len(ys) - 1)]
    [found] = blob_detector(tile=tile, tile_overlap=overlap)(paint(height, width, boxes))
    assert boxes_of(found) == boxes


def test_the_tile_that_sees_around_an_object_speaks_for_it():
    grid = lay_grid(100, 175, 100, 0.25)
    piece, misread, other_class = [85, 10, 100, 30, 0.9, 0], [90, 50, 100, 70, 0.8, 1], [5, 50, 60, 70, 0.6, 0]
    joined = stitch([instances(piece, misread), instances([11, 11, 50, 31, 0.7, 0], other_class)], grid, 0.5)
    assert joined.boxes.tolist() == [[86, 11, 125, 31], [80, 50, 135, 70]]
    assert joined.scores.tolist() == pytest.approx([0.7, 0.6])


def test_a_second_guess_does_not_outlive_nms_by_coming_from_another_tile():
    first, second = instances([78, 10, 90, 30, 0.9, 0]), instances([3, 10, 15, 30, 0.8, 0], [3, 10, 15, 45, 0.3, 0])
    assert len(stitch([first, second], lay_grid(100, 175, 100, 0.25), 0.6).scores) == 2
    assert stitch([first, second], lay_grid(100, 175, 100, 0.25), 0.5).boxes.tolist() == [[78, 10, 90, 30]]


def test_the_cap_applies_to_each_tile_and_a_full_pass_is_named(caplog):
    boxes = [[x, y, x + 10, y + 10] for x in range(0, 400, 25) for y in range(0, 100, 25)]
    [tiled] = blob_detector(cap=20, tile=100)(paint(100, 400, boxes), threshold=0.5)
    assert (boxes_of(tiled), caplog.text) == (boxes, "")
    [whole] = blob_detector(cap=20)(paint(100, 400, boxes), threshold=0.5)
    assert len(whole) == 20
    assert "model.detect.max_detections" in caplog.text


def test_an_image_of_20000_px_is_tiled_even_by_a_model_without_tiles(caplog):
    boxes = [[700, 100, 900, 300], [19_990, 19_980, 20_000, 20_000]]
    detector = blob_detector()
    [found] = detector(paint(20_000, 20_000, boxes))
    assert boxes_of(found) == boxes
    assert set(detector.network.seen) == {(800, 800, 800)}
    assert "input.tile" in caplog.text


def test_a_photograph_is_taken_whole_and_strong_shrinking_is_named_once(caplog):
    detector = blob_detector(short_sides=[64], max_side=128)
    detector(paint(600, 800, []))
    assert not caplog.text
    detector([paint(1100, 1100, [])] * 2)
    assert caplog.text.count("input.tile") == 1
    assert len(detector.network.seen) == 3


def test_views_are_taken_of_each_tile_and_joined():
    boxes = [[10, 10, 40, 30], [70, 40, 130, 60]]
    detector = blob_detector(tile=100, test_flip=True, short_sides=[64], extra_test_sides=[64, 96])
    [found] = detector(paint(100, 170, boxes))
    assert boxes_of(found) == boxes
    assert [side for *_, side in detector.network.seen] == [64, 96] * 4


def test_with_flips_a_mirror_image_gives_the_mirrored_boxes(tiny_checkpoint):
    saved = read_model(tiny_checkpoint)
    sizes = replace(saved.input_settings, test_flip=True, extra_test_sides=[96])
    detector = open_detector(replace(saved, input_settings=sizes), "cpu", fast=False)
    image = np.random.default_rng(0).integers(0, 256, (50, 200, 3), np.uint8)
    found, mirrored = detector([image, image[:, ::-1]])
    assert len(found) == saved.model_settings.detect.max_detections
    np.testing.assert_allclose(found.boxes[:, [0, 2]], 200 - mirrored.boxes[:, [2, 0]], atol=0.01)
    shapes = [tuple(detector.network.prepare(NetworkInput(image, side)).pixels.shape[:2]) for side in (64, 96)]
    assert shapes == [(32, 128), (48, 192)]  # the limit on the long side grows with the side


def test_training_evaluation_and_prediction_agree_on_tiles(tmp_path):
    root = write_shapes(tmp_path / "shapes", {"train": 2, "val": 2})
    run = fpn_det.train("laptop", [f"data.root={root}", *TINY, "input.tile=160"])
    assert fpn_det.evaluate(run.best, ["output=scores", "eval.report=false"]) == run.metrics
    detector = fpn_det.load(run.best, fast=False)
    assert (detector.input_settings.tile, run.metrics["images"]) == (160, 2)
    image = sorted(root.rglob("val/*.*"))[0]
    fpn_det.predict(run.best, image, ["output=found", "predict.threshold=0.05"])
    scored = json.loads(Path("scores/predictions.json").read_text())
    written = json.loads(Path("found/predictions.json").read_text())["annotations"]
    assert len(written) > detector.model_settings.detect.max_detections
    first = [row["score"] for row in scored if row["image_id"] == scored[0]["image_id"]]
    assert [row["score"] for row in written] == pytest.approx(first, abs=1e-5)
