import shutil

import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.errors import UserError
from fpn_det.schema.data import DataSettings, SplitSettings
from tests.data.exports import (
    BOTH,
    TRAIN,
    VAL,
    WRITERS,
    coco,
    contents,
    labels_of,
    load,
    picture,
    pooled,
    problems,
    voc,
    write,
    write_coco,
    write_image,
    write_images,
    write_txts,
    write_voc,
    write_xmls,
    write_yolo,
    yolo,
)

ALL = TRAIN | VAL
ROBOFLOW = {"train": TRAIN, "valid": VAL}
every_format = pytest.mark.parametrize("format", WRITERS)


@every_format
@pytest.mark.parametrize("wrapper", [".", "export", "test_export (1)/données"])
def test_the_root_may_be_the_data_set_or_a_folder_around_it(tmp_path, format, wrapper):
    WRITERS[format](tmp_path / wrapper)
    dataset = load(tmp_path)
    assert (dataset.format, contents(dataset), dataset.problems) == (format, BOTH, [])


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("annotations/instances_{}2017.json", "images/{}2017"),
        ("annotations/anything_{}.json", "{}2017"),
        ("{}.json", "images"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}/labels.json", "{}/data"),
        ("meta/Cells{}Set.JSON", "pictures/nested/deep"),
    ],
)
def test_coco_files_find_their_images(tmp_path, annotations, images):
    for split, members in BOTH.items():
        write(tmp_path / annotations.format(split.title() if "Cells" in annotations else split), coco(members))
        write_images(tmp_path / images.format(split), members)
    assert contents(load(tmp_path)) == BOTH


def test_captions_keypoints_results_and_unlabelled_tests_are_passed_over(tmp_path):
    folder = write_coco(tmp_path) / "annotations"
    for split in BOTH:
        people = coco({"a": [("cat", 1, 1, 5, 5)]})
        people["annotations"][0]["keypoints"] = [1, 1, 2]
        write(folder / f"person_keypoints_{split}.json", people)
        write(folder / f"captions_{split}.json", {"images": [], "annotations": [{"image_id": 1, "caption": "A cat"}]})
    write(folder / "image_info_test.json", {"images": coco(VAL)["images"], "categories": []})
    write(folder / "val_results.json", [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2], "score": 1}])
    assert contents(load(tmp_path)) == BOTH


def test_a_run_folder_inside_the_data_is_not_data(tmp_path):
    write_yolo(tmp_path)
    for name in ("last.pt", "metrics.jsonl", "predictions.json"):
        write(tmp_path / "runs" / "first" / name, coco(VAL))
    assert contents(load(tmp_path)) == BOTH


@pytest.mark.parametrize("root", [".", "VOCdevkit"])
def test_voc_2007_and_2012_train_on_both_and_validate_on_the_2007_test(tmp_path, root):
    kit = tmp_path / "VOCdevkit"
    a, b, c = ({stem: objects} for stem, objects in TRAIN.items())
    write_voc(kit / "VOC2007", {"train": a, "val": b, "trainval": a | b, "test": VAL})
    write_voc(kit / "VOC2012", {"train": c, "trainval": c})
    write(kit / "VOC2012/ImageSets/Main/test.txt", "never_published\n")
    dataset = load(tmp_path / root)
    assert contents(dataset) == BOTH | {"test": VAL}
    assert "2007 test" in problems(dataset, "voc_07_12")[0].action
    assert not problems(dataset, "duplicate_across_splits")


def test_voc_reads_the_plain_lists_of_the_main_task(tmp_path):
    write_voc(tmp_path, BOTH | {"trainval": ALL})
    write(tmp_path / "ImageSets/Main/train_val.txt", "a  1\nd -1\n")  # the class "train"
    write(tmp_path / "ImageSets/Segmentation/val.txt", "a\n")
    write_images(tmp_path / "SegmentationClass", ALL, ".png")
    dataset = load(tmp_path)
    assert contents(dataset) == BOTH
    assert {record.path.parent.name for record in dataset.splits["val"]} == {"JPEGImages"}


