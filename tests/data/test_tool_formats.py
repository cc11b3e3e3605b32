import base64
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as reference

from fpn_det.data.dataset import open_dataset
from fpn_det.errors import UserError
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.inference.instances import SplitInstances
from fpn_det.schema.data import DataSettings, SplitSettings
from fpn_det.schema.evaluation import EvalSettings
from tests.data import tool_files as tools
from tests.data.exports import (
    BOTH,
    HEIGHT,
    TRAIN,
    VAL,
    WIDTH,
    WRITERS,
    coco,
    contents,
    labels_of,
    load,
    pooled,
    problems,
    write,
    write_image,
    write_images,
    write_voc,
)

ANY = ("box", "polygon", "bitmap")
TOOLS = {
    "labelme": (tools.write_labelme, "labelme", ANY),
    "cvat": (tools.write_cvat, "cvat", ANY),
    "cvat tracks": (tools.write_cvat_tracks, "cvat", ANY),
    "label studio": (tools.write_label_studio, "label_studio", ANY),
    "json-min": (tools.write_json_min, "label_studio", ANY),
    "tensorflow": (tools.write_tensorflow, "csv", ["box"]),
    "deepforest": (tools.write_deepforest, "csv", ["box"]),
    "open images": (tools.write_open_images, "csv", ["box"]),
    "penn-fudan": (tools.write_penn_fudan, "png_masks", ["bitmap"]),
    "segmentation object": (tools.write_segmentation_object, "png_masks", ["bitmap"]),
}
NAMES = ["cat", "серый кот", 'a, "b" & <c>', "010"]
BOX = (4, 6, 20, 30)


def draw(random, kind, column):
    """Within a quarter of the image, so that bitmaps do not cover each other."""
    left = column * WIDTH // 4
    if kind == "bitmap":
        bitmap = np.zeros((HEIGHT, WIDTH), np.bool_)
        top = random.integers(HEIGHT - 20)
        for x in range(left + random.integers(8), left + random.integers(9, 17)):
            bitmap[top + random.integers(8) : top + random.integers(9, 21), x] = True
        return bitmap
    x1, x2 = (left + random.uniform([0, 9], [7, 16])).tolist()
    y1, y2 = random.uniform([0, 28], [20, HEIGHT]).tolist()
    return (x1, y1, x2, y2) if kind == "box" else [[x1, y1], [x2, random.uniform(y1, y1 + 5)], [x1 + 1, y2]]


def expected_mask(drawn):
    if tools.kind_of(drawn) == "polygon":
        return reference.frPyObjects([np.ravel(drawn).tolist()], HEIGHT, WIDTH)[0]["counts"]
    return b"" if tools.kind_of(drawn) == "box" else reference.encode(np.asfortranarray(drawn, np.uint8))["counts"]


def read_whole(root, masks=False, **settings):
    """All the images as one split."""
    return open_dataset(DataSettings(root=str(root), **settings), ["train"], masks=masks)


def boxes_of(root, **settings):
    return contents(read_whole(root, **settings))["train"]


def block(x1, y1, x2, y2):
    bitmap = np.zeros((HEIGHT, WIDTH), np.bool_)
    bitmap[y1:y2, x1:x2] = True
    return bitmap


@pytest.mark.parametrize("tool", TOOLS)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32))
def test_random_labels_are_read_back_and_score_one_against_themselves(tool, seed):
    write_tool, format, kinds = TOOLS[tool]
    random = np.random.default_rng(seed)
    names = ["object"] if tool == "penn-fudan" else NAMES
    counts = [4, *random.integers(tool == "open images", 5, 3)]  # which has no row for an empty image
    images = {
        f"frame_{number:06}": [(str(random.choice(names)), draw(random, random.choice(kinds), n)) for n in range(count)]
        for number, count in enumerate(counts)
    }
    with tempfile.TemporaryDirectory() as folder:
        write_tool(Path(folder), images)
        dataset = read_whole(folder, masks=True)
    dataset.raise_if_unusable()
    split = dataset.splits["train"]
    assert dataset.format == format
    assert [record.path.stem for record in split] == list(images)

    objects = [(owner, *item) for owner, items in enumerate(images.values()) for item in items]
    owners, classes, drawings = zip(*objects, strict=True)
    boxes = np.array([tools.box_of(drawn) for drawn in drawings], np.float64)
    labels = np.array([split.classes.names.index(name) for name in classes])
    assert (split.owners.tolist(), split.objects.labels.tolist()) == (list(owners), labels.tolist())
    np.testing.assert_allclose(split.objects.boxes, boxes, rtol=0, atol=1e-9)
    assert list(split.objects.masks or [b""] * len(boxes)) == list(map(expected_mask, drawings))

    found = SplitInstances(boxes, np.ones(len(boxes)), labels, images=np.array(owners), rles=split.objects.masks)
    metrics = score(split, found, EvalSettings())
    assert metrics["AP"] == pytest.approx(1)
    if "box" not in map(tools.kind_of, drawings):
        assert metrics["segm"]["AP"] == pytest.approx(1)


