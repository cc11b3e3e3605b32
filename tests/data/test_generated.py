import json

import cv2
import numpy as np
import pytest

from fpn_det.data import generated
from fpn_det.errors import UserError


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(generated, "cache_folder", lambda: tmp_path / "fpn_det")
    monkeypatch.setattr(generated, "SPLITS", {"train": 3, "val": 2})
    return tmp_path / "fpn_det"


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.*")}


def test_the_set_is_made_once_and_is_always_the_same(cache, tmp_path, monkeypatch):
    root = generated.generate()
    assert contents(root) == contents(generated.write_shapes(tmp_path / "again", generated.SPLITS))
    assert len(json.loads((root / "annotations/instances_val.json").read_text())["images"]) == 2
    monkeypatch.setattr(generated, "write_shapes", None)
    assert generated.generate() == root


def test_a_failure_half_way_leaves_nothing_behind(cache, monkeypatch):
    def full_disk(rng):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(generated, "paint_scene", full_disk)
    with pytest.raises(UserError, match="No space left"):
        generated.generate()
    assert not list(cache.iterdir())


def test_losing_the_race_to_another_process_is_harmless(cache, monkeypatch):
    write = generated.write_shapes

    def overtaken(root, splits):
        write(cache / generated.FOLDER, splits)
        return write(root, splits)

    monkeypatch.setattr(generated, "write_shapes", overtaken)
    assert [generated.generate()] == list(cache.iterdir())


def test_boxes_are_tight_and_of_many_sizes(monkeypatch):
    monkeypatch.setattr(generated, "_background", lambda rng, h, w: np.zeros((h, w, 3), np.uint8))
    rng, sides = np.random.default_rng(0), []
    for _ in range(50):
        pixels, objects = generated.paint_scene(rng)
        blobs = cv2.connectedComponentsWithStats(pixels.any(2).astype(np.uint8))[2][1:, :4]
        assert sorted(map(tuple, blobs.tolist())) == sorted(box for _, box in objects)
        sides += [max(box[2:]) for _, box in objects]
    assert (np.histogram(sides, [12, 24, 48, 96, 181])[0] > 20).all()
