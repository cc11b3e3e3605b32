import io
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

from fpn_det.data.images import read_image
from fpn_det.data.verify import image_check as inspection
from fpn_det.errors import UserError
from fpn_det.schema.input import InputSettings
from tests.data.exports import (
    BOTH,
    TRAIN,
    VAL,
    WRITERS,
    contents,
    labels_of,
    load,
    picture,
    problems,
    write,
    write_coco,
    write_image,
)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the images that the check decodes."""
    names, inspect = [], inspection._inspect

    def spy(path, ignore_exif):
        names.append(os.fsdecode(path)[-5:])
        return inspect(path, ignore_exif)

    monkeypatch.setattr(inspection, "_inspect", spy)
    return names


@pytest.mark.parametrize(
    ("mode", "suffix", "expected"),
    [("L", "png", [88] * 3), *((m, s, [204, 51, 0]) for m, s in [("P", "png"), ("RGBA", "png"), ("CMYK", "jpg")])],
)
def test_every_mode_becomes_rgb(tmp_path, mode, suffix, expected):
    Image.new("RGB", (8, 6), (204, 51, 0)).convert(mode).save(path := tmp_path / f"é.{suffix}")
    image = read_image(path)
    assert (image.shape, image.dtype) == ((6, 8, 3), np.uint8)
    assert image[3, 4].tolist() == pytest.approx(expected, abs=3)


def test_without_a_range_sixteen_bits_are_scaled_and_twelve_are_named(tmp_path):
    assert (
        read_image(write_image(tmp_path / "x.png", np.full((4, 4), 32768, np.uint16))).tolist() == [[[128] * 3] * 4] * 4
    )
    root = write_coco(tmp_path / "data")
    write_image(root / "val/d.jpg", np.full((48, 64), 4095, np.uint16), ".png")
    write_image(root / "val/e.jpg", np.full((48, 64), 3, np.uint8), ".png")
    dataset = load(root).read_as(InputSettings())
    assert [problem.file[-5:] for problem in problems(dataset, "dark_image")] == ["d.jpg"]


@pytest.mark.parametrize("format", ["coco", "voc"])
@pytest.mark.parametrize("drawn_upright", [True, False])
def test_boxes_lie_on_their_objects_whichever_frame_they_were_drawn_on(tmp_path, format, drawn_upright):
    seen = np.zeros((48, 64), np.uint8)
    seen[8:24, 8:24] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(seen) if drawn_upright else seen).save(
        data := io.BytesIO(), "JPEG", exif=exif, quality=100
    )
    write(next(WRITERS[format](tmp_path).rglob("d.jpg")), data.getvalue())
    dataset = load(tmp_path)
    record = dataset.splits["val"][0]
    assert (contents(dataset), record.ignore_exif) == (BOTH, not drawn_upright)
    assert np.array_equal(read_image(record.path, record.ignore_exif)[..., 0] > 128, seen > 128)


@pytest.mark.parametrize(("width", "height"), [(128, 144), (48, 64)])
def test_another_size_stops_the_run_unless_boxes_may_be_rescaled(tmp_path, width, height):
    write_image(write_coco(tmp_path) / "val/d.jpg", picture("d", width, height))
    with pytest.raises(UserError, match=rf"(?s)data\.rescale_boxes=true.*d\.jpg: the image is {width}×{height}.*64×48"):
        load(tmp_path).raise_if_unusable()
    split = load(tmp_path, rescale_boxes=True).splits["val"]
    assert labels_of(split)["d"] == [("cat", width / 8, round(height / 6, 6), width * 3 / 8, height / 2)]
    assert split.objects.areas[0] == pytest.approx(width * height / 12)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_truncated_image_is_named(tmp_path, suffix, share):
    path = write_image(write_coco(tmp_path) / "train/b.jpg", suffix=suffix)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    for read in (lambda: read_image(path), load(tmp_path).raise_if_unusable):
        with pytest.raises(UserError, match=r"b\.jpg: .*(truncated|empty)"):
            read()
    assert list(contents(load(tmp_path, skip_bad_images=True))["train"]) == ["a", "c"]


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_missing_images_are_all_named_with_where_they_were_looked_for(tmp_path, format):
    missing = [next(WRITERS[format](tmp_path).rglob(f"{stem}.jpg")) for stem in "ad"]
    for path in missing:
        path.unlink()
    found = problems(load(tmp_path), "missing_image")
    assert [(p.severity, p.split, p.record[:7]) for p in found] == [
        ("error", "train", "image a"),
        ("error", "val", "image d"),
    ]
    assert all(str(path.parent) in problem.what for path, problem in zip(missing, found, strict=True))
    skipping = load(tmp_path, skip_bad_images=True)
    assert (list(contents(skipping)["val"]), len(problems(skipping, "missing_image"))) == (["e"], 2)


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    data = bytearray(cv2.imencode(".png", picture("x"))[1])
    data[16:24] = struct.pack(">II", 40_000, 40_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UserError, match="limit is 1,073,741,824 pixels"):
        read_image(write(tmp_path / "huge.png", bytes(data)))


def test_the_same_picture_in_two_splits_is_named_even_when_saved_again(tmp_path):
    root = WRITERS["yolo"](tmp_path, {"train": TRAIN, "val": VAL | {"f": []}}) / "images"
    write(root / "val/d.jpg", (root / "train/a.jpg").read_bytes())
    write_image(root / "train/b.jpg", large := picture("b", 640, 480))
    write_image(root / "val/e.jpg", cv2.resize(large, (320, 240), interpolation=cv2.INTER_AREA), ".png")
    found = problems(load(tmp_path), "duplicate_across_splits")
    assert [(problem.file[-5:], problem.what[-5:]) for problem in found] == [("d.jpg", "a.jpg"), ("e.jpg", "b.jpg")]


def test_plain_pictures_that_differ_in_a_detail_are_not_duplicates(tmp_path):
    for index, path in enumerate(WRITERS["yolo"](tmp_path).rglob("*.jpg")):
        write_image(path, cv2.circle(np.full((480, 640), 90, np.uint8), (100 * index + 20, 50), 2, 200, -1))
    assert load(tmp_path).problems == []


def test_a_rerun_decodes_only_changed_files(tmp_path, decoded):
    load(write_coco(tmp_path))
    assert sorted(decoded) == [f"{stem}.jpg" for stem in "abcde"]
    decoded.clear()
    write(tmp_path / "val/e.jpg", b"damaged")
    assert problems(load(tmp_path), "unreadable_image")
    assert decoded == ["e.jpg"]


def test_checks_at_the_same_time_share_the_work(tmp_path, decoded):
    write_coco(tmp_path)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: contents(load(tmp_path)), range(4))) == [BOTH] * 4
    assert len(decoded) == 5


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, monkeypatch):
    root = write_coco(tmp_path / "data")
    monkeypatch.setattr(inspection, "cache_folder", lambda: tmp_path / "cache")
    load(root)
    files = list((tmp_path / "cache/images").iterdir())
    for file in files:
        file.write_bytes(b"\x85nonsense")
    assert files
    assert contents(load(root)) == BOTH
    monkeypatch.setattr(inspection, "cache_folder", lambda: files[0] / "under a file")
    assert contents(load(root)) == BOTH