BOX_TOOLS = ["labelme", "cvat", "label studio", "json-min", "tensorflow", "deepforest"]


@pytest.mark.parametrize("tool", BOX_TOOLS)
def test_splits_come_from_folders_or_are_given(tmp_path, tool):
    for split, images in BOTH.items():
        TOOLS[tool][0](tmp_path / split, tools.as_drawn(images))
    dataset = load(tmp_path)
    assert (contents(dataset), dataset.problems, dataset.classes.ids) == (BOTH, [], (1, 2))
    swapped = load(None, train=SplitSettings(str(tmp_path / "val")), val=SplitSettings(str(tmp_path / "train")))
    assert contents(swapped) == {"train": VAL, "val": TRAIN}


@pytest.mark.parametrize("format", WRITERS)
def test_stray_files_of_the_tools_change_nothing(tmp_path, format):
    root = WRITERS[format](tmp_path / "test_export")
    other = tools.as_drawn({"e": VAL["d"]})
    write(tmp_path / "val.csv", tools.table(tools.tensorflow_rows(other)))
    write(root / "a.json", tools.labelme("a", [tools.labelme_shape("fox", BOX)]))
    write(root / "tasks.json", [tools.task("a.jpg", tools.annotation([tools.region("fox", BOX)]))])
    write(root / "annotations.xml", tools.cvat(tools.cvat_images(other)))
    dataset = load(tmp_path)
    assert (dataset.format, contents(dataset), dataset.problems) == (format, BOTH, [])
    assert contents(load(tmp_path, ["val"], format="csv")) == {"val": {"e": VAL["d"]}}


def test_a_given_export_is_not_joined_by_the_files_it_was_made_from(tmp_path):
    tools.write_labelme(tmp_path / "data/val", tools.as_drawn({"z": VAL["d"]}))
    write_images(tmp_path / "data", TRAIN | VAL)
    file = write(tmp_path / "all.json", coco(TRAIN | VAL))
    assert pooled(load(tmp_path / "data", train=SplitSettings(str(file)))) == TRAIN | VAL


def test_labelme_groups_circles_and_shapes_that_are_no_objects(tmp_path):
    square = [[2, 2], [10, 2], [10, 10], [2, 10]]
    shapes = [
        tools.labelme_shape("cat", square, group_id=0),
        tools.labelme_shape("cat", block(20, 20, 30, 30), group_id=0),
        tools.labelme_shape("dog", BOX, group_id=0),
        tools.labelme_shape("dog", (40, 1, 50, 9), group_id=0),
        {"label": "ball", "shape_type": "circle", "points": [[30, 30], [36, 38]]},
        {"label": "nose", "shape_type": "point", "points": [[3, 3]]},
        tools.labelme_shape("__ignore__", BOX),
    ]
    write(write_image(tmp_path / "a.jpg").with_suffix(".json"), tools.labelme("a", shapes))
    write_image(tmp_path / "unseen.jpg")
    dataset = read_whole(tmp_path, masks=True)
    objects = [("cat", 2, 2, 30, 30), ("dog", *BOX), ("dog", 40, 1, 50, 9), ("ball", 20, 20, 40, 40)]
    assert contents(dataset)["train"] == {"a": objects}
    cat, _, _, ball = dataset.splits["train"].objects.masks
    assert cat == expected_mask(block(2, 2, 10, 10) | block(20, 20, 30, 30))
    assert reference.area({"size": [HEIGHT, WIDTH], "counts": ball}) == pytest.approx(100 * np.pi, rel=0.02)
    assert problems(dataset, "unused_shape")[0].record == "shape 6 (a.jpg)"
    assert problems(dataset, "unlabelled_image")[0].record == "image unseen.jpg"


def test_a_damaged_labelme_file_in_a_split_is_not_taken_for_coco(tmp_path):
    for split, images in BOTH.items():
        tools.write_labelme(tmp_path / split, tools.as_drawn(images))
    write(tmp_path / "val/d.json", '{"version": "5.5.0", "fl')
    with pytest.raises(UserError, match=r"d\.json: it is not valid JSON"):
        contents(load(tmp_path))


