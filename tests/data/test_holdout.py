import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.errors import UserError
from fpn_det.schema.data import DataSettings
from tests.data.exports import (
    VAL,
    WRITERS,
    contents,
    load,
    picture,
    problems,
    write,
    write_coco,
    write_image,
    write_yolo,
)

NAMES = ["cat", "dog", "fox"]
POOL = {f"{n:02}": [("fox" if n == 0 else "dog" if n < 3 else "cat", 4, 4, 20, 20)] for n in range(20)}


def val_of(dataset):
    return sorted(contents(dataset)["val"])


@pytest.mark.parametrize("format", WRITERS)
def test_a_made_split_ignores_the_seed_is_announced_and_has_every_class_that_it_can(tmp_path, format):
    root = WRITERS[format](tmp_path, {"train": POOL}, NAMES)
    dataset = load(root)
    train, val = contents(dataset).values()
    assert (train | val, len(train) + len(val)) == (POOL, len(POOL))
    assert {objects[0][0] for objects in val.values()} == {"cat", "dog"}
    assert {objects[0][0] for objects in train.values()} == set(NAMES)
    assert f"{len(val)} images" in problems(dataset, "validation_split_made")[0].what
    assert ["'fox'" in problem.what for problem in problems(dataset, "class_not_validated")] == [True]
    assert val_of(load(root, ["val"])) == sorted(val)


def test_the_test_split_is_not_used_to_validate(tmp_path):
    splits = contents(load(write_coco(tmp_path, {"train": POOL, "test": VAL}, NAMES), val_fraction=0.5))
    assert (splits["test"], splits["train"] | splits["val"]) == (VAL, POOL)
    assert set(splits["val"]) > set(val_of(load(tmp_path)))


def test_copies_and_augmented_versions_stay_on_one_side(tmp_path):
    stems = [stem for n in range(6) for stem in (f"{n}.rf.x", f"{n}.rf.y", f"{n}copy", f"{n}small")]
    folder = write_yolo(tmp_path, {"train": dict.fromkeys(stems, VAL["d"])}) / "images/train"
    for n in range(6):
        original = write_image(folder / f"{n}.rf.x.jpg", picture(str(n), 640, 480))
        write(folder / f"{n}copy.jpg", original.read_bytes())
        write_image(folder / f"{n}small.jpg", picture(str(n), 320, 240), ".png")
    for fraction in 0.1, 0.3, 0.6:
        val = val_of(load(tmp_path, val_fraction=fraction))
        assert 0 < len(val) == 4 * len({stem[0] for stem in val}) < len(stems)


def test_a_checkpoint_gets_its_own_images_after_the_data_has_grown(tmp_path):
    first = load(write_yolo(tmp_path, {"train": POOL}, NAMES))
    write_yolo(tmp_path, {"train": {f"new{stem}": objects for stem, objects in POOL.items()}}, NAMES)
    later = open_dataset(DataSettings(root=str(tmp_path)), ["val"], classes=first.classes, held_out=first.held_out)
    assert val_of(later) == val_of(first)


@pytest.mark.parametrize("how", [{"held_out": ()}, {"held_out": ["elsewhere"]}, {"need_images": False}])
def test_other_data_without_splits_is_scored_whole(tmp_path, how):
    dataset = open_dataset(DataSettings(root=str(write_coco(tmp_path, {"train": POOL}, NAMES))), ["val"], **how)
    assert contents(dataset) == {"val": POOL}
    assert problems(dataset, "no_validation_split")[0].severity == "warning"


def test_images_that_are_all_the_same_are_still_divided_and_named(tmp_path):
    for path in write_coco(tmp_path, {"train": POOL}, NAMES).rglob("*.jpg"):
        write_image(path, picture("same"))
    dataset = load(tmp_path)
    assert len(val_of(dataset)) == len(problems(dataset, "duplicate_across_splits")) > 0


def test_one_image_is_too_few(tmp_path):
    with pytest.raises(UserError, match="val has 0 images"):
        load(write_coco(tmp_path, {"train": {"d": VAL["d"]}})).raise_if_unusable()
