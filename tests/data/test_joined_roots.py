import shutil
from dataclasses import replace
from itertools import permutations

import cv2
import numpy as np
import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.data.load.augment import Augmenter
from fpn_det.data.load.batches import Batcher
from fpn_det.data.split.history import History
from fpn_det.data.tiles import in_tiles
from fpn_det.errors import UserError
from fpn_det.schema.data import DataSettings, SplitSettings
from fpn_det.schema.input import InputSettings
from tests.data import tool_files as tools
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
    problems,
    write,
    write_coco,
    write_image,
    write_images,
    write_voc,
    write_yolo,
)

FOXES = {"train": {"f": [("fox", 2, 2, 10, 10), ("cat", 20, 20, 40, 40)]}, "val": {"g": [("fox", 4, 4, 30, 30)]}}


def join(*roots, splits=None, options=None, **settings):
    return open_dataset(DataSettings(root=list(map(str, roots)), **settings), splits, **(options or {}))


def unlabelled(split):
    """The classes that each image does not label."""
    if not split.federated:
        return {}
    rows = split.federated.unlabelled(split.ids, len(split.classes))
    names = np.array(split.classes.names)
    return {record.path.stem: set(names[row]) for record, row in zip(split, rows, strict=True) if row.any()}


def pool(root, prefix, count=20):
    """A set without a validation split."""
    images = {f"{prefix}{chr(97 + number)}": [("cat", 4, 4, 30, 30)] for number in range(count)}
    return write_coco(root, {"train": images}, ["cat"])


def again(root, sources, names, objects):
    """A set that labels these files anew."""
    write(root / "labels.json", coco({f"new_{source.stem}": objects for source in sources}, names))
    for source in sources:
        shutil.copy(source, root / f"new_{source.name}")
    return root


def val_of(dataset):
    return set(contents(dataset)["val"])


@pytest.mark.parametrize(("first", "second"), [*permutations(WRITERS, 2), ("coco", "coco")])
def test_formats_join_by_name_and_keep_their_splits(tmp_path, first, second):
    roots = WRITERS[first](tmp_path / "pets"), WRITERS[second](tmp_path / "wild", FOXES, ["fox", "cat"])
    dataset = join(*roots)
    assert contents(dataset) == {"train": TRAIN | FOXES["train"], "val": VAL | FOXES["val"]}
    assert dataset.classes.names == ("cat", "dog", "fox")
    assert unlabelled(dataset.splits["train"]) == {"a": {"fox"}, "b": {"fox"}, "c": {"fox"}, "f": {"dog"}}
    val = dataset.splits["val"]
    assert {name: images.tolist() for name, images in val.sets.items()} == {"pets": [0, 1], "wild": [2]}
    assert len(set(val.ids.tolist())) == 3
    assert val.detection_cap == 100


def test_a_zip_and_a_root_that_needs_the_format_chosen(tmp_path):
    both = write_voc(write_coco(tmp_path / "both"))
    archive = shutil.make_archive(tmp_path / "both/wild", "zip", write_yolo(tmp_path / "wild", FOXES, ["fox", "cat"]))
    dataset = join(both, archive, format="voc")
    assert dataset.sets == {"both": (str(both), "voc"), "wild": (archive, "yolo")}
    assert contents(dataset)["val"] == VAL | FOXES["val"]


def test_sets_that_label_every_class_need_no_lists(tmp_path):
    roots = write_coco(tmp_path / "pets"), write_coco(tmp_path / "wild", FOXES, ["fox", "cat"])
    partial = join(*roots)
    for settings in {"fully_labelled": True}, {"rename": {"fox": "dog"}}, {"one_class": True}, {"classes": ["cat"]}:
        assert all(split.federated is None for split in join(*roots, **settings).splits.values())
    assert join(*roots, fully_labelled=True).fingerprint() != partial.fingerprint()
    assert len(problems(partial, "class_not_in_set")) == 2
    assert not problems(join(*roots, fully_labelled=True), "class_not_in_set")


def test_a_set_without_any_class_is_background(tmp_path):
    dataset = join(write_coco(tmp_path / "pets"), write_voc(tmp_path / "empty", {"train": {"x": []}}))
    assert "x" in contents(dataset)["train"]
    assert dataset.splits["train"].federated is None


def test_names_that_differ_in_case_are_named(tmp_path):
    other = write_voc(tmp_path / "other", {"train": {"x": [("Cat", 1, 1, 9, 9)]}})
    [problem] = problems(join(write_coco(tmp_path / "pets"), other), "similar_classes")
    assert "'cat' and 'Cat'" in problem.what


