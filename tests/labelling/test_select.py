import json
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import fpn_det
from fpn_det import UserError, cli
from fpn_det.data.dataset import open_dataset
from fpn_det.data.generated import write_shapes
from fpn_det.inference.runtimes.exported import Exported
from fpn_det.schema import Settings
from fpn_det.schema.data import DataSettings
from fpn_det.weights.checkpoint import read_checkpoint
from tests.labelling.test_choice import scene

TOOLS = Path(__file__).parents[2] / "tools"
QUICK = {"fast": False, "device": "cpu", "predict.threshold": 0.1}


@pytest.fixture
def photos():
    for seed in range(6):
        path = Path("photos", f"day{seed % 2}", f"{seed // 2}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), scene(seed))
    return Path("photos")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("form", ["coco", "csv", "voc", "yolo"])
def test_the_folder_stands_alone_and_reads_back_as_the_models_detections(tiny_checkpoint, photos, form):
    done = fpn_det.select(tiny_checkpoint, photos, QUICK | {"select.count": 3, "predict.format": form, "output": "out"})
    detector = fpn_det.load(tiny_checkpoint, "cpu", fast=False)
    expected = {each.name: detector(each.source, 0.1)[0] for each in done.chosen}
    shutil.rmtree(photos)
    dataset = open_dataset(DataSettings("out"), ["train"])
    dataset.raise_if_unusable()
    split = dataset.splits["train"]
    assert len(split) == len(expected) == 3
    assert len(split.objects) > 0
    for record in split:
        found = expected[record.path.name]
        assert [split.classes.names[label] for label in record.objects.labels] == found.names
        np.testing.assert_allclose(record.objects.boxes, found.boxes, atol=2e-3)


def test_it_repeats_itself_in_a_new_folder_and_never_writes_into_the_old(tiny_checkpoint, photos):
    first, second = (fpn_det.select(tiny_checkpoint, photos, QUICK | {"select.count": 3}) for _ in range(2))
    assert first.output != second.output
    assert contents(first.output) == contents(second.output)
    (first.output / "predictions.json").write_text("corrected")
    for output in first.output, second.output:
        before = contents(output)
        with pytest.raises(UserError, match="may be your own work"):
            fpn_det.select(tiny_checkpoint, photos, QUICK | {"output": output})
        assert contents(output) == before


def test_no_copy_of_any_split_of_the_models_data_is_chosen(tiny_checkpoint, photos, caplog):
    cells = write_shapes(Path("cells"), {"train": 2, "val": 1, "test": 1}).absolute()
    for split in "train", "val", "test":
        picture = cv2.imread(str(min((cells / split).glob("*.jpg"))))
        cv2.imwrite(f"photos/{split}-again.png", picture[:, ::-1])
    run = asdict(Settings(data=DataSettings(str(cells))))
    replace(read_checkpoint(tiny_checkpoint), path=Path("run.pt"), run_settings=run).write()
    done = fpn_det.select("run.pt", photos, QUICK)
    assert (done.images, done.labelled, len(done.chosen)) == (9, 3, 6)
    assert not any("again" in each.name for each in done.chosen)
    with pytest.raises(UserError, match="all labelled already"):
        fpn_det.select("run.pt", cells / "val", QUICK)

    cells.rename("moved")
    assert fpn_det.select("run.pt", photos, QUICK).labelled == 0
    assert "copies of labelled images may be chosen" in caplog.text
    assert fpn_det.select("run.pt", photos, QUICK | {"data.root": "moved"}).labelled == 3
    with pytest.raises(UserError, match="nowhere"):
        fpn_det.select("run.pt", photos, QUICK | {"data.root": "nowhere"})


def test_a_video_gives_one_saved_frame_of_each_scene(tiny_checkpoint):
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 5, (64, 64))
    for number in range(12):
        video.write(scene(number // 4))
    video.release()
    done = fpn_det.select(tiny_checkpoint, "clip.avi", QUICK | {"output": "out", "predict.frame_step": 2})
    assert sorted(each.frame // 4 for each in done.chosen) == [0, 1, 2]
    for image in json.loads(Path("out/predictions.json").read_text())["images"]:
        saved = cv2.imread(f"out/images/{image['file_name']}")
        assert abs(saved.astype(int) - scene(image["frame"] // 4)).mean() < 4


def test_a_broken_image_is_named_and_a_files_name_stays_text(tiny_checkpoint, photos, caplog):
    (photos / "broken.jpg").write_bytes(b"no picture")
    cv2.imwrite('photos/"><script>.png', scene(9))
    assert cli.main(["select", str(tiny_checkpoint), "photos", "fast=false", "output=out"]) == 2
    page = Path("out/report.html").read_text()
    assert page.count("<figure") == 7
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "broken.jpg" in caplog.text


def test_an_exported_file_that_hides_its_doubts_is_refused(tiny_checkpoint, photos, monkeypatch):
    saved = read_checkpoint(tiny_checkpoint)
    exported = Exported(Path("a.onnx"), b"", saved.model_settings, saved.input_settings, saved.classes, filtered=True)
    monkeypatch.setattr("fpn_det.inference.loading.read_model", lambda _: exported)
    with pytest.raises(UserError, match=r"without export\.thresholds"):
        fpn_det.select("a.onnx", photos)


def test_the_script_does_not_hide_the_standard_librarys_select(tmp_path):
    """Where that module is built in, no script can hide it. In other builds of Python it is a file on the path."""
    shutil.copy(TOOLS / "select.py", tmp_path)
    Path("other.py").write_text("import select, selectors, sys; print(select.select, selectors.select is select)")
    done = subprocess.run([sys.executable, "-S", "other.py"], capture_output=True, text=True)
    assert done.stdout.strip() == "<built-in function select> True", done.stderr
    done = subprocess.run([sys.executable, TOOLS / "select.py", "--help"], capture_output=True, text=True)
    assert "select.count" in done.stdout, done.stderr
