import csv
import json
import os
import signal
import struct
import sys
import tracemalloc
from collections import deque
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

import fpn_det
from fpn_det.cli import main
from fpn_det.commands.predict import predict_files
from fpn_det.data.dataset import open_dataset
from fpn_det.data.images import read_image
from fpn_det.errors import UserError
from fpn_det.inference.media.video import VideoReader
from fpn_det.outputs import Job, OutputFolder
from fpn_det.schema.data import DataSettings
from fpn_det.schema.prediction import PredictSettings
from fpn_det.weights.checkpoint import read_checkpoint
from tests.inference.blobs import blob_detector, paint

AWKWARD = ["café", "no", "010", "${x}", "<b>", "=1+1"]
BOXES = [[0, 0, 9, 12], [20, 5, 31, 40], [50, 30, 64, 48]]
OUT = Path("out")


def save(path, boxes=BOXES, **kinds):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(paint(48, 64, boxes, **kinds)).save(path, "PNG")  # whatever the suffix: the colours must be exact
    return Path(path)


def film(path, frames, codec="FFV1"):
    """By default without loss, so that the colours are exact. The object moves a pixel a frame."""
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), 10, (64, 48))
    for frame in range(frames):
        writer.write(paint(48, 64, [[frame % 50, 10, frame % 50 + 10, 30]])[..., ::-1].copy())
    writer.release()
    return Path(path)


def predict(*sources, detector=None, output=OUT, **settings):
    return predict_files(detector or blob_detector(), list(map(Path, sources)), PredictSettings(**settings), output)


def written():
    return json.loads((OUT / "predictions.json").read_bytes())


def read_back():
    dataset = open_dataset(DataSettings(str(OUT)), ["train"])
    dataset.raise_if_unusable()
    return dataset.splits["train"]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", ["coco", "csv", "voc", "yolo"])
def test_the_output_reads_back_with_each_images_own_boxes_and_names(form):
    files = ["a/1.png", "b/1.png", "a/1.jpg", "a_1.png", "A/1.PNG", "classes.png", "é %41.png", "val/x.png", "none.png"]
    wanted = {}
    for number, name in enumerate(files):
        boxes = [[number, 1, 20 + number, 30], [40, 0, 64, 48]] * (name != "none.png")
        labels = [number % 6, 5][: len(boxes)]
        wanted[save(f"in/{name}", boxes, labels=labels).resolve()] = boxes, [AWKWARD[label] for label in labels]
    before = snapshot("in")
    predict("in", detector=blob_detector(AWKWARD), format=form)

    split = read_back()
    assert split.classes.names == tuple(AWKWARD)
    assert sorted(record.path.resolve() for record in split) == sorted(wanted)
    for record in split:
        boxes, names = wanted[record.path.resolve()]
        np.testing.assert_allclose(record.objects.boxes, np.reshape(boxes, (-1, 4)), atol=1e-4)
        assert [AWKWARD[label] for label in record.objects.labels] == names
    assert len(list(OUT.glob("pictures/*.jpg"))) == len(wanted)
    assert snapshot("in") == before


def test_predictions_json_is_a_coco_data_set_with_scores_and_the_models_ids():
    predict(save("in/a.png", labels=[1, 0, 0], scores=[90, 60, 40]))
    coco = COCO(OUT / "predictions.json")
    assert [coco.imgs[1][key] for key in ("file_name", "width", "height")] == ["a.png", 64, 48]
    rows = [(row["category_id"], row["bbox"], round(row["score"], 4)) for row in coco.imgToAnns[1]]
    assert rows == [(6, [0, 0, 9, 12], 0.9), (5, [20, 5, 11, 35], 0.6)]


