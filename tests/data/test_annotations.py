import numpy as np
import pytest

from fpn_det.errors import UserError
from tests.data.exports import (
    BOTH,
    TRAIN,
    VAL,
    WRITERS,
    contents,
    labels_of,
    load,
    problems,
    voc,
    write,
    write_coco,
    write_image,
    write_voc,
    write_yolo,
)


def edited(root, part, *changes):
    """A COCO data set in which the first records of `part` in val have these changes. `...` removes a key."""

    def edit(split, content):
        for record, change in zip(content[part], changes if split == "val" else (), strict=False):
            record.update(change)
            for key in [key for key in record if record[key] is ...]:
                del record[key]

    return load(write_coco(root, edit=edit))


@pytest.mark.parametrize("ids", [(0, 1), (7, 7), ("x", 2**70), (..., ...)])
def test_annotation_ids_do_not_matter(tmp_path, ids):
    assert contents(edited(tmp_path, "annotations", *({"id": id} for id in ids))) == BOTH


def test_images_that_share_an_id_stop_the_run(tmp_path):
    with pytest.raises(UserError, match=r"instances_val\.json, image 1: d\.jpg and e\.jpg share"):
        edited(tmp_path, "images", {}, {"id": 1}).raise_if_unusable()


@pytest.mark.parametrize(
    ("ids", "references"),
    [([1, 2], ["1", "2"]), (["1", "2"], [1, 2.0]), (["d", "007"], ["d", "007"]), ([2**40, 0], [2**40, 0])],
)
def test_images_keep_the_ids_of_their_file(tmp_path, ids, references):
    def edit(split, content):
        if split == "val":
            for image, row, id, reference in zip(*list(content.values())[:2], ids, references, strict=True):
                image["id"], row["image_id"] = id, reference

    dataset = load(write_coco(tmp_path, edit=edit))
    assert contents(dataset) == BOTH
    assert [record.id for record in dataset.splits["val"]] == ids


@pytest.mark.parametrize(("area", "expected"), [(..., 256), (0, 256), (None, 256), (99.5, 99.5), ("99.5", 99.5)])
def test_a_positive_area_is_kept_and_any_other_is_the_box(tmp_path, area, expected):
    objects = edited(tmp_path, "annotations", {"area": area}).splits["val"][0].objects
    assert (objects.areas.tolist(), objects.crowd.tolist()) == ([expected], [False])


@pytest.mark.parametrize("category", [..., None, 9, "cat"])
def test_a_missing_or_unlisted_category_stops_the_run(tmp_path, category):
    with pytest.raises(UserError, match=r"instances_val\.json, annotation 1 \(d\.jpg\): .*category_id"):
        edited(tmp_path, "annotations", {"category_id": category}).raise_if_unusable()


@pytest.mark.parametrize("name", [..., None, " "])
def test_a_category_with_boxes_needs_a_name(tmp_path, name):
    with pytest.raises(UserError, match="category 1: it has boxes but no name"):
        edited(tmp_path, "categories", {"name": name}).raise_if_unusable()


def test_an_annotation_of_an_unlisted_image_is_named(tmp_path):
    dataset = edited(tmp_path, "annotations", {"image_id": 99})
    assert contents(dataset)["val"] == VAL | {"d": []}
    assert "99" in problems(dataset, "unknown_image")[0].what


@pytest.mark.parametrize(
    ("box", "kind", "scored"),
    [
        ([8, 8, 10, 0], "box_without_area", 1),
        ([70, 8, 10, 10], "box_outside_image", 1),
        ([8, 8, -4, 4], "box_of_negative_size", 0),
        ([8, float("nan"), 4, 4], "box_not_four_numbers", 0),
        ([8, 8, float("inf"), 4], "box_not_four_numbers", 0),
        ([8, 8, 4], "box_not_four_numbers", 0),
        (..., "box_not_four_numbers", 0),
        ("oops", "box_not_four_numbers", 0),
    ],
)
def test_a_bad_box_is_named_and_not_taught(tmp_path, box, kind, scored):
    dataset = edited(tmp_path, "annotations", {"bbox": box})
    dataset.raise_if_unusable()
    record = dataset.splits["val"][0]
    assert (len(record.targets()[0]), len(record.objects), dataset.splits["val"].usable.sum()) == (0, scored, 1)
    assert [problem.record for problem in problems(dataset, kind)] == ["annotation 1 (d.jpg)"]