@every_format
def test_trainval_without_val_is_what_trains(tmp_path, format):
    if format == "voc":
        write_voc(tmp_path, {"trainval": ALL, "val": VAL})
    elif format == "coco":
        write(tmp_path / "trainval.json", coco(ALL))
        write(tmp_path / "val.json", coco(VAL))
        write_images(tmp_path / "images", ALL)
    else:
        write_txts(tmp_path / "labels", ALL)
        write_images(tmp_path / "images", ALL)
        write(tmp_path / "classes.txt", "cat\ndog\n")
        write(tmp_path / "trainval.txt", "".join(f"images/{stem}.jpg\n" for stem in ALL))
        write(tmp_path / "val.txt", "".join(f"images/{stem}.jpg\n" for stem in VAL))
    assert contents(load(tmp_path)) == BOTH


def test_cvat_coco(tmp_path):
    content = coco(ALL)
    for row in content["annotations"]:
        row |= {"segmentation": [[1, 1, 5, 1, 5, 5]], "attributes": {"occluded": False, "rotation": 0.0}}
    write(tmp_path / "annotations/instances_default.json", content)
    write_images(tmp_path / "images/default", ALL)
    assert pooled(load(tmp_path)) == ALL


def test_cvat_voc(tmp_path):
    images = {"кадр 1": [("серый кот", 4.5, 6.25, 20, 30)], "кадр 2": [("серый кот", 1, 1, 9, 9)]}
    write_voc(tmp_path, {"default": images})
    write(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nсерый кот:1,2,3::\n")
    dataset = load(tmp_path)
    assert (pooled(dataset), dataset.classes.names, dataset.classes.ids) == (images, ("серый кот",), (1,))


def test_darknet_lists_with_paths_from_another_folder(tmp_path):
    for split, images in {"train": TRAIN, "valid": VAL}.items():
        write_txts(tmp_path / "obj", images)
        write_images(tmp_path / "obj", images)
        write(tmp_path / f"{split}.txt", "".join(f"data/obj/{stem}.jpg\n" for stem in images))
    write(tmp_path / "obj.names", "cat\ndog\n")
    assert contents(load(tmp_path)) == BOTH


def test_label_studio(tmp_path):
    name = "..\\..\\app\\media\\upload\\1\\{}.jpg"
    write(tmp_path / "result.json", coco(ALL, ids=[0, 1], first_id=0, file_name=name))
    for stem, suffix in zip(ALL, [".png", ".webp", ".jpg", ".bmp", ".png"], strict=True):
        write_image(tmp_path / "images" / f"{stem}.jpg", suffix=suffix)
    dataset = load(tmp_path)
    assert (pooled(dataset), dataset.classes.ids) == (ALL, (0, 1))


def test_labelme_with_previews_of_the_same_names(tmp_path):
    write(tmp_path / "annotations.json", coco(ALL, ["_background_", "cat", "dog"], file_name="JPEGImages/{}.jpg"))
    write_images(tmp_path / "JPEGImages", ALL)
    write_images(tmp_path / "Visualization", ALL)
    dataset = load(tmp_path)
    assert (pooled(dataset), dataset.classes.names) == (ALL, ("cat", "dog"))
    assert {record.path.parent.name for record in dataset.splits["train"]} == {"JPEGImages"}


def test_roboflow_voc(tmp_path):
    for split, images in ROBOFLOW.items():
        write_xmls(tmp_path / split, images)
        write_images(tmp_path / split, images)
    assert contents(load(tmp_path)) == BOTH


def test_roboflow_yolo_whose_paths_do_not_resolve(tmp_path):
    for split, images in ROBOFLOW.items():
        write_txts(tmp_path / split / "labels", images)
        write_images(tmp_path / split / "images", images)
    write(tmp_path / "README.roboflow.txt", "Exported data\n")
    write(
        tmp_path / "data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat, dog]"
    )
    assert contents(load(tmp_path)) == BOTH
    assert labels_of(load(tmp_path, ["valid"]).splits["valid"]) == VAL
    assert pooled(load(tmp_path / "valid")) == VAL


@pytest.mark.parametrize(("labels", "images"), [(".", "."), ("boxes", "photos"), ("a/b", "c")])
@pytest.mark.parametrize("write_labels", [write_xmls, write_txts])
def test_labelimg_in_one_folder_or_two(tmp_path, write_labels, labels, images):
    write_labels(tmp_path / labels, ALL)
    write_images(tmp_path / images, ALL)
    write(tmp_path / labels / "classes.txt", "cat\ndog\n")
    assert pooled(load(tmp_path)) == ALL


def test_each_folder_of_labels_follows_its_own_list_of_classes(tmp_path):
    for split, names in {"train": ["cat", "dog"], "val": ["dog", "cat"]}.items():
        write_txts(tmp_path / split, BOTH[split], names)
        write_images(tmp_path / split, BOTH[split])
        write(tmp_path / split / "classes.txt", "\n".join(names))
    assert contents(load(tmp_path)) == BOTH


def test_the_name_inside_an_xml_file_is_a_second_choice(tmp_path):
    write_images(tmp_path, ["a", "b", "renamed"])
    write(tmp_path / "a.xml", voc(TRAIN["a"], "b.jpg"))
    write(tmp_path / "b.xml", voc(TRAIN["b"], "a.jpg"))
    write(tmp_path / "0007.xml", voc(VAL["d"], "C:\\old\\renamed.jpg"))
    assert pooled(load(tmp_path)) == {"a": TRAIN["a"], "b": TRAIN["b"], "renamed": VAL["d"]}


def test_vott_with_encoded_names_and_lists_by_class(tmp_path):
    splits = {split: {f"my%20{stem}": objects for stem, objects in images.items()} for split, images in BOTH.items()}
    for split, images in splits.items():
        write_xmls(tmp_path / "Annotations", images)
        write_images(tmp_path / "JPEGImages", images)
        for name in ("cat", "dog"):
            write(tmp_path / f"ImageSets/Main/{name}_{split}.txt", "".join(f"{stem}.jpg -1\n" for stem in images))
    write(tmp_path / "ImageSets/Main/bird_train.txt", "my%20d.jpg 1\n")
    assert contents(load(tmp_path)) == splits


def test_ultralytics_with_a_map_of_names_polygons_and_no_file_for_no_objects(tmp_path):
    write_yolo(tmp_path)
    write(
        tmp_path / "data.yaml",
        "path: /home/someone/pets\ntrain: images/train\nval: [images/val]\nnames:\n  1: dog\n  0: cat",
    )
    write(tmp_path / "labels/val/d.txt", f"0 0.125 {8 / 48} 0.375 0.3 0.2 0.5")
    (tmp_path / "labels/train/c.txt").unlink()
    assert contents(load(tmp_path)) == BOTH


def test_a_yaml_file_decides_the_splits_whatever_the_folders_are_called(tmp_path):
    write_yolo(tmp_path, {"day": TRAIN, "night": VAL})
    write(tmp_path / "data.yaml", "train: images/day\nval: images/night\nnames: [cat, dog]")
    write(tmp_path / "other.yaml", "train: images/night\nval: images/day\nnames: [cat, dog]")
    with pytest.raises(UserError, match=r"data\.yaml and .*other\.yaml"):
        load(tmp_path)
    assert contents(load(tmp_path / "data.yaml")) == BOTH


def test_yolo_without_names_has_numbers(tmp_path):
    (write_yolo(tmp_path) / "data.yaml").unlink()
    assert load(tmp_path).classes.names == ("0", "1")
    assert contents(load(tmp_path, rename={"0": "cat", "1": "dog"})) == BOTH


def test_pose_rows_are_not_polygons(tmp_path):
    write_yolo(tmp_path)
    write(tmp_path / "data.yaml", "kpt_shape: [2, 2]\nnames: [cat, dog]")
    write(tmp_path / "labels/val/d.txt", yolo(VAL["d"]).strip() + " 0.9 0.9 0.1 0.1")
    assert contents(load(tmp_path)) == BOTH


@every_format
def test_equal_names_in_different_folders_are_never_confused(tmp_path, format):
    numbered = {"train": {"1": TRAIN["a"], "2": TRAIN["b"]}, "val": {"1": VAL["d"], "2": VAL["e"]}}
    if format == "voc":
        for split, images in numbered.items():
            write_xmls(tmp_path / split / "boxes", images)
            write_images(tmp_path / split / "photos", images)
    else:
        WRITERS[format](tmp_path, numbered)
    assert contents(load(tmp_path)) == numbered
    for remaining in (1, 0):
        next(path for path in tmp_path.rglob("*.jpg") if "val" in path.relative_to(tmp_path).parts).unlink()
        dataset = load(tmp_path)
        assert len(dataset.splits["val"]) == remaining
        assert len(problems(dataset, "missing_image") + problems(dataset, "label_without_image")) == 2 - remaining


def test_folders_in_file_names_tell_frames_apart(tmp_path):
    write(tmp_path / "train.json", coco({"x/1": TRAIN["a"], "y/1": TRAIN["b"], "y/2": []}))
    write_images(tmp_path / "frames", ["x/1", "x/2", "y/1"])
    dataset = load(tmp_path, ["train"])
    assert [record.path.parent.name for record in dataset.splits["train"]] == ["x", "y"]
    assert [problem.record for problem in problems(dataset, "missing_image")] == ["image y/2.jpg"]


def test_links_are_followed_and_loops_are_not(tmp_path):
    root = write_coco(tmp_path / "data")
    shutil.move(root / "val", tmp_path / "elsewhere")
    (root / "val").symlink_to(tmp_path / "elsewhere")
    (root / "train" / "loop").symlink_to(root)
    assert contents(load(root)) == BOTH


def test_two_formats_are_named_and_one_can_be_chosen(tmp_path):
    write_voc(tmp_path)
    for split, images in BOTH.items():
        write(tmp_path / f"{split}.json", coco(images))
    with pytest.raises(UserError, match=r"train\.json.*a\.xml.*data\.format=coco or data\.format=voc"):
        load(tmp_path)
    assert contents(load(tmp_path, format="voc")) == contents(load(tmp_path, format="coco")) == BOTH


def test_two_files_for_one_split_are_named_and_one_can_be_chosen(tmp_path):
    write(write_coco(tmp_path) / "annotations/fixed_train.json", coco({"b": TRAIN["a"]}))
    with pytest.raises(UserError, match=r"fixed_train\.json or .*instances_train\.json.*data\.train\.annotations"):
        load(tmp_path)
    chosen = load(tmp_path, train=SplitSettings("annotations/fixed_train.json"))
    assert contents(chosen) == {"train": {"b": TRAIN["a"]}, "val": VAL}


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_two_folders_of_images_are_named_and_one_can_be_chosen(tmp_path, format):
    write(tmp_path / "boxes.json", coco(ALL)) if format == "coco" else write_xmls(tmp_path / "boxes", ALL)
    write_images(tmp_path / "raw", ALL)
    write_images(tmp_path / "bright", ALL)
    with pytest.raises(UserError, match=r"bright.* or .*raw.*data\.train\.images"):
        load(tmp_path)
    dataset = load(tmp_path, train=SplitSettings(images="raw"))
    assert pooled(dataset) == ALL
    assert {record.path.parent.name for split in dataset.splits.values() for record in split} == {"raw"}


def test_two_folders_of_labels_are_named_and_one_can_be_chosen(tmp_path):
    write_images(tmp_path / "images", ALL)
    write_xmls(tmp_path / "new", ALL)
    write_xmls(tmp_path / "old", {"a": []})
    with pytest.raises(UserError, match=r"new.a\.xml and .*old.a\.xml"):
        load(tmp_path)
    assert pooled(load(tmp_path, train=SplitSettings("new"))) == ALL


def test_one_label_file_for_two_images_is_named(tmp_path):
    write_image(write_yolo(tmp_path) / "images/val/d.png", picture("other"))
    with pytest.raises(UserError, match=r"d\.jpg or .*d\.png"):
        load(tmp_path)


@every_format
def test_explicit_paths_need_no_root_and_no_telling_names(tmp_path, format):
    paths = {}
    for number, (split, images) in enumerate(BOTH.items()):
        labels, folder = tmp_path / "here" / f"x{number}", tmp_path / "there" / "test" / f"y{number}"
        write_images(folder, images)
        if format == "coco":
            write(labels, coco(images))
        else:
            (write_xmls if format == "voc" else write_txts)(labels, images)
            write(labels / "classes.txt", "cat\ndog\n")
        paths[split] = SplitSettings(str(labels), str(folder))
    assert contents(load(None, **paths)) == BOTH


def test_a_list_of_any_name_can_be_a_split(tmp_path):
    write_voc(tmp_path, {"fold0": TRAIN, "fold1": VAL})
    train, val = (SplitSettings(str(tmp_path / f"ImageSets/Main/fold{number}.txt")) for number in range(2))
    assert contents(load(None, train=train, val=val)) == BOTH


def test_a_bare_coco_file_needs_no_images(tmp_path):
    file = write(tmp_path / "instances_train.json", coco(VAL))
    dataset = open_dataset(DataSettings(root=str(file)), ["val"], need_images=False)
    assert (contents(dataset), dataset.problems) == ({"val": VAL}, [])


@every_format
def test_ids_and_boxes_do_not_depend_on_what_else_is_opened(tmp_path, format):
    WRITERS[format](tmp_path, {"train": TRAIN, "val": {"e": VAL["e"]}})
    whole = load(tmp_path).splits["val"]
    alone = open_dataset(DataSettings(root=str(tmp_path)), ["val"], need_images=False).splits["val"]
    assert (labels_of(alone), alone.ids.tolist()) == (labels_of(whole), whole.ids.tolist())
    assert alone.classes.ids[alone.classes.names.index("dog")] == whole.classes.ids[1]


def test_what_is_absent_is_named_with_its_key(tmp_path):
    with pytest.raises(UserError, match=r"data\.root=FOLDER"):
        load(None)
    with pytest.raises(UserError, match=r"data\.root: ~no-such-user does not exist"):
        open_dataset(DataSettings(root="~no-such-user"))
    with pytest.raises(UserError, match=r"data\.root: .*nowhere does not exist"):
        load(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"export\.tar: it is an archive.*Unpack it"):
        load(write(tmp_path / "export.tar", b""))
    (tmp_path / "export.tar").unlink()
    with pytest.raises(UserError, match=r"no annotations were found.*COCO, Pascal VOC, YOLO, labelme"):
        load(tmp_path)
    with pytest.raises(UserError, match=r"no split called test; it has train, val.*data\.split"):
        load(write_coco(tmp_path), ["test"])


@pytest.mark.parametrize(
    ("name", "format", "classes", "images", "boxes"),
    [
        ("bccd", "voc", 3, [205, 87], 3943),
        ("aquarium", "yolo", 7, [448, 127], 4233),
        ("coco", "coco", 80, [54, 45], 793),
        ("voc", "voc", 6, [6, 6], 24),
        ("chess", "coco", 13, [4, 2], 72),
    ],
)
def test_real_data_opens_from_its_path(real_data, name, format, classes, images, boxes):
    dataset = load(real_data / name)
    dataset.raise_if_unusable()
    assert (dataset.format, len(dataset.classes)) == (format, classes)
    assert [len(split) for split in dataset.splits.values()] == images
    assert sum(split.usable.sum() for split in dataset.splits.values()) == boxes


def test_an_explicit_validation_split_is_taken_out_of_training(tmp_path):
    write_voc(tmp_path, {"everything": ALL, "chosen": VAL})
    assert contents(load(tmp_path, val=SplitSettings("ImageSets/Main/chosen.txt"))) == BOTH


def test_training_images_can_be_validated_on_when_asked(tmp_path):
    dataset = load(write_coco(tmp_path), val=SplitSettings("annotations/instances_train.json"))
    assert contents(dataset) == {"train": TRAIN, "val": TRAIN}
    assert len(problems(dataset, "duplicate_across_splits")) == 3


def test_a_validation_file_may_use_the_training_folder_and_that_is_said(tmp_path):
    for split, images in BOTH.items():
        write(tmp_path / f"{split}.json", coco(images))
    write_images(tmp_path / "train2017", ALL)
    dataset = load(tmp_path)
    assert (contents(dataset), [problem.kind for problem in dataset.problems]) == (BOTH, ["images_of_another_split"])


@pytest.mark.parametrize(("write_labels", "suffix"), [(write_xmls, "xml"), (write_txts, "txt")])
def test_a_folder_whose_labels_are_all_damaged_is_named_and_a_stray_file_is_not(tmp_path, write_labels, suffix):
    write_labels(tmp_path / "train", TRAIN)
    write_images(tmp_path / "train", TRAIN)
    write(tmp_path / "train" / f"notes.{suffix}", "<project/>")
    write(write_image(tmp_path / "val/d.jpg").with_suffix(f".{suffix}"), "damaged")
    assert (
        next(problem.file[-5:] for problem in load(tmp_path).problems if problem.severity == "error") == f"d.{suffix}"
    )


def test_validation_images_without_any_labels_are_named(tmp_path):
    shutil.rmtree(write_yolo(tmp_path) / "labels/val")
    (tmp_path / "data.yaml").unlink()
    assert [problem.file for problem in problems(load(tmp_path), "unused_files")] == [str(tmp_path / "images/val")]


def test_the_lists_of_a_class_called_train_are_not_trainval(tmp_path):
    kit = tmp_path / "VOCdevkit"
    write_voc(kit / "VOC2007", {"trainval": {"a": TRAIN["a"]}, "test": VAL})
    write_voc(kit / "VOC2012", {"trainval": {"b": TRAIN["b"], "c": []}})
    for split in ("train", "val", "trainval"):
        write(kit / f"VOC2007/ImageSets/Main/train_{split}.txt", "a -1\n")
    assert contents(load(tmp_path)) == BOTH | {"test": VAL}


def test_vott_with_a_class_called_train(tmp_path):
    for split, images in BOTH.items():
        write_xmls(tmp_path / "Annotations", images)
        write_images(tmp_path / "JPEGImages", images)
        write(tmp_path / f"ImageSets/Main/train_{split}.txt", "".join(f"{stem}.jpg -1\n" for stem in images))
    assert contents(load(tmp_path)) == BOTH


@pytest.mark.parametrize("scene", ["test_track", "train_station", "train"])
def test_a_subfolder_does_not_leave_its_split_by_its_name(tmp_path, scene):
    for split, images in BOTH.items():
        for folder, (stem, objects) in zip([scene, "road", "road"], images.items(), strict=False):
            write_xmls(tmp_path / split / folder, {stem: objects})
            write_images(tmp_path / split / folder, [stem])
    assert contents(load(tmp_path)) == BOTH


def test_the_training_folder_may_hold_the_validation_split(tmp_path):
    for folder, images in {"train/train": TRAIN, "train/val": VAL, "test": {"f": VAL["d"]}}.items():
        write_xmls(tmp_path / folder, images)
        write_images(tmp_path / folder, images)
    assert contents(load(tmp_path)) == BOTH | {"test": {"f": VAL["d"]}}


def test_the_archive_may_lie_beside_the_folder_that_came_out_of_it(tmp_path):
    write(tmp_path / "crash_test/result.json", coco(ALL))
    write_images(tmp_path / "crash_test/images", ALL)
    write(tmp_path / "crash_test.zip", b"PK")
    assert pooled(load(tmp_path)) == ALL


def test_a_link_that_gives_a_folder_a_second_name_is_no_second_reading(tmp_path):
    (write_voc(tmp_path / "voc") / "images").symlink_to("JPEGImages")
    for split, images in BOTH.items():
        write(tmp_path / "coco" / split / "_annotations.coco.json", coco(images))
        write_images(tmp_path / "coco" / split, images)
    (tmp_path / "coco/valid").symlink_to("val")
    assert contents(load(tmp_path / "voc")) == contents(load(tmp_path / "coco")) == BOTH


def test_predictions_that_another_trainer_left_are_not_labels(tmp_path):
    write_txts(write_yolo(tmp_path) / "runs/detect/val/labels", {"d": TRAIN["b"]})
    write_image(tmp_path / "runs/detect/train/labels.jpg")
    dataset = load(tmp_path)
    assert contents(dataset) == BOTH
    assert not dataset.problems


def test_a_log_of_scores_is_no_rival_to_the_annotations(tmp_path):
    write(write_coco(tmp_path) / "eval_results.json", {"results": [{"image_id": 1, "bbox": [1, 2, 3, 4]}]})
    assert contents(load(tmp_path)) == BOTH


@pytest.mark.parametrize("path", ["{}/datasets/pets", "../datasets/pets"])
def test_a_yaml_file_may_be_kept_away_from_its_data(tmp_path, path):
    (write_yolo(tmp_path / "datasets/pets") / "data.yaml").unlink()
    text = f"path: {path.format(tmp_path)}\ntrain: images/train\nval: images/val\nnames: [cat, dog]"
    write(tmp_path / "configs/pets.yaml", text)
    for root in (tmp_path / "configs/pets.yaml", tmp_path):
        dataset = load(root)
        assert contents(dataset) == BOTH
        assert not dataset.problems


def test_a_yaml_file_may_join_data_sets_of_the_same_shape(tmp_path):
    more = {"f": VAL["d"]}
    (write_yolo(tmp_path / "more", {"train": more}) / "data.yaml").unlink()
    text = "train: [images/train, ../more/images/train]\nval: images/val\nnames: [cat, dog]"
    write(write_yolo(tmp_path / "first") / "data.yaml", text)
    assert contents(load(tmp_path)) == {"train": TRAIN | more, "val": VAL}
    with pytest.raises(UserError, match=r"more/images/train is outside"):
        contents(load(tmp_path / "first"))


def test_a_copy_of_a_data_set_is_read_though_its_yaml_file_points_at_the_original(tmp_path):
    text = f"path: {write_yolo(tmp_path / 'pets')}\ntrain: images/train\nval: images/val\nnames: [cat, dog]"
    changed = {"train": TRAIN, "val": {"d": VAL["e"]}}
    write(write_yolo(tmp_path / "copy", changed) / "data.yaml", text)
    dataset = load(tmp_path / "copy/data.yaml")
    assert contents(dataset) == changed
    assert "copy/images/val is read" in problems(dataset, "unresolved_path")[1].what


def test_voc_archives_that_were_unpacked_apart_are_still_07_12(tmp_path):
    a, b, c = ({stem: objects} for stem, objects in TRAIN.items())
    write_voc(tmp_path / "VOCtest_06-Nov-2007/VOCdevkit/VOC2007", {"test": VAL})
    write_voc(tmp_path / "VOCtrainval_06-Nov-2007/VOCdevkit/VOC2007", {"train": a, "val": b, "trainval": a | b})
    write_voc(tmp_path / "VOCtrainval_11-May-2012/VOCdevkit/VOC2012", {"trainval": c})
    assert contents(load(tmp_path)) == BOTH | {"test": VAL}


def test_a_listed_image_without_labels_is_not_scored_as_empty(tmp_path):
    shutil.rmtree(write_voc(tmp_path) / "JPEGImages")
    (tmp_path / "Annotations/d.xml").unlink()
    dataset = open_dataset(DataSettings(root=str(tmp_path)), ["val"], need_images=False)
    assert contents(dataset) == {"val": {"e": VAL["e"]}}
    assert problems(dataset, "unlabelled_image")[0].record == "d"


def test_the_root_may_be_the_folder_of_the_test_split(tmp_path):
    write(tmp_path / "test/_annotations.coco.json", coco(VAL))
    write_images(tmp_path / "test", VAL)
    assert contents(load(tmp_path / "test", ["test"])) == {"test": VAL}


def test_a_report_written_into_a_split_does_not_hide_it(tmp_path):
    write(write_yolo(tmp_path) / "images/val/report.html", "<p>")
    write(tmp_path / "images/val/check.json", {"splits": {"train": {"images": 2, "boxes": 2}}})
    assert contents(load(tmp_path)) == BOTH
