import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.config.sweep import expand
from fpn_det.errors import UserError


def test_every_combination_gets_a_folder():
    variants = expand(["seed=range(2)", "data.root=it's", "input.short_sides=[64,96],[128]", "init='a,b'"])
    assert [variant.folder for variant in variants] == [
        "input.short_sides=[64,96],seed=0",
        "input.short_sides=[128],seed=0",
        "input.short_sides=[64,96],seed=1",
        "input.short_sides=[128],seed=1",
    ]
    assert variants[3].overrides == ["seed=1", "data.root=it's", "input.short_sides=[128]", "init='a,b'"]


def test_folders_stay_when_values_are_added_or_reordered():
    before = {variant.folder for variant in expand(["seed=0,1", "fast=true,false"])}
    assert before < {variant.folder for variant in expand(["fast=false,true", "seed=2,1,0"])}


@given(st.lists(st.text("ab/.\\: é", min_size=1, max_size=80), min_size=2, unique=True))
def test_different_values_never_share_a_folder_or_leave_the_sweeps(values):
    folders = {variant.folder for variant in expand(["data.root=" + ",".join(values)])}
    assert len(folders) == len(values)
    assert not any("/" in folder or "\\" in folder for folder in folders)


@pytest.mark.parametrize("text", ["seed=range(1000000000)", "seed=range(0)", "seed=range(a)"])
def test_endless_and_empty_sweeps_are_refused(text):
    with pytest.raises(UserError):
        expand([text])
