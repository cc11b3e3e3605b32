import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.errors import UserError
from fpn_det.records import Classes
from fpn_det.schema.data import DataSettings
from tests.data.exports import BOTH, TRAIN, VAL, WRITERS, coco, contents, load, problems, write, write_coco, write_yolo

every_format = pytest.mark.parametrize("format", WRITERS)


def one_of_each(names):
    objects = [(name, 2 * index, 2, 2 * index + 9, 20) for index, name in enumerate(names)]
    return {"train": {"a": objects}, "val": {"b": objects}}


def test_splits_are_matched_by_name_and_keep_their_own_ids(tmp_path):
    write_coco(tmp_path)
    write(tmp_path / "annotations/instances_train.json", coco(TRAIN, ids=[0, 90]))
    write(tmp_path / "annotations/instances_val.json", coco(VAL, ["dog", "cat"], [1, 3]))
    dataset = load(tmp_path)
    assert contents(dataset) == BOTH
    assert dataset.classes == Classes(("cat", "dog"), (0, 90))
    assert dataset.splits["val"].classes == Classes(("cat", "dog"), (3, 1))


@every_format
@pytest.mark.parametrize(("kept", "count"), [(None, 3), (["cat", "fox"], 2)])
def test_the_classes_that_are_kept_can_be_taken_as_one(tmp_path, format, kept, count):
    names = ["cat", "dog", "fox"]
    WRITERS[format](tmp_path, one_of_each(names), names)
    dataset = load(tmp_path, one_class=True, classes=kept)
    dataset.raise_if_unusable()
    assert dataset.classes.names == ("object",)
    assert [split.objects.labels.tolist() for split in dataset.splits.values()] == [[0] * count] * 2


def test_a_class_that_only_val_has_is_named(tmp_path):
    write_coco(tmp_path)
    write(tmp_path / "annotations/instances_val.json", coco(VAL | {"d": [("fox", 1, 1, 9, 9)]}, ["fox", "dog"]))
    dataset = load(tmp_path)
    assert contents(dataset)["val"] == VAL | {"d": []}
    assert "'fox'" in problems(dataset, "class_not_in_training")[0].what
    assert dataset.splits["val"].classes.ids[0] not in (1, 2)  # a cat is not written down as a fox


def test_labels_follow_the_classes_of_a_checkpoint(tmp_path):
    known = Classes(("dog", "bird", "cat"), (5, 6, 7))
    dataset = open_dataset(DataSettings(root=str(write_coco(tmp_path))), ["val"], classes=known)
    assert (contents(dataset), dataset.classes.names) == ({"val": VAL}, known.names)
    assert dataset.classes.ids[::2] == (2, 1)


@pytest.mark.parametrize("parent", ["pets", "cat", "__background__"])
def test_a_placeholder_is_dropped_and_said(tmp_path, parent):
    def edit(split, content):
        for category in content["categories"]:
            category["supercategory"] = parent.replace("__background__", "")
        content["categories"].insert(0, {"id": 0, "name": parent, "supercategory": "none"})

    dataset = load(write_coco(tmp_path, edit=edit))
    assert dataset.classes == dataset.splits["val"].classes == Classes(("cat", "dog"), (1, 2))
    assert len(problems(dataset, "placeholder_category")) == 1


def test_a_class_with_boxes_is_real_and_so_is_one_that_is_its_own_parent(tmp_path):
    def edit(split, content):
        content["categories"][1]["supercategory"] = "person"

    names = ["background", "person"]
    assert load(write_coco(tmp_path, one_of_each(names[:1]), names, edit)).classes.names == tuple(names)


@every_format
def test_names_stay_text(tmp_path, format):
    names = sorted(["café", "no", "010", "${x}", "<b>", "=1+1", "null", "1e3"])
    assert load(WRITERS[format](tmp_path, one_of_each(names), names)).classes.names == tuple(names)


def test_unquoted_names_in_yaml_stay_text(tmp_path):
    write(write_yolo(tmp_path) / "data.yaml", "names: [no, 010, 1.50, null]")
    assert load(tmp_path).classes.names == ("no", "010", "1.50", "null")


@every_format
def test_spaces_and_unicode_forms_are_one_class_and_cases_are_two(tmp_path, format):
    names = ["Dog", "café", "cafe\u0301", "dog", "dog "]
    dataset = load(WRITERS[format](tmp_path, one_of_each(names), names))
    assert dataset.classes.names == ("Dog", "café", "dog")
    assert dataset.splits["val"].objects.labels.tolist() == [0, 1, 1, 2, 2]
    assert """data.rename='{"dog": "Dog"}'""" in problems(dataset, "similar_classes")[0].what


@every_format
def test_classes_are_merged_renamed_and_chosen(tmp_path, format):
    names = ["cat", "dog", "fox", "puppy"]
    root = WRITERS[format](tmp_path, one_of_each(names), names)
    dataset = load(root, rename={"puppy": "dog", "cat": "no"}, classes=["dog", "no"])
    assert (dataset.classes.names, dataset.problems) == (("dog", "no"), [])
    assert [split.objects.labels.tolist() for split in dataset.splits.values()] == [[1, 0, 0]] * 2


@pytest.mark.parametrize("settings", [{"classes": ["cat", "dgo"]}, {"rename": {"dgo": "x"}}])
def test_a_misspelt_class_is_refused_with_the_nearest(tmp_path, settings):
    with pytest.raises(UserError, match="no class 'dgo'; the nearest are 'dog'"):
        load(write_coco(tmp_path), **settings).raise_if_unusable()


@every_format
def test_every_category_id_leads_to_its_label(tmp_path, format):
    names = ["cat", "dog", "fox", "puppy"]
    splits = one_of_each(names) | {"val": {"b": [("dog", 1, 1, 9, 9)]}}
    root = str(WRITERS[format](tmp_path, splits, names))
    settings = DataSettings(root=root, rename={"puppy": "dog"}, classes=["dog", "cat"])
    split = open_dataset(settings, ["val"], need_images=False).splits["val"]
    assert split.category_labels == {str(id): n for id, n in enumerate([1, 0, -1, 0], int(format != "yolo"))}


@pytest.mark.parametrize(
    ("rename", "count"), [({"dog": "cat"}, 1), ({"dog": "cat", "cat": "dog"}, 0), ({"x": "dog"}, 0)]
)
def test_renaming_away_a_class_of_the_checkpoint_is_named(tmp_path, rename, count):
    settings = DataSettings(root=str(write_coco(tmp_path)), rename=rename)
    dataset = open_dataset(settings, ["val"], classes=Classes(("cat", "dog"), (1, 2)))
    assert [problem.kind for problem in dataset.problems] == ["renamed_model_class"] * count


def test_classes_chosen_for_a_checkpoint_must_be_its_own_or_the_datas(tmp_path):
    settings = DataSettings(root=str(write_coco(tmp_path)), classes=["cat", "bird", "dgo"])
    dataset = open_dataset(settings, ["val"], classes=Classes(("cat", "dog", "bird"), (1, 2, 3)))
    [problem] = problems(dataset, "unknown_class")
    assert "no class 'dgo'" in problem.what