@pytest.mark.parametrize("kind", ["coco", "cvat"])
def test_a_file_of_a_split_labels_only_the_classes_that_it_lists(tmp_path, kind):
    if kind == "coco":
        write(write_coco(tmp_path) / "annotations/more_train.json", coco(FOXES["train"], ["fox", "cat"]))
        write_images(tmp_path / "train", FOXES["train"])
    else:
        for folder, images in ("job1", TRAIN), ("job2", FOXES["train"]), ("val", VAL):
            names = sorted({row[0] for rows in images.values() for row in rows})
            labels = "".join(f"<label><name>{name}</name></label>" for name in names)
            body = tools.cvat_images(tools.as_drawn(images))
            text = f"<annotations><version>1.1</version><meta><job><labels>{labels}</labels></job></meta>{body}"
            write(tmp_path / folder / "annotations.xml", f"{text}</annotations>")
            write_images(tmp_path / folder / "images", images)
    train = load(tmp_path, rename={"fox": "vixen"}).splits["train"]
    assert unlabelled(train) == {"a": {"vixen"}, "b": {"vixen"}, "c": {"vixen"}, "f": {"dog"}}


def test_a_made_validation_split_is_that_of_each_set_alone_in_any_order(tmp_path):
    roots = pool(tmp_path / "one", "p"), pool(tmp_path / "two", "q"), write_coco(tmp_path / "pets")
    alone = {stem for root in roots for stem in val_of(load(root))}
    assert {stem[0] for stem in alone} == {"p", "q", "d", "e"}
    for order in permutations(roots):
        assert val_of(join(*order)) == alone
    assert len(join(*roots, splits=["train"]).splits["train"]) == 43


@pytest.mark.parametrize("is_first", [True, False])
def test_a_copy_of_a_picture_is_put_on_the_side_that_its_own_split_gives_it(tmp_path, is_first):
    plain = pool(tmp_path / "plain", "p")
    alone = contents(load(plain))
    moved = {"train": min(alone["val"]), "val": min(alone["train"])}
    given = write_coco(tmp_path / "given", {side: {f"copy_{side}": TRAIN["a"]} for side in moved})
    for side, stem in moved.items():
        write_image(given / side / f"copy_{side}.jpg", cv2.imread(str(plain / "train" / f"{stem}.jpg"))[:, ::-1])
    dataset = join(plain, given) if is_first else join(given, plain)
    assert all(stem in contents(dataset)[side] for side, stem in moved.items())
    assert not problems(dataset, "duplicate_across_splits")


def test_copies_in_the_own_splits_of_two_sets_are_named(tmp_path):
    pets = write_coco(tmp_path / "pets")
    wild = write_coco(tmp_path / "wild", FOXES, ["fox", "cat"])
    write_image(wild / "val/g.jpg", picture("pets/train/a.jpg")[:, ::-1])
    [problem] = problems(join(pets, wild), "duplicate_across_splits")
    assert problem.what.endswith(str(pets / "train/a.jpg"))


def test_the_later_root_wins_for_its_classes_and_the_picture_keeps_its_side(tmp_path):
    pets = write_coco(tmp_path / "pets", BOTH | {"test": {"t": TRAIN["b"]}})
    files = [pets / "train/a.jpg", pets / "val/d.jpg", pets / "test/t.jpg"]
    cat = ("cat", 1, 1, 11, 11)
    fixed = again(tmp_path / "fixed", files, ["cat", "fox"], [cat])
    dataset = join(pets, fixed)
    assert contents(dataset) == {
        "train": TRAIN | {"a": [TRAIN["a"][1], cat]},
        "val": VAL | {"d": [cat]},
        "test": {"t": [*TRAIN["b"], cat]},
    }
    assert unlabelled(dataset.splits["train"]) == {"b": {"fox"}, "c": {"fox"}}
    assert [problem.split for problem in problems(dataset, "relabelled_image")].count("val") == 1
    for split in "train", "val":
        assert contents(join(pets, fixed, splits=[split])) == {split: contents(dataset)[split]}

    last = again(tmp_path / "last", files[:1], ["cat", "dog"], [])
    assert contents(join(pets, fixed, last))["train"]["a"] == []
    swapped = contents(join(fixed, pets))
    assert (swapped["train"] | swapped["val"])["new_a"] == TRAIN["a"]


def test_corrections_leave_a_made_validation_split_as_it_was(tmp_path):
    plain = pool(tmp_path / "plain", "p")
    fixed = again(tmp_path / "fixed", sorted(plain.glob("train/*"))[::2], ["cat"], TRAIN["a"][:1])
    dataset = join(plain, fixed)
    assert val_of(dataset) == val_of(load(plain))
    assert sum(objects == TRAIN["a"][:1] for side in contents(dataset).values() for objects in side.values()) == 10


@pytest.mark.parametrize("remembers", [True, False])
def test_a_checkpoint_keeps_its_split_when_a_root_is_added(tmp_path, remembers):
    roots = pool(tmp_path / "one", "p"), pool(tmp_path / "two", "q")
    run = join(*roots, val_fraction=0.5)
    new = pool(tmp_path / "three", "r")
    history = History(run.classes, run.held_out, run.seen if remembers else None)
    for options in {"history": history}, {"held_out": run.held_out, "classes": run.classes}:
        assert val_of(join(*roots, new, options=options)) == val_of(run) | val_of(load(new))
    resumed = join(*roots, val_fraction=0.5, options={"held_out": run.held_out, "history": history})
    assert (resumed.fingerprint(), resumed.held_out) == (run.fingerprint(), run.held_out)