@pytest.mark.parametrize(
    ("box", "hint"), [([40, 30, 60, 45], "xyxy"), ([0.5, 0.5, 0.2, 0.3], "normalised"), ([400, 300, 20, 20], "xyxy")]
)
def test_boxes_in_another_convention_stop_the_run(tmp_path, box, hint):
    def edit(split, content):
        for row in content["annotations"]:
            row["bbox"] = box

    with pytest.raises(UserError, match=hint):
        load(write_coco(tmp_path, {"train": dict.fromkeys("abcdefgh", VAL["d"])}, edit=edit)).raise_if_unusable()


def test_yolo_rows_in_pixels_stop_the_run(tmp_path):
    write(write_yolo(tmp_path) / "labels/val/d.txt", "0 16 16 8 8\n" * 6)
    with pytest.raises(UserError, match="not pixels"):
        load(tmp_path).raise_if_unusable()


def test_a_box_past_the_edge_is_clipped_for_training_only(tmp_path):
    dataset = edited(tmp_path, "annotations", {"bbox": [50, 8, 16, 16]})
    record = dataset.splits["val"][0]
    assert record.objects.boxes.tolist() == [[50, 8, 66, 24]]
    assert record.targets()[0].tolist() == [[50, 8, 64, 24]]
    assert len(problems(dataset, "box_past_edge")) == 1


@pytest.mark.parametrize("flag", [1, True, "1", 1.0])
def test_a_crowd_is_scored_but_not_taught(tmp_path, flag):
    split = edited(tmp_path, "annotations", {"iscrowd": flag}, {"iscrowd": "0"}).splits["val"]
    assert (split.objects.crowd.tolist(), len(split[0].targets()[0])) == ([True, False], 0)


def test_a_rotated_box_becomes_the_box_around_it(tmp_path):
    dataset = edited(tmp_path, "annotations", {"bbox": [50, 90, 100, 20], "attributes": {"rotation": 90}})
    assert dataset.splits["val"][0].objects.boxes.tolist() == [[90, 50, 110, 150]]
    assert len(problems(dataset, "rotated_box")) == 1


def test_a_box_given_twice_is_named(tmp_path):
    dataset = load(write_coco(tmp_path, {"train": TRAIN, "val": {"d": VAL["d"] * 2, "e": VAL["d"]}}))
    assert [problem.record for problem in problems(dataset, "repeated_box")] == ["annotation 2 (d.jpg)"]


