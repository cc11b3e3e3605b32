import base64
import io
import json
import re
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from fpn_det.cli import main
from fpn_det.config.settings import Overrides, compose
from fpn_det.data.dataset import open_dataset
from fpn_det.data.sizes import resize_objects, tiny_objects
from fpn_det.schema.data import DataSettings
from fpn_det.schema.input import InputSettings
from tests.data_check.sets import CocoSet


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f" {data}"


@pytest.fixture
def check(tmp_path, capsys):
    def run(*words):
        status = main(["check", *words, f"output={tmp_path / 'out'}"])
        page = Page((tmp_path / "out/report.html").read_text(encoding="utf-8"))
        return status, capsys.readouterr().out, json.loads((tmp_path / "out/check.json").read_text()), page

    return run


def test_sound_data_has_no_problems_and_is_counted(tmp_path, check):
    data = CocoSet(tmp_path / "pets").fill()
    data.add("train", "empty.jpg", [])
    data.add("train", "full.jpg", [(x, y, 9, 9) for x in range(0, 150, 10) for y in range(0, 100, 10)])
    status, _, found, page = check("laptop", f"data.root={data.write()}")
    assert (status, found["format"], found["classes"], found["problems"]) == (0, "coco", ["cat", "dog"], [])
    assert found["splits"] == {"train": {"images": 4, "boxes": 152}, "val": {"images": 2, "boxes": 2}}
    assert (found["fit"]["most_objects"], found["fit"]["max_detections"]) == (150, 300)
    assert found["fit"]["median_side"] == pytest.approx(9 * 320 / 120, abs=0.1)
    assert found["fit"]["levels"] == pytest.approx({"P2": 150 / 152, "P3": 0, "P4": 2 / 152, "P5": 0})
    assert re.search(r"cat\s+151\s+1\s+dog\s+1\s+1", page.text)


def test_twenty_planted_faults_are_all_named_in_one_run(tmp_path, check):
    data = CocoSet(tmp_path / "set", ["cat", "dog", "Dog"]).fill()
    train, val = data.splits["train"], data.splits["val"]
    data.add("train", "missing.jpg").unlink()
    data.add("val", "lost.jpg").unlink()
    cut = data.add("train", "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:900])
    data.add("train", "hollow.jpg").write_bytes(b"")
    Image.new("RGB", (64, 64), "red").save(data.add("train", "shrunk.jpg"))
    Image.fromarray(np.arange(120 * 160, dtype=np.uint16).reshape(120, 160) % 4096).save(data.add("train", "dark.png"))
    # Twelve bits alone would get a range of their own. They are a fault beside an image that uses all sixteen.
    Image.fromarray(np.arange(120 * 160, dtype=np.uint16).reshape(120, 160) * 3).save(data.add("train", "full.png"))
    data.add("val", "leak.jpg").write_bytes((data.root / "train/train1.jpg").read_bytes())
    data.add("train", "twin.jpg").write_bytes((data.root / "train/train2.jpg").read_bytes())
    data.add("val", "speck.jpg", [(900, 900, 12, 12)], size=(2000, 1500))
    data.add("train", "a.jpg", [(10, 10, 30, 0)], id=9001)
    data.add("train", "b.jpg", [(500, 500, 30, 30)], id=9002)
    data.add("train", "c.jpg", [(float("nan"), 10, 30, 30)], id=9003)
    data.add("train", "d.jpg", [(140, 10, 40, 30)], id=9004)
    data.add("train", "e.jpg", category_id=77, id=9005)
    data.add("train", "f.jpg", id=9006)
    del train["annotations"][-1]["category_id"]
    data.add("train", "g.jpg", image_id=4242, id=9007)
    data.add("val", "h.jpg", [(10, 10, 30, 30), (50, 50, 30, 30)], id=9008)
    val["categories"].append({"id": 8, "name": "ferret"})
    data.add("val", "i.jpg", category_id=8)
    train["categories"].append({"id": 0, "name": "_background_"})
    planted = {
        "missing.jpg": "missing_image",
        "lost.jpg": "missing_image",
        "cut.jpg": "unreadable_image",
        "hollow.jpg": "unreadable_image",
        "shrunk.jpg": "size_mismatch",
        "dark.png": "dark_image",
        "leak.jpg": "duplicate_across_splits",
        "twin.jpg": "duplicate_image",
        "speck.jpg": "tiny_object",
        "annotation 9001": "box_without_area",
        "annotation 9002": "box_outside_image",
        "annotation 9003": "box_not_four_numbers",
        "annotation 9004": "box_past_edge",
        "annotation 9005": "unknown_category",
        "annotation 9006": "unknown_category",
        "annotation 9007": "unknown_image",
        "9008": "repeated_annotation_id",
        "ferret": "class_not_in_training",
        "_background_": "placeholder_category",
        "'Dog'": "similar_classes",
    }
    data.write()
    before = {path: path.read_bytes() for path in data.root.rglob("*.*")}
    status, terminal, found, page = check(f"data.root={data.root}")

    assert (len(planted), status, found["trainable"]) == (20, 2, False)
    for clue, kind in planted.items():
        kinds = [
            p["kind"] for p in found["problems"] if clue in f"{p['file']} {p['record']} {p['what']}" and p["action"]
        ]
        assert kind in kinds, clue
        assert clue in terminal
        assert clue in page.text
    assert before == {path: path.read_bytes() for path in data.root.rglob("*.*")}


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path, check):
    names = ["<b>", "<script>alert(1)</script>", "{{ 7 * 7 }}", "café", "no", "010", "${x}", "=1+1", "[red]", "&amp;"]
    data = CocoSet(tmp_path / "<i>set", names).fill()
    data.add("train", '" onerror="x.jpg', [(5, 5, 3, 3)])
    status, terminal, found, page = check(f"data.root={data.write()}")
    assert (status, found["classes"]) == (0, names)
    assert all(name in page.text for name in [*names, "<i>set"])
    assert "<i>set" in terminal
    assert not {"script", "i", "link"} & {tag for tag, _ in page.tags}
    assert not any({"onerror", "href"} & attributes.keys() for _, attributes in page.tags)
    assert {attributes["src"][:11] for _, attributes in page.tags if "src" in attributes} == {"data:image/"}