def test_roots_that_are_named_for_splits_are_those_splits(tmp_path):
    files = [write_coco(tmp_path) / f"annotations/instances_{split}.json" for split in BOTH]
    assert contents(join(*files)) == BOTH


def test_sets_of_one_name_are_told_apart_by_their_folders(tmp_path):
    dataset = join(write_coco(tmp_path / "may/pets"), write_coco(tmp_path / "june/pets", FOXES, ["fox", "cat"]))
    assert dataset.splits["val"].ids.tolist() == ["may/pets:1", "may/pets:2", "june/pets:1"]
    assert dataset.name == "may-pets+june-pets"


def test_masks_of_one_set_join_the_boxes_of_another(tmp_path):
    outlined = write_yolo(tmp_path / "outlined", FOXES, ["fox", "cat"])
    write(outlined / "labels/train/f.txt", "0 0.25 0.25 0.75 0.25 0.75 0.75\n")
    roots = write_coco(tmp_path / "pets"), outlined
    dataset = join(*roots, options={"masks": True, "training": True})
    dataset.raise_if_unusable()
    assert dataset.splits["train"].objects.masks.given.tolist() == [False, False, False, True]
    assert [problem.severity for problem in problems(dataset, "no_masks")] == ["warning"]


def test_a_small_set_in_the_wrong_convention_is_not_hidden_by_a_large_one(tmp_path):
    wrong = write_coco(tmp_path / "wrong", {"train": {"x": [("cat", 0.1, 0.1, 0.5, 0.5)]}})
    with pytest.raises(UserError, match="normalised"):
        join(pool(tmp_path / "plain", "p"), wrong).raise_if_unusable()


@pytest.mark.parametrize(
    ("names", "split"),
    [(("cells_train", "cells_val"), "val"), (("cells", "cells_test"), "test"), (("cells", "test_tubes"), None)],
)
def test_a_roots_name_says_its_split_unless_the_word_means_something_else(tmp_path, names, split):
    for name, prefix in zip(names, "ab", strict=True):
        pool(tmp_path / name, prefix)
        (tmp_path / name / "annotations/instances_train.json").rename(tmp_path / name / "labels.json")
        (tmp_path / name / "train").rename(tmp_path / name / "images")
    found = contents(join(*(tmp_path / name for name in names)))
    sides = {side for side, images in found.items() if any(image.startswith("b") for image in images)}
    assert sides == ({split} if split else {"train", "val"})


def test_a_rename_that_would_change_drafts_again_is_refused(tmp_path):
    with pytest.raises(UserError, match="renamed again"):
        join(write_coco(tmp_path / "a"), write_coco(tmp_path / "b"), rename={"cat": "dog", "dog": "cat"})


def test_lists_that_cannot_be_meant_are_refused(tmp_path):
    pets = write_coco(tmp_path / "pets")
    (tmp_path / "link").symlink_to(pets)
    for roots, message in [
        ((pets, tmp_path / "link"), "twice"),
        ((pets / "train", pets), "is inside"),
        ((pets, tmp_path / "absent"), "absent does not exist"),
    ]:
        with pytest.raises(UserError, match=message):
            join(*roots)
    with pytest.raises(UserError, match=r"data\.val\.images cannot be used with several roots"):
        join(pets, tmp_path / "other", val=SplitSettings(images="val"))
    with pytest.raises(UserError, match="in brackets"):
        load(f"{pets},{pets}")


@pytest.mark.parametrize("tile", [None, 32])
def test_batches_say_which_classes_their_images_do_not_label(tmp_path, tile):
    train = join(write_coco(tmp_path / "pets"), write_coco(tmp_path / "wild", FOXES, ["fox", "cat"])).splits["train"]
    assert list(labels_of(train)) == ["a", "b", "c", "f"]
    split = in_tiles(train, InputSettings(tile=tile))
    batcher = Batcher(split, Augmenter([]), [32], 64, 0)
    assert batcher.alone(0).targets.unlabelled.tolist() == [[False, False, True]]
    assert batcher.alone(len(split) - 1).targets.unlabelled.tolist() == [[False, True, False]]
    assert replace(batcher, split=replace(split, federated=None)).alone(0).targets.unlabelled is None


def test_the_lists_of_lvis_hold_in_batches_and_beside_another_root(tmp_path):
    def as_lvis(split, content):
        for image in content["images"]:
            image["neg_category_ids"] = []
        content["images"][0]["not_exhaustive_category_ids"] = [2]

    lvis = write_coco(tmp_path / "lvis", edit=as_lvis)
    expected = {"a": {"dog"}, "b": {"cat"}, "c": {"cat", "dog"}}
    train = load(lvis).splits["train"]
    assert (unlabelled(train), train.detection_cap) == (expected, 300)
    assert Batcher(train, Augmenter([]), [32], 64, 0).alone(1).targets.unlabelled.tolist() == [[True, False]]
    other = write_coco(tmp_path / "other", {"train": {"x": TRAIN["a"]}})
    assert unlabelled(join(lvis, other).splits["train"]) == expected