def test_labelme_images_within_the_files_go_to_the_cache(tmp_path):
    for version in ("first", "second"):
        data = write_image(tmp_path / f"{version}.jpg").read_bytes()
        content = tools.labelme("a", [tools.labelme_shape("cat", BOX)], imageData=base64.b64encode(data).decode())
        file = write(tmp_path / "data/a.json", content)
        split = read_whole(file.parent).splits["train"]
        assert (labels_of(split), split[0].path.read_bytes()) == ({"a": [("cat", *BOX)]}, data)
        assert list(file.parent.iterdir()) == [file]


def test_cvat_project_with_subsets_rotation_and_its_own_order_of_classes(tmp_path):
    turned = '<box label="cat" xtl="10" ytl="20" xbr="30" ybr="26" rotation="90"/><tag label="day"/>'
    turned += '<ellipse label="dog" cx="30" cy="20" rx="10" ry="4" rotation="90"/>'
    body = tools.cvat_images(tools.as_drawn(TRAIN), 'subset="Train"')
    body += tools.cvat_image("a.jpg", turned, 'subset="Validation"')
    file = write(tmp_path / "annotations.xml", tools.cvat(body, ["dog", "cat"]))
    write_images(tmp_path / "images/Train", TRAIN)
    write_images(tmp_path / "images/Validation", ["a"])
    dataset = load(tmp_path)
    assert contents(dataset) == {"train": TRAIN, "val": {"a": [("cat", 17, 13, 23, 33), ("dog", 26, 10, 34, 30)]}}
    assert dataset.splits["val"][0].path.parent.name == "Validation"
    assert (dataset.classes.names, [problem.kind for problem in dataset.problems]) == (("dog", "cat"), ["rotated_box"])
    assert boxes_of(file) == TRAIN


def test_cvat_tracks_without_frames_name_the_export_to_choose(tmp_path):
    tools.write_cvat_tracks(tmp_path, {"photo": [("cat", BOX)]})
    with pytest.raises(UserError, match=r"annotations\.xml: its tracks need.*CVAT for images"):
        load(tmp_path)


def test_label_studio_chooses_among_annotations_and_leaves_out_what_nobody_labelled(tmp_path):
    def by(name, **fields):
        return tools.annotation([tools.region(name, BOX)], **fields)

    later = {"updated_at": "2026-01-01T10:00:00Z"}
    tasks = [
        tools.task("a.jpg", by("old"), by("new", **later), by("old")),
        tools.task("b.jpg", by("true", ground_truth=True), by("new", **later)),
        tools.task("c.jpg", by("old"), by("skipped", was_cancelled=True, **later)),
        tools.task("d.jpg", tools.annotation([], was_cancelled=True)),
        tools.task("e.jpg") | {"predictions": [by("guess")]},
    ]
    write_images(tmp_path, "abcde")
    dataset = read_whole(write(tmp_path / "export.json", tasks))
    assert contents(dataset)["train"] == {"a": [("new", *BOX)], "b": [("true", *BOX)], "c": [("old", *BOX)]}
    assert [len(problems(dataset, kind)) for kind in ("several_annotations", "unlabelled_image")] == [2, 2]
    rows = [tools.json_min_row(1, "a", [("new", BOX)], **later), tools.json_min_row(1, "a", [("old", BOX)])]
    rows.append(tools.json_min_row(2, "b", [], annotation_id=None))
    assert boxes_of(write(tmp_path / "export.json", rows)) == {"a": [("new", *BOX)]}


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/3/0a1b2c3d-my_cat_1.jpg", "my cat (1).jpg"),
        ("/data/upload/3/0a1b2c3d-cat.jpg", "0a1b2c3d-cat.jpg"),
        ("/data/local-files/?d=home/me/my%20cat.jpg", "my cat.jpg"),
        ("s3://bucket/cats/cat.jpg?signature=a/b.png", "cat.jpg"),
    ],
)
def test_label_studio_addresses_lead_to_local_files(tmp_path, address, file):
    write(tmp_path / "export.json", [tools.task(address, tools.annotation([tools.region("cat", BOX)]))])
    assert boxes_of(write_image(tmp_path / "photos" / file).parents[1]) == {Path(file).stem: [("cat", *BOX)]}


