from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.data.images import read_image
from fpn_det.data.load import image_cache as decoded
from fpn_det.data.load.loader import TrainingData
from fpn_det.data.tiles import detection_cap, in_tiles, lay_grid
from fpn_det.schema.input import InputSettings
from tests.data.test_loader import CPU, make_split, settings, steps

BOXES = [[x, y, x + 30, y + 30] for x in range(10, 300, 60) for y in range(10, 200, 60)]


@pytest.fixture
def split(tmp_path):
    """One image of 5 × 3 tiles with white boxes, and one that is smaller than a tile."""
    large = np.zeros((230, 320, 3), np.uint8)
    for x1, y1, x2, y2 in BOXES:
        large[y1:y2, x1:x2] = 255
    cv2.imwrite(str(tmp_path / "large.png"), large)
    cv2.imwrite(str(tmp_path / "small.png"), large[:50, :50])
    paths = [tmp_path / "large.png", tmp_path / "small.png"]
    return make_split(paths, [(230, 320), (50, 50)], [*BOXES, BOXES[0]], [len(BOXES), 1])


def tiled(workers=0):
    return replace(
        settings(workers, batch_size=2, augment=[]), input=InputSettings([96], 96, tile=96, tile_overlap=0.25)
    )


@given(st.integers(1, 5000), st.integers(32, 900), st.floats(0.001, 0.5))
def test_the_fewest_tiles_cover_the_image_with_the_overlap_asked_for(length, tile, overlap):
    grid, least = lay_grid(7, length, tile, overlap), max(round(tile * overlap), 1)
    assert (grid.lefts[0], grid.lefts[-1] + grid.width, grid.height) == (0, length, 7)
    assert (np.diff(grid.lefts) <= tile - least).all()
    assert len(grid.lefts) == 1 or tile + (len(grid.lefts) - 2) * (tile - least) < length


def test_a_tile_keeps_pieces_but_no_slivers():
    boxes = np.array([[10, 10, 30, 30], [80, 10, 120, 30], [98, 40, 140, 60], [0, 70, 5000, 72]], float)
    tiles, rows, pieces = lay_grid(100, 5000, 100, 0.25).pieces(boxes)
    assert rows[tiles == 0].tolist() == [0, 1, 3]
    assert pieces[tiles == 0].tolist() == [[10, 10, 30, 30], [80, 10, 100, 30], [0, 70, 100, 72]]


def test_an_epoch_shows_each_tile_with_its_boxes_on_their_objects(split):
    data = TrainingData(split, tiled(), CPU)
    assert (len(data.batcher.split), data.sampler.steps_per_epoch) == (16, 8)
    pixels = []
    for [(images, targets, _)] in steps(split, tiled(), 16):
        for image, size, boxes, valid in zip(*images, targets.boxes, targets.valid, strict=True):
            assert (size.tolist(), valid.any()) == ([96, 96], True)
            for x1, y1, x2, y2 in boxes[valid].round().int().tolist():
                assert image[y1:y2, x1:x2].float().mean() > 240
            pixels.append(image.numpy().tobytes())
    assert len(set(pixels)) > 24  # the second epoch cuts elsewhere


def test_tiles_are_the_same_for_any_workers_start_and_cache(split, monkeypatch):
    plain = steps(split, tiled(), 6)[3:]
    monkeypatch.setattr(decoded, "FEWEST_PIXELS", 0)
    monkeypatch.setattr(decoded, "DISK_RESERVE", 0)
    for [first], [again] in zip(plain, steps(split, tiled(workers=2), 3, first=3), strict=True):
        assert first.images.pixels.equal(again.images.pixels)
        assert first.targets.boxes.equal(again.targets.boxes)


@pytest.mark.parametrize(("reserve", "decodings"), [(0, 2), (2**60, 16)])
def test_an_image_is_decoded_once_if_the_disk_has_room(split, monkeypatch, caplog, reserve, decodings):
    read = []
    monkeypatch.setattr(decoded, "FEWEST_PIXELS", 0)
    monkeypatch.setattr(decoded, "DISK_RESERVE", reserve)
    monkeypatch.setattr(decoded, "read_image", lambda *given: read.append(given) or read_image(*given))
    steps(split, tiled(), 8)
    assert len(read) == decodings
    assert ("no room" in caplog.text) == bool(reserve)
    assert not decoded.DecodedImages(split).folder.exists()


def test_caps_follow_the_fullest_tile():
    boxes = [[x, y, x + 5, y + 5] for x in range(0, 1000, 20) for y in range(0, 100, 20)]
    split = make_split(["a.png"], [(100, 1000)], boxes, [len(boxes)])
    assert (detection_cap(split, InputSettings()), detection_cap(split, InputSettings(tile=100), 900)) == (400, 100)
    assert in_tiles(split, InputSettings()) is split