def test_names_stay_text_in_the_terminal_and_in_a_spreadsheet(capsys):
    boxes = [[x, 0, x + 5, 5] for x in range(0, 60, 10)]
    predict(save("@a,b.png", boxes, labels=range(6)), detector=blob_detector(AWKWARD), format="csv")
    with (OUT / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == [*AWKWARD[:5], "'=1+1"]
    assert (rows[1]["filename"], rows[1]["xmin"], rows[1]["score"]) == ("'@a,b.png", "10.00", "0.9000")
    assert ", ".join(f"{name} 1" for name in AWKWARD) in capsys.readouterr().out


@pytest.mark.parametrize(("given", "kept"), [(None, [0.8, 0.3]), (0.6, [0.8, 0.7]), (0.0, [0.8, 0.7, 0.3])])
def test_stored_thresholds_apply_by_class_unless_one_is_given(given, kept):
    image = save("a.png", labels=[0, 0, 1], scores=[80, 70, 30])
    predict(image, detector=blob_detector(thresholds=(0.8, 0.3)), threshold=given)
    assert [row["score"] for row in written()["annotations"]] == pytest.approx(kept)


@pytest.mark.parametrize(("kind", "kept"), [("faster_rcnn", [0.55]), ("retinanet", [0.55, 0.45])])
def test_without_thresholds_a_retinanet_keeps_lower_scores(kind, kept):
    detector = blob_detector()
    detector.model_settings.kind = kind
    predict(save("a.png", labels=[0, 0, 1], scores=[55, 45, 35]), detector=detector, threshold=None)
    assert [row["score"] for row in written()["annotations"]] == pytest.approx(kept)


def test_every_kind_of_image_is_read_as_rgb_and_a_dark_one_is_named(caplog):
    Path("in").mkdir()
    grey = Image.new("L", (64, 48), 128)
    for mode, suffix in ("L", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "tif"):
        grey.convert(mode).save(f"in/{mode}.{suffix}")
    cv2.imwrite("in/deep.png", np.full((48, 64), 32768, np.uint16))
    cv2.imwrite("in/twelve.png", np.full((48, 64), 4000, np.uint16))
    outcome = predict("in", detector=blob_detector([str(label) for label in range(129)]), threshold=0.9)
    assert (outcome.detections, outcome.skipped) == ({"128": 5}, {})
    assert [record.message.partition(":")[0] for record in caplog.records if "black" in record.message] == [
        str(Path("in/twelve.png").absolute())
    ]


def test_bad_files_are_named_and_skipped_and_the_status_says_so(tiny_checkpoint, capsys, caplog):
    Path("in").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)
    jpeg = cv2.imencode(".jpg", noise)[1].tobytes()
    huge = b"BM" + np.array([0, 0, 54, 40, 40_000, 40_000, 1 + (24 << 16), *[0] * 6], "<u4").tobytes()
    bad = {"cut.jpg": jpeg[:-900], "empty.png": b"", "phone.heic": b"ftypheic", "text.mp4": b"no", "vast.bmp": huge}
    for name, content in (bad | {"a.jpg": jpeg, "z.jpg": jpeg, "._a.jpg": b"", "notes.txt": b""}).items():
        Path("in", name).write_bytes(content)
    assert main(["predict", str(tiny_checkpoint), "in", "absent.jpg", "fast=false", "output=out"]) == 2
    assert [image["file_name"] for image in written()["images"]] == ["a.jpg", "z.jpg"]
    said = caplog.text + capsys.readouterr().err
    assert all(name in said for name in [*bad, "absent.jpg"])
    assert "._a" not in said


def test_the_command_writes_what_the_detector_finds_into_a_new_folder_each_time(tiny_checkpoint):
    Path("a=1").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8)).save("a=1/x.png")
    [found] = fpn_det.load(tiny_checkpoint, fast=False)("a=1/x.png")
    lowest = float(found.scores[4:6].mean())
    replace(read_checkpoint(tiny_checkpoint), path=Path("tuned.pt"), thresholds=(lowest,) * 4).write()
    for folder in "a=1", "a=1-2":
        assert main(["predict", "tuned.pt", "a=1", "fast=false"]) == 0
        rows = json.loads(Path("runs/predict", folder, "predictions.json").read_text())["annotations"]
        assert [row["score"] for row in rows] == found.scores[:5].tolist()


