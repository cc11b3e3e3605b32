from pathlib import Path

import pytest

from fpn_det.commands.preparation import training_settings
from fpn_det.config.mapping import as_texts
from fpn_det.config.settings import Overrides, compose
from fpn_det.config.sweep import expand
from fpn_det.errors import UserError


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "a", "b c", "010", "[old]", "x,y":
        (tmp_path / name).mkdir()


def root_of(*overrides, base=None):
    return compose(None, Overrides.read(overrides), base).data.root


@pytest.mark.parametrize(
    "text", ["[a,b c]", "[ a/ , ./b c/ ]", "[~/a,'b c']", '["a", "b c",]', "['${oc.env:HOME}/a',b c]"]
)
def test_ways_to_type_a_list(tmp_path, text):
    assert root_of(f"data.root={text}") == [str(tmp_path / "a"), str(tmp_path / "b c")]


def test_paths_stay_as_typed(tmp_path):
    assert root_of(r"data.root=[C:\data\new,D:\my data\,no]") == [r"C:\data\new", "D:\\my data\\", "no"]
    paths = [Path("010"), Path("x,y"), tmp_path / "[old]"]
    assert root_of(*as_texts({"data": {"root": paths}})) == [str(tmp_path / path) for path in paths]


def test_one_root_is_one_path(tmp_path):
    assert root_of("data.root=[a]") == root_of("data.root=a") == str(tmp_path / "a")
    assert root_of("data.root=[old]") == str(tmp_path / "[old]")


@pytest.mark.parametrize(
    ("text", "message"), [("[a,", "no closing bracket"), ("[a,'']", "empty item"), ("[a,[b]]", "root")]
)
def test_broken_lists_are_named(text, message):
    with pytest.raises(UserError, match=message):
        root_of(f"data.root={text}")


def test_a_list_replaces_the_explicit_paths_of_a_checkpoint():
    base = compose(None, Overrides.read(["data.root=a", "data.val.images=a"]))
    assert compose(None, Overrides.read(["data.root=[a,010]"]), base).data.val.images is None


def test_a_sweep_over_lists_and_the_names_of_their_folders():
    variants = expand(["data.root=a,[a,010]"])
    outputs = [training_settings("laptop", variant.overrides).output for variant in variants]
    assert outputs == ["runs/laptop-a", "runs/laptop-a+010"]
