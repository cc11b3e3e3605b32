import json
from pathlib import Path

import cv2
import pytest

import fpn_det
from fpn_det import UserError
from fpn_det.data.dataset import open_dataset
from fpn_det.schema.data import DataSettings
from tests.labelling.test_choice import scene

NAMES = "cat", "<b>dog"
BOXES = [2.25, 2, 20, 20], [34, 2, 20.5, 20], [2, 34, 20, 20]


def write_case(split="train", **extra):
    """Results that are right, and labels with a wrong class in image 1, a loose box in 2 and one missing in 3."""
    Path("cells", split).mkdir(parents=True)
    images = [{"id": number, "file_name": f"{number}.png", "width": 64, "height": 64} for number in range(8)]
    truth = [{"image_id": i, "category_id": 1 + k % 2, "bbox": box} for i in range(8) for k, box in enumerate(BOXES)]
    results = [row | {"score": 0.9} for row in truth]
    results[3]["score"] = 0.95
    labels = [row | {"id": number} for number, row in enumerate(truth)]
    labels[3]["category_id"] = 2
    labels[6]["bbox"] = [2, 2, 31, 31]
    labels[5] |= extra
    del labels[9]
    for image in images:
        cv2.imwrite(f"cells/{split}/{image['file_name']}", scene(image["id"]))
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)]
    content = {"images": images, "annotations": labels, "categories": categories}
    Path("cells", split, "labels.json").write_text(json.dumps(content))
    Path("results.json").write_text(json.dumps(results))


def correct(*overrides):
    common = ["data.root=cells", "data.split=train", "eval.corrections=10", "eval.report=false", "output=out"]
    fpn_det.evaluate("results.json", [*common, *overrides])
    return Path("out/corrections")


def labels_in(root):
    """Of all splits, by the image's name."""
    dataset = open_dataset(DataSettings(root), masks=True)
    dataset.raise_if_unusable()

    def rows(objects):
        names = [dataset.classes.names[label] for label in objects.labels]
        masks = objects.masks or [b""] * len(objects)
        return sorted(zip(names, objects.boxes.round(3).tolist(), objects.crowd.tolist(), masks, strict=True))

    return {record.path.name: rows(record.objects) for split in dataset.splits.values() for record in split}


@pytest.fixture
def cells():
    write_case()
    add_val()


def add_val():
    Path("cells/val").mkdir()
    cv2.imwrite("cells/val/v.png", scene(99))
    content = json.loads(Path("cells/train/labels.json").read_text())
    content["images"] = [content["images"][0] | {"file_name": "v.png"}]
    content["annotations"] = content["annotations"][:3]
    Path("cells/val/labels.json").write_text(json.dumps(content))


def test_each_kind_is_found_and_the_likeliest_are_first(cells):
    folder = correct()
    suggestions = json.loads((folder / "suggestions.json").read_text())
    found = [(each["kind"], each["file"]) for each in suggestions]
    assert found == [("wrong class", "1.png"), ("missing label", "3.png"), ("loose box", "2.png")]
    assert suggestions[1]["suggestion"] == {"class": "cat", "bbox": BOXES[0], "score": 0.9}
    page = (folder / "report.html").read_text()
    assert page.count("data:image/jpeg") == 3
    assert "&lt;b&gt;dog" in page
    assert "<b>dog" not in page


@pytest.mark.parametrize("form", ["coco", "csv", "voc", "yolo"])
def test_corrections_that_nobody_reviews_change_no_label(cells, form):
    folder = str(correct(f"predict.format={form}"))
    before = labels_in("cells")
    assert labels_in(folder) == {name: before[name] for name in ("1.png", "2.png", "3.png")}
    assert labels_in(["cells", folder]) == before


def test_applied_corrections_mend_the_set_that_they_are_joined_to(cells):
    before = labels_in("cells")
    after = labels_in(["cells", str(correct("eval.apply_corrections=true"))])
    assert before != after == dict.fromkeys(before, before["0.png"])


@pytest.mark.parametrize(
    ("extra", "word"), [({"iscrowd": 1}, "crowds"), ({"segmentation": [[2, 34, 22, 34, 11, 41, 2, 54]]}, "masks")]
)
def test_crowds_and_masks_are_kept_or_the_format_is_refused(extra, word):
    write_case(**extra)
    add_val()
    with pytest.raises(UserError, match=f"yolo cannot hold its {word}"):
        correct("predict.format=yolo")
    before = labels_in("cells")["1.png"]
    assert any(crowd or mask for _, _, crowd, mask in before)
    assert labels_in(str(correct()))["1.png"] == before
    correct("eval.apply_corrections=true")
    assert len(labels_in("out/corrections-2")["3.png"]) == 3


def test_difficult_objects_need_voc_and_stay_difficult(cells):
    folder = correct("predict.format=voc").rename("first")
    file = folder / "Annotations/1.xml"
    file.write_text(file.read_text().replace("<difficult>0", "<difficult>1").replace("<difficult>1", "<difficult>0", 1))
    both = f"data.root=[cells,{folder}]"
    results = json.loads(Path("results.json").read_text())
    Path("results.json").write_text(json.dumps([row | {"image_id": f"cells:{row['image_id']}"} for row in results]))
    common = [both, "data.split=train", "eval.corrections=1", "eval.report=false", "output=again"]
    with pytest.raises(UserError, match=r"difficult objects\. Add predict\.format=voc"):
        fpn_det.evaluate("results.json", common)
    fpn_det.evaluate("results.json", [*common, "predict.format=voc"])
    [written] = Path("again/corrections/Annotations").iterdir()
    assert written.read_text().count("<difficult>1") == 2


def test_classes_that_were_left_out_are_refused(cells):
    with pytest.raises(UserError, match=r"data\.classes=null"):
        correct("data.classes=[cat]")


def test_a_later_evaluation_leaves_the_corrections_alone(cells):
    labels = correct() / "predictions.json"
    labels.write_text("corrected")
    correct("eval.corrections=1")
    correct("eval.corrections=null")
    assert labels.read_text() == "corrected"
    assert len(list(Path("out/corrections/images").iterdir())) == 3
    assert [path.name for path in Path("out/corrections-2/images").iterdir()] == ["1.png"]


def test_a_label_that_the_model_partly_agrees_with_comes_later(cells):
    results = json.loads(Path("results.json").read_text())
    Path("results.json").write_text(json.dumps([*results, results[3] | {"category_id": 2, "score": 0.6}]))
    suggestions = json.loads((correct() / "suggestions.json").read_text())
    assert suggestions[0]["kind"] == "missing label"
    assert "wrong class" not in [each["kind"] for each in suggestions[:2]]
