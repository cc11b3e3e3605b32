import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.data.read.classes import keep_numbers
from fpn_det.data.split.history import History
from fpn_det.records import Classes
from fpn_det.schema.data import DataSettings
from tests.data.exports import WRITERS, contents, load


@pytest.mark.parametrize(
    ("old", "found", "is_run", "expected"),
    [
        ("r", "kr", True, "rk"),
        ("cab", "abcd", True, "cabd"),
        ("abc", "acd", True, "adc"),
        ("ba", "abc", False, "bac"),
        ("pxyz", "ap", False, "ap"),
    ],
)
def test_old_classes_keep_their_numbers(old, found, is_run, expected):
    history = History(Classes(tuple(old), tuple(range(len(old)))), is_run=is_run)
    assert keep_numbers(tuple(found), history) == tuple(expected)


def write_names(root, format, names):
    images = {"a": [(name, 4 + n, 4, 20, 20) for n, name in enumerate(names)]}
    return WRITERS[format](root, {"train": images, "val": images}, names)


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("odd", ["red\u00a0fox", "red\u202ffox", "red  fox", "red fo\u200bx", "\u200ered fox"])
def test_names_that_look_the_same_are_one_class(tmp_path, format, odd):
    root = write_names(tmp_path, format, [odd, "red fox"])
    for dataset in load(root), load(root, classes=[odd]):
        assert dataset.classes.names == ("red fox",)
        assert len(contents(dataset)["val"]["a"]) == 2


def test_a_model_keeps_its_own_spellings(tmp_path):
    names = ["red\u00a0fox", "red fox"]
    both = Classes(tuple(names), (1, 2))
    root = write_names(tmp_path / "both", "coco", names)
    assert open_dataset(DataSettings(str(root)), held_out=(), history=History(both)).classes == both
    root = write_names(tmp_path / "plain", "coco", names[1:])
    scored = open_dataset(DataSettings(str(root)), ["val"], classes=Classes((names[0],), (1,)))
    assert contents(scored)["val"]["a"][0][0] == names[0]