def test_voc_counts_from_one_and_takes_its_size_from_the_image(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>9</xmin><ymin>9</ymin><xmax>11</xmax><ymax>11</ymax></bndbox></part>"
    write(write_voc(tmp_path) / "Annotations/d.xml", voc([("cat", -1, 44.7, 10, 48)], size=(0, 0), extra=part))
    write(tmp_path / "Annotations/e.xml", voc(VAL["e"], extra="<difficult>1</difficult>"))
    split = load(tmp_path).splits["val"]
    assert labels_of(split)["d"] == [("cat", 0, 44.7, 10, 48)]
    assert (split.sizes.tolist(), split.objects.difficult.tolist()) == ([[48, 64]] * 2, [False, True])


def test_an_image_without_xml_is_not_taught_as_empty(tmp_path):
    (write_voc(tmp_path) / "Annotations/b.xml").unlink()
    dataset = load(tmp_path)
    assert list(contents(dataset)["train"]) == ["a", "c"]
    assert problems(dataset, "unlabelled_image")[0].file.endswith("b.jpg")


def test_when_nothing_is_left_each_rule_says_what_it_removed(tmp_path):
    train = {"a": [("cat", 4, 4, 4, 9), ("cat", 9, 9, 4, 4), ("dog", 1, 1, 9, 9), ("dog", 2, 2, 9, 9)]}
    with pytest.raises(UserError, match=r"2 of classes that data\.classes.*1 with .*negative size, 1 without area"):
        load(write_coco(tmp_path, {"train": train, "val": VAL}), classes=["cat"]).raise_if_unusable()


@pytest.mark.parametrize("format", WRITERS)
def test_a_corrected_label_counts_and_a_moved_folder_does_not(tmp_path, format):
    before = load(WRITERS[format](tmp_path / "x")).fingerprint()
    moved = (tmp_path / "x").rename(tmp_path / "y")
    assert load(moved).fingerprint() == before
    corrected = BOTH | {"val": VAL | {"d": [("dog", 8, 8, 24, 24)]}}
    dataset = load(WRITERS[format](moved.rename(tmp_path / "x"), corrected))
    assert contents(dataset) == corrected
    assert dataset.fingerprint() != before


def test_a_changed_image_changes_the_fingerprint(tmp_path):
    before = load(write_coco(tmp_path)).fingerprint()
    write_image(tmp_path / "train/a.jpg", np.zeros((48, 64), np.uint8))
    assert load(tmp_path).fingerprint() != before


def test_one_pass_names_every_fault(tmp_path):
    write_yolo(tmp_path)
    write(tmp_path / "labels/train/a.txt", "0 .5 .5 .2\n7 .5 .5 .2 .2\n0 .5 x .2 .2\n0 .5 .5 0 .2\n1 .5 .5 .2 .2")
    write(tmp_path / "labels/train/orphan.txt", "0 .5 .5 .2 .2")
    write(tmp_path / "labels/val/d.txt", b"\xff0 .5")
    write(tmp_path / "images/val/e.jpg", b"")
    found = {(p.kind, p.split, p.file.rpartition("/")[2], p.record[:6]) for p in load(tmp_path).problems}
    assert found >= {
        ("bad_record", "train", "a.txt", "line 1"),
        ("unknown_category", "train", "a.txt", "line 2"),
        ("bad_record", "train", "a.txt", "line 3"),
        ("box_without_area", "train", "a.txt", "line 4"),
        ("label_without_image", "train", "orphan.txt", ""),
        ("unreadable_file", "val", "d.txt", ""),
        ("unreadable_image", "val", "e.jpg", ""),
    }


@pytest.mark.parametrize("keep", [0, 5, -5])
def test_a_cut_validation_file_is_not_replaced_by_a_made_split(tmp_path, keep):
    file = write_coco(tmp_path) / "annotations/instances_val.json"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(UserError, match=r"instances_val\.json: it is not valid JSON"):
        load(tmp_path).raise_if_unusable()


def test_faults_in_the_test_split_do_not_stop_training(tmp_path):
    (write_coco(tmp_path, BOTH | {"test": {"f": VAL["d"]}}) / "test/f.jpg").unlink()
    assert [problem.severity for problem in problems(load(tmp_path), "missing_image")] == ["warning"]
    with pytest.raises(UserError, match=r"f\.jpg"):
        load(tmp_path, ["test"]).raise_if_unusable()


def test_the_summary_is_short_and_cannot_act_on_the_terminal(tmp_path):
    def edit(split, content):
        content["images"] += [{"id": 10 + n, "file_name": f"\x1b[2J{n}.jpg"} for n in range(5) if split == "val"]

    dataset = load(write_coco(tmp_path, edit=edit))
    head, title, *lines = dataset.summary().splitlines()
    assert head.endswith("(COCO), 2 classes; train: 3 images, 3 boxes; val: 2 images, 2 boxes")
    assert title.startswith("error: missing image (5).")
    assert (len(lines), lines[0].count("\\x1b[2J0.jpg"), "2 more" in lines[3]) == (4, 1, True)
    assert len(dataset.summary(None).splitlines()) == 7


@pytest.mark.parametrize(("crowds", "named"), [(5, []), (20, ["20 of the 30 boxes of 'cat' have iscrowd 1"])])
def test_masks_that_were_exported_as_crowds_are_named(tmp_path, crowds, named):
    def edit(split, content):
        for annotation in content["annotations"][:crowds] if split == "train" else ():
            annotation["iscrowd"] = 1

    splits = {"train": {"a": [("cat", x, 2, x + 9, 20) for x in range(30)]}, "val": VAL}
    assert [each.what for each in problems(load(write_coco(tmp_path, splits, edit=edit)), "many_crowds")] == named


def test_an_image_with_two_records_is_named(tmp_path):
    [problem] = edited(tmp_path, "images", {}, {"file_name": "d.jpg"}).problems
    assert (problem.kind, problem.record, problem.what) == (
        "repeated_image",
        "image 2",
        "image 1 has the same file, d.jpg",
    )