def test_two_uploads_of_one_name_do_not_share_an_image(tmp_path):
    labels = tools.annotation([tools.region("cat", BOX)])
    write(tmp_path / "export.json", [tools.task(f"/data/upload/1/{digit * 8}-a.jpg", labels) for digit in "12"])
    with pytest.raises(UserError, match=r"11111111-a\.jpg and .*22222222-a\.jpg both refer to"):
        boxes_of(write_image(tmp_path / "a.jpg").parent)


def test_label_studio_turns_about_the_corner_and_repeats_regions(tmp_path):
    turned = tools.region("cat", (20, 10, 36, 16), rotation=90)
    choice = turned | {"value": {key: turned["value"][key] for key in ("x", "y", "width", "height")} | {"choices": []}}
    sizeless = {"value": tools.region("dog", BOX)["value"]}
    tasks = [tools.task("a.jpg", tools.annotation([turned, choice])), tools.task("b.jpg", tools.annotation([sizeless]))]
    write(tmp_path / "export.json", tasks)
    write_images(tmp_path, "ab")
    assert boxes_of(tmp_path) == {"a": [("cat", 14, 10, 20, 26)], "b": [("dog", *BOX)]}


ROWS = tools.tensorflow_rows(tools.as_drawn(TRAIN))
SAVED = {
    "semicolons": tools.table([[f"{c},0" if isinstance(c, int) else c for c in row] for row in ROWS], delimiter=";"),
    "tabs in UTF-16": tools.table(ROWS, delimiter="\t").encode("utf-16"),
    "a BOM and quotes": tools.table(ROWS, quoting=1).encode("utf-8-sig"),
    "a title and empty rows": tools.table([["My boxes"], [], *ROWS[:2], [""] * 8, *ROWS[2:], []]),
    "capitals and spaces": tools.table([[f" {title.upper()} " for title in ROWS[0]], *ROWS[1:]]),
    "an index and a second header": tools.table(["", *row] for row in [*ROWS[:2], ROWS[0], *ROWS[2:]]),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_way_that_a_table_was_saved_changes_nothing(tmp_path, form):
    write_images(tmp_path, TRAIN)
    assert boxes_of(write(tmp_path / "boxes.CSV", SAVED[form])) == TRAIN


def test_tables_are_split_by_name_by_column_or_by_their_images_folders(tmp_path):
    whole = tools.tensorflow_rows(tools.as_drawn(TRAIN | VAL))
    for split, images in BOTH.items():
        write(tmp_path / f"name/{split}_labels.csv", tools.table(tools.tensorflow_rows(tools.as_drawn(images))))
        write_images(tmp_path / "folder" / split, images)
        write_images(tmp_path / "name/images", images)
        write_images(tmp_path / "column", images)
    write(tmp_path / "name/labels.csv", tools.table(whole))
    write(tmp_path / "folder/labels.csv", tools.table(whole))
    splits = ["split", *("valid" if row[0][0] in VAL else "train" for row in whole[1:])]
    write(tmp_path / "column/labels.csv", tools.table([*row, split] for row, split in zip(whole, splits, strict=True)))
    assert [contents(load(tmp_path / way)) for way in ("name", "column", "folder")] == [BOTH] * 3


def test_voc_takes_its_masks_from_segmentation_object(tmp_path):
    bitmaps = [block(*box) for _, *box in TRAIN["a"]]
    write(write_voc(tmp_path) / "SegmentationObject/a.png", tools.png(tools.paint(bitmaps, [1, 2]), palette=True))
    write(tmp_path / "SegmentationObject/b.png", tools.png(tools.paint(bitmaps, [1, 2]), palette=True))
    dataset = read_whole(tmp_path, masks=True)
    assert list(dataset.splits["train"].objects.masks) == [*map(expected_mask, bitmaps), b""]
    assert problems(dataset, "unused_mask")[0].file.endswith("b.png")
    write(tmp_path / "SegmentationObject/a.png", tools.png(tools.paint(bitmaps, [2, 1]), palette=True))
    assert read_whole(tmp_path, masks=True).splits["train"].objects.masks is None


def test_masks_in_colour_take_their_classes_from_the_labelmap(tmp_path):
    bitmaps = [block(*box) for _, *box in TRAIN["a"]]
    for kind, values in {"Object": [1, 2], "Class": [9, 5]}.items():
        colours = tools.paint(bitmaps, values)[..., None] * np.array([1, 2, 3], np.uint8)
        write(tmp_path / f"Segmentation{kind}/a.png", tools.png(colours))
    write(tmp_path / "labelmap.txt", "background:0,0,0::\ndog:5,10,15::\ncat:9,18,27::\n")
    assert boxes_of(write_image(tmp_path / "JPEGImages/a.jpg").parents[1]) == {"a": TRAIN["a"]}


def test_masks_of_classes_are_not_taken_for_masks_of_objects(tmp_path):
    write(tmp_path / "masks/a.png", tools.png(tools.paint([block(1, 1, 5, 5), block(20, 20, 30, 30)], [255, 255])))
    write_image(tmp_path / "images/a.png")
    with pytest.raises(UserError, match=r"seem to mark classes.*data\.format=png_masks"):
        boxes_of(tmp_path)
    assert boxes_of(tmp_path, format="png_masks") == {"a": [("object", 1, 1, 30, 30)]}


def in_labelme(**fields):
    return "a.json", tools.labelme("a", [tools.labelme_shape("cat", BOX) | fields])


def in_cvat(shape):
    return "all.xml", tools.cvat(tools.cvat_image("a.jpg", shape))


def in_label_studio(**fields):
    return "all.json", [tools.task("a.jpg", tools.annotation([tools.region("cat", BOX, **fields)]))]


HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
NOISE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH), np.uint8)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (*in_labelme(points=[[1, 2], [3]]), r"shape 1 \(a\.jpg\): it needs 2 or more points"),
        (*in_labelme(label=" "), "shape 1 .*no class"),
        (*in_labelme(shape_type="mask", mask="AAAA"), "shape 1 .*not a valid PNG"),
        ("a.json", '{"imagePath": "a.jpg", "flags": ' + "[" * 10**5, "nested too deeply"),
        (*in_cvat('<box label="cat" xtl="1" ytl="1" xbr="x" ybr="9"/>'), "line 5 .*'x' is not a number"),
        (*in_cvat('<mask label="cat" rle="1, 2" left="0" top="0" width="2" height="2"/>'), "do not add up"),
        (*in_cvat('<mask label="cat" rle="1" left="0" top="0" width="99999" height="99999"/>'), "at most 268"),
        ("all.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotations>&e;</annotations>', "DOCTYPE"),
        ("all.xml", "<annotations>" + "<a>" * 1000, "depth"),
        (*in_label_studio(rle=[255] * 20), "region 1 .*brush mask is damaged"),
        (*in_label_studio(x=None), "region 1 .*not a number"),
        (*in_label_studio(rectanglelabels=[]), "region 1 .*no class"),
        ("all.json", '[{"lead_time": 1, "drafts": ' + "[" * 10**5, "nested too deeply"),
        ("all.csv", f"{HEADER}a.jpg,cat,1,5,2,9,9\n", "line 2 .*7 cells"),
        ("all.csv", f"{HEADER}a.jpg,cat,1,2,9\n", "line 2 .*lacks a coordinate"),
        ("all.csv", f'{HEADER}a.jpg,cat,1,2,"1,024",9\n', "line 2 .*thousands"),
        ("all.csv", f'{HEADER}a.jpg,"cat,1,2,9,9\n', "line 2: unexpected end"),
        ("all.csv", f"{HEADER}a.jpg,café,1,2,9,9\n".encode("cp1252"), "not UTF-8"),
        ("all.csv", HEADER.replace("class", "species"), "no column called class"),
        ("masks/a.png", tools.png(NOISE), "scattered"),
        ("masks/a.png", tools.png(NOISE)[:200], "not a valid PNG"),
        ("all.xml", "", "an empty file"),
        ("all.json", "// mine\n[]", "does not start as JSON"),
        ("train.tfrecord", b"", "TFRecord.*Export as COCO"),
        ("all.json", [{"image": "a.jpg", "annotations": [{"coordinates": {}}]}], "CreateML.*Export as COCO"),
        ("all.json", {"a.jpg1": {"regions": [{"shape_attributes": {}}]}}, "VIA.*as COCO"),
        ("a.jpg.json", {"objects": [{"classTitle": "cat"}]}, "Supervisely.*COCO"),
        ("default.json", {"items": [{"annotations": [{"label_id": 0, "bbox": []}]}]}, "Datumaro"),
        ("all.csv", "a.jpg,1,2,9,9,cat\n", "without a header.*add the first line"),
    ],
    ids=lambda value: json.dumps(value, default=str)[:24],
)
def test_bad_input_is_named_with_its_file(tmp_path, file, content, message):
    write(tmp_path / file, content)
    write_image(tmp_path / "a.jpg")
    with pytest.raises(UserError, match=rf"{file}.*{message}"):
        boxes_of(tmp_path)