def test_earlier_results_are_replaced_and_are_not_taken_for_sources():
    save("in/a.png")
    for threshold, count in (0.5, 3), (1, 0):
        outcome = predict("in", output=Path("in"), threshold=threshold)
        assert outcome.images == 1
        assert len(json.loads(Path("in/predictions.json").read_text())["annotations"]) == count


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("coco", "predictions.json"),
        ("coco", "pictures/a.detections.jpg"),
        ("csv", "predictions.csv"),
        ("voc", "Annotations/a.xml"),
        ("yolo", "labels/train/a.txt"),
    ],
)
def test_a_file_that_the_user_has_changed_is_never_overwritten(form, name):
    predict(save("a.png"), format=form)
    (OUT / name).write_text("corrected by hand")
    before = snapshot(OUT)
    with pytest.raises(UserError, match="Choose another `output`"):
        predict("a.png", format=form)
    assert snapshot(OUT) == before


def test_no_stale_result_stays_and_other_sources_are_another_job():
    save("in/a.png"), save("in/b.png")
    predict("in", format="csv")
    Path("in/b.png").rename("b.png")
    predict("in")
    assert sorted(path.name for path in OUT.rglob("[!.]*.*")) == ["a.detections.jpg", "predictions.json"]
    with pytest.raises(UserError, match="another job"):
        predict("b.png")


def test_yolo_labels_lie_where_each_tool_looks_for_them():
    predict(save("a.png", BOXES[:1]), format="yolo")
    description = {"train": "images/train", "val": "images/train", "names": {0: "a", 1: "b"}}
    assert yaml.safe_load((OUT / "data.yaml").read_text()) == description
    assert (OUT / "classes.txt").read_text() == "a\nb\n"
    assert (OUT / "images/train/a.png").samefile(OUT / "images/a.png")
    row = [0, 4.5 / 64, 6 / 48, 9 / 64, 12 / 48]
    assert np.loadtxt(OUT / "labels/train/a.txt").tolist() == row
    assert np.loadtxt(OUT / "labels/a.txt").tolist() == [*row, 0.9]


def test_every_picture_or_video_in_a_folder_is_read_in_full_or_named(caplog):
    caplog.set_level("INFO", "fpn_det")
    save("in/no suffix"), save("in/a.download"), film("clip.mkv", 3).rename("in/clip.bin")
    Path("in/drawing.svg").write_text("<svg/>")
    Path("in/notes.txt").write_text("GIF")
    frames = [Image.fromarray(paint(48, 64, [box])) for box in BOXES]
    frames[0].save("in/moving.gif", save_all=True, append_images=frames[1:])
    outcome = predict("in", pictures=False)
    assert outcome.images == 2 + 3 + 1
    assert sorted(path.name for path in outcome.skipped) == ["drawing.svg", "moving.gif"]
    assert "notes.txt" in caplog.text


def test_a_folder_takes_one_command_at_a_time():
    with OutputFolder(OUT, Job("predict", "other", [])), pytest.raises(UserError, match="Another process"):
        predict(save("a.png"))


@pytest.mark.parametrize("moment", ["detecting", "writing"])
def test_ctrl_c_leaves_whole_files_with_the_results_so_far(moment, monkeypatch):
    detector, calls = blob_detector(), []
    owner, name = (detector, "_lay_grid") if moment == "detecting" else (cv2, "cvtColor")
    original = getattr(owner, name)

    def interrupted(*given):
        calls.append(1)
        if len(calls) == (6 if moment == "detecting" else 10):  # the fifth frame is converted back to be written
            signal.raise_signal(signal.SIGINT)
        return original(*given)

    video = film("clip.avi", 20)
    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        predict(video, detector=detector, format="csv")
    assert (len(written()["images"]), len(written()["annotations"])) == (5, 5)
    assert len((OUT / "predictions.csv").read_bytes().splitlines()) == 6
    assert len(list(VideoReader(OUT / "pictures/clip.detections.mp4").frames())) == 5
    assert not list(OUT.rglob(".partial*"))


