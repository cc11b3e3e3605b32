"""A range is taken from train once, and every command then reads by it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fpn_det
from fpn_det.cli import main
from fpn_det.data.dataset import open_dataset
from fpn_det.data.images import read_image
from fpn_det.data.load import batches
from fpn_det.deploy.quantisation import calibration_images
from fpn_det.errors import UserError
from fpn_det.inference.runtimes.torch_network import TorchNetwork
from fpn_det.schema.data import DataSettings
from fpn_det.weights.checkpoint import read_checkpoint
from tests.runs.harness import assert_same_run, load

SHORT = "train.max_steps=2"


def images_of(root):
    return sorted(root.rglob("*.jpg"))


def deepen(shapes, root, offset=7800):
    """Counts in a narrow range, behind a first band that says nothing."""
    for path in images_of(shutil.copytree(shapes, root)):
        values = np.dstack([np.zeros_like(pixels := read_image(path))[..., :1], pixels]).astype(np.uint16) * 2 + offset
        tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")
    return root


@pytest.fixture(scope="module")
def thermal(shapes, tmp_path_factory):
    return deepen(shapes, tmp_path_factory.mktemp("deep") / "thermal")


@pytest.fixture(scope="module")
def keys(thermal):
    return [f"data.root={thermal}", "input.bands=[2,3,4]", SHORT]


@pytest.fixture(scope="module")
def run(train, keys, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *keys)


def expected(path, run):
    black, white = load(run.best)["input"]["pixel_range"]
    return ((tifffile.imread(path)[..., 1:] - black) / (white - black) * 256).clip(0, 255).astype(np.uint8)


@pytest.fixture
def shown(monkeypatch):
    """The pixels that any detector is given."""
    seen, original = [], TorchNetwork.prepare
    monkeypatch.setattr(
        TorchNetwork, "prepare", lambda *given: seen.append(given[1].pixels.tobytes()) or original(*given)
    )
    return seen


def test_every_command_reads_by_the_saved_range_and_bands(run, thermal, arguments, keys, shown, tmp_path):
    black, white = load(run.best)["input"]["pixel_range"]
    assert 7800 <= black < black + 255 < white <= 8310
    paths = images_of(thermal / "val")
    wanted = sorted(expected(path, run).tobytes() for path in paths)
    detector = fpn_det.load(run.best, fast=False)
    for command in (
        lambda: detector(paths),
        lambda: detector([tifffile.imread(path) for path in paths]),
        lambda: fpn_det.evaluate(run.best, [f"output={tmp_path / 'eval'}"]),
        lambda: main(["predict", str(run.best), *map(str, paths), f"output={tmp_path / 'predict'}"]),
    ):
        shown.clear()
        command()
        assert sorted(shown) == wanted

    split = open_dataset(DataSettings(root=str(thermal)), ["val"]).splits["val"]
    calibration = calibration_images(split, read_checkpoint(run.best).input_settings, len(split))
    assert sorted(pixels.tobytes() for pixels in calibration) == wanted
    assert main(["check", *arguments(tmp_path / "check", *keys)]) == 0
    assert json.loads((tmp_path / "check/check.json").read_text())["pixel_range"] == [black, white]


@pytest.mark.parametrize("tiles", [[], ["input.tile=64"]])
def test_training_reads_by_them_too(train, run, keys, tmp_path, tiles):
    read = {}

    def spy(path, *rest):
        return read.setdefault(path, read_image(path, *rest))

    with mock.patch.object(batches, "read_image", spy), mock.patch("fpn_det.data.load.image_cache.read_image", spy):
        train(tmp_path, *keys, *tiles)
    assert {path.parent.name for path in read} == {"train", "val"}
    assert all(np.array_equal(pixels, expected(path, run)) for path, pixels in read.items())


def test_the_range_stays_on_resume_and_a_run_without_one_gets_none(train, run, keys, tmp_path):
    train(tmp_path / "new", *keys, stop_at=1)
    old = Path(shutil.copytree(tmp_path / "new", tmp_path / "old"), "last.pt")
    with pytest.raises(UserError, match=r"input\.pixel_range was"):
        train(tmp_path / "new", *keys, "input.pixel_range=[0,9000]")
    assert_same_run(train(tmp_path / "new", *keys).output, run.output)

    stored = torch.load(old, weights_only=True)
    del stored["input"]["pixel_range"], stored["settings"]["input"]["pixel_range"]  # as release 0.1.0 wrote it
    torch.save(stored, old)
    assert load(train(old.parent, *keys).last)["input"]["pixel_range"] is None


def test_first_weights_bring_their_bands_and_their_range_while_it_suits(train, run, shapes, tmp_path):
    theirs = load(run.best)["input"]
    for offset, shift in (7805, 0), (20_000, 12_200):
        root = deepen(shapes, tmp_path / f"data{offset}", offset)
        ours = load(train(tmp_path / str(offset), f"data.root={root}", f"init={run.best}", SHORT).best)["input"]
        assert ours["bands"] == theirs["bands"]
        assert ours["pixel_range"] == [value + shift for value in theirs["pixel_range"]]


def test_a_run_that_began_with_a_truncated_jpeg_continues(train, shapes, tmp_path, monkeypatch):
    root = shutil.copytree(shapes, tmp_path / "data")
    path = images_of(root / "train")[0]
    data = cv2.imencode(".jpg", cv2.imread(str(path)))[1].tobytes()
    path.write_bytes(data[: len(data) // 2] + data[-2:])
    with monkeypatch.context() as earlier:
        earlier.setattr("fpn_det.data.decoding.jpeg.is_cut", lambda data: False)
        earlier.setattr("fpn_det.data.verify.image_check.cache_folder", lambda: tmp_path / "cache")
        train(tmp_path / "run", f"data.root={root}", SHORT, stop_at=1)
    with pytest.raises(UserError, match="truncated"):
        train(tmp_path / "other", f"data.root={root}", SHORT)
    assert load(train(tmp_path / "run", f"data.root={root}", SHORT).last)["step"] == 2


def test_predict_names_the_further_pages_of_a_tiff(run, tmp_path, caplog):
    first, *others = (Image.new("RGBA", (64, 48), (n, n, n, 90)) for n in range(3))
    first.save(tmp_path / "scan.tif", save_all=True, append_images=others)
    assert main(["predict", str(run.best), str(tmp_path / "scan.tif"), f"output={tmp_path / 'out'}"]) == 2
    assert "scan.tif: only the first of its 3 pages was processed" in caplog.text