def test_pictures_are_augmented_as_in_training(tmp_path, check):
    data = CocoSet(tmp_path / "set", ["cat"]).fill()
    image = Image.new("RGB", (160, 120))
    image.paste("white", (20, 20, 80, 70))
    image.save(data.root / "train/train1.jpg")
    *_, page = check("laptop", f"data.root={data.write()}", "train.augment=[{name:HorizontalFlip,p:1}]")
    [source] = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    picture = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).convert("L").resize((160, 120))
    assert picture.getpixel((110, 45)) > 200 > 50 > picture.getpixel((50, 45))


def test_an_augmentation_that_would_stop_training_is_an_error(tmp_path, check):
    root = CocoSet(tmp_path / "set").fill().write()
    status, terminal, *_ = check(f"data.root={root}", "train.augment=[{name:RandomCrop,height:900,width:900}]")
    assert status == 2
    assert "train.augment" in terminal


def test_data_with_nothing_usable_still_gets_its_page(tmp_path, check):
    data = CocoSet(tmp_path / "set").fill()
    for image in (data.root / "train").iterdir():
        image.write_bytes(b"")
    status, _, found, page = check(f"data.root={data.write()}")
    assert (status, found["fit"]) == (2, None)
    assert "train2.jpg" in page.text


def test_thousands_of_problems_are_all_in_the_json_and_do_not_flood_the_rest(tmp_path, check):
    data = CocoSet(tmp_path / "set").fill()
    data.add("train", "lines.jpg", [(index / 50, 10, 20, 0) for index in range(5000)])
    _, terminal, found, page = check("laptop", f"data.root={data.write()}")
    assert sum(problem["kind"] == "box_without_area" for problem in found["problems"]) == 5000
    assert len(terminal.splitlines()) < 100
    assert len(page.tags) < 2000
    assert "4,900 more" in page.text


def test_suggestions_work_when_pasted_into_a_shell_and_leave_nothing_to_suggest(tmp_path, check):
    data = CocoSet(tmp_path / "it's (1) $HOME", ["pole"])
    for split in ("train", "val"):
        data.add(split, f"{split}.jpg", [(20 * i, 7 * i, 6, 54) for i in range(40)], size=(1280, 960))
    _, terminal, before, _ = check("laptop", f"data.root={data.write()}")
    assert len(before["suggestions"]) == 4
    assert before["command"] in terminal

    script = before["command"].replace("fpn-det train", r"printf '%s\n'", 1)
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()
    status, _, after, _ = check(*words)
    assert (status, after["suggestions"]) == (0, [])
    assert (before["fit"]["tiny_objects"], after["fit"]["tiny_objects"]) == (40, 0)
    assert after["fit"]["anchor_coverage"] > before["fit"]["anchor_coverage"] + 0.25


@pytest.mark.parametrize(("image_side", "box_side", "cure"), [(1600, 10, "input."), (4000, 8, "input.tile=480")])
def test_tiny_objects_are_named_with_the_size_or_tiles_that_keep_them(tmp_path, image_side, box_side, cure):
    data = CocoSet(tmp_path / "set", ["bird"])
    data.add("train", "sky.jpg", [(100, 100, box_side, box_side)], size=(image_side, image_side))
    train = open_dataset(DataSettings(str(data.write())), ["train"], need_images=False).splits["train"]
    warning = tiny_objects(train, InputSettings([500]))
    assert "sky.jpg" in warning
    assert cure in warning
    keys = re.findall(r"input\.[\w=\[\],]+", warning)
    larger = compose(None, Overrides.read(["input.short_sides=[500]", *keys])).input
    assert 8 <= resize_objects(train, larger).sides[0] < 9
    assert tiny_objects(train, larger) is None


def test_a_mask_preset_refuses_boxes_alone_and_counts_masks(tmp_path, check):
    data = CocoSet(tmp_path / "pets").fill()
    status, text, found, _ = check("mask_laptop", f"data.root={data.write()}")
    assert (status, [problem["kind"] for problem in found["problems"]]) == (2, ["no_masks"])
    assert "none of the 2 objects in train has one" in text
    data.add("train", "drawn.jpg", segmentation=[[20, 20, 80, 20, 20, 70]])
    status, _, found, _ = check("mask_laptop", f"data.root={data.write()}")
    assert (status, found["splits"]["train"]) == (0, {"images": 3, "boxes": 3, "masks": 1})


def test_retinanet_is_checked_by_its_own_levels_and_caps(tmp_path, check):
    data = CocoSet(tmp_path / "pets")
    for split in "train", "val":
        data.add(split, "full.jpg", [(x, y, 10, 10) for x in range(0, 150, 10) for y in range(0, 100, 10)])
    _, text, found, page = check("retinanet_laptop", f"data.root={data.write()}", "input.short_sides=[128]")
    assert found["fit"]["levels"] == {"P3": 1, "P4": 0, "P5": 0, "P6": 0, "P7": 0}
    assert found["fit"]["tiny_objects"] == 150  # under two cells of P3, though not of P2
    assert "model.retina.candidates" in page.text
    assert not re.search(r"model\.rpn|model\.roi|pooled", text + page.text)