def test_each_video_gives_a_video_and_its_frames_read_back():
    Path("in").mkdir()
    film("in/a %d.avi", 7), film("in/b.mkv", 3), save("in/b.png")
    predict("in", frame_step=2, save_frames=True)
    frames = [(image["video"], image["frame"], image["seconds"]) for image in written()["images"][1:]]
    assert frames == [*(("a %d.avi", n, n / 10) for n in (0, 2, 4, 6)), ("b.mkv", 0, 0), ("b.mkv", 2, 0.2)]
    videos = [VideoReader(path) for path in sorted(OUT.glob("pictures/*.mp4"))]
    assert [(video.length, video.fps) for video in videos] == [(4, 5), (2, 5)]
    assert all(b"vp09" in video.path.read_bytes() for video in videos)  # which browsers play
    last = read_back()[4]
    assert last.objects.boxes.tolist() == [[6, 10, 16, 30]]
    assert read_image(last.path)[20, 11, 2].item() == pytest.approx(90, abs=15)


def test_a_video_that_breaks_off_is_named_and_keeps_its_first_frames():
    video = film("clip.avi", 100)
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    outcome = predict(video, pictures=False)
    assert 10 < outcome.images < 90
    assert f"after only {outcome.images} of its 100 frames" in outcome.skipped[video.absolute()]


@pytest.mark.parametrize("first", [0, 40])
def test_frames_that_an_edit_list_hides_are_not_missed(first):
    video = film("clip.mp4", 60, "mp4v")
    content = bytearray(video.read_bytes())
    edit = content.index(b"elst") + 12
    (duration,) = struct.unpack_from(">I", content, edit)
    (ticks_a_second,) = struct.unpack_from(">I", content, content.index(b"mdhd") + 16)
    struct.pack_into(">Ii", content, edit, duration // 3, first * ticks_a_second // 10)
    video.write_bytes(content)
    outcome = predict(video, detector=blob_detector(list(map(str, range(256)))), pictures=False)  # colours are lossy
    assert (outcome.images, outcome.skipped) == (20, {})


def test_a_whole_video_whose_sound_lasts_longer_does_not_break_off():
    video = film("clip.mkv", 20)
    stated, longer = (b"\x44\x89\x88" + struct.pack(">d", milliseconds) for milliseconds in (2000, 6000))
    video.write_bytes(video.read_bytes().replace(stated, longer))
    assert VideoReader(video).length == 60
    outcome = predict(video, pictures=False)
    assert (outcome.images, outcome.skipped) == (20, {})


def test_a_video_that_lacks_only_its_last_frames_is_named():
    video = film("clip.mkv", 100)
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 95 // 100])
    outcome = predict(video, pictures=False)
    assert 90 < outcome.images < 100
    assert outcome.skipped


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_unicode_is_no_obstacle():
    image, video = save(os.fsdecode(b"in/caf\xe9.png")), film("clip.avi", 2).rename(os.fsdecode(b"in/th\xe9.avi"))
    assert predict(image, video, format="csv").images == 3


def test_memory_does_not_grow_with_the_length_of_a_video():
    peaks = []
    for frames in 20, 220:
        video, detector = film(f"{frames}.avi", frames), blob_detector()
        detector.network.seen = deque(maxlen=1)
        tracemalloc.start()
        predict(video, detector=detector, output=Path(f"out{frames}"), format="csv", pictures=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 400_000  # room for the files' buffers; 200 more frames would take 1.8 MB
