from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from fpn_det.config.mapping import as_texts
from fpn_det.config.settings import Overrides, compose
from fpn_det.errors import UserError


def composed(overrides):
    return compose("laptop", Overrides.read(as_texts(overrides)))


def test_a_mapping_gives_what_its_texts_give():
    texts = ["optim=sgd", "data.root=a,b=c", "train.optim.lr=1e-05", "train.max_steps=7", "train.epochs=null"]
    texts += ["fast=false", "input.short_sides=[64,96]", "model.neck.channels=16", "train.augment=[{name: Blur, p: 1}]"]
    mapping = {
        "optim": "sgd",
        "data.root": Path("a,b=c"),
        "train": {"optim.lr": np.float64(1e-5), "max_steps": np.int64(7), "epochs": None},
        "fast": np.False_,
        "input.short_sides": np.array([64, 96]),
        "model": OmegaConf.create({"neck": {"channels": 16}}),
        "train.augment": ({"name": "Blur", "p": 1},),
    }
    assert composed(mapping) == composed(texts)


@settings(max_examples=10)
@given(st.text(min_size=1))
@example("null")
@example("'a', [b]: no")
@example("[1]")
@example("010")
def test_text_arrives_as_it_was_given(text):
    data = composed({"data": {"split": text, "classes": [np.str_("a"), text], "rename": {"a.b": text}}}).data
    assert (data.split, data.classes, data.rename) == (text, ["a", text], {"a.b": text})


@pytest.mark.parametrize(
    ("overrides", "words"),
    [({"train": {"epoch": 1}}, "Did you mean `train.epochs`"), ({"seed": object()}, "seed is a"), ("seed=1", "a list")],
)
def test_a_mistake_is_named(overrides, words):
    with pytest.raises(UserError, match=words):
        composed(overrides)
