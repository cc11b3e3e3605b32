from dataclasses import asdict
from pathlib import Path

import hydra
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fpn_det.config.library import GROUPS, describe, options, presets
from fpn_det.config.reading import read_file
from fpn_det.config.settings import Overrides, compose
from fpn_det.errors import UserError
from fpn_det.schema import Settings

NAMES = ["café", "no", "010", "${x}", "${seed}", "<b>", "=1+1", "1e3", "null", "???", "a.b", "[b]", "a b", "\\${x}"]
PATHS = ["a/epoch=3.pt", "data (1)/x", "données", "a,b", "2024_01", "010", "no", "[1]/x", "a #1", "C:\\it's", "${x}"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(config=None, *overrides):
    return compose(config, Overrides.read(overrides))


def write(text, name="mine.yaml", encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


def refusal(config=None, *overrides):
    with pytest.raises(UserError) as caught:
        make(config, *overrides)
    return str(caught.value)


def length(settings):
    return settings.train.epochs, settings.train.max_steps, settings.train.max_minutes


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_described_and_reproduced_by_its_copy_and_its_saved_config(name):
    original = make(name)
    assert make(write(presets()[name].read_text(encoding="utf-8"))) == original
    assert describe(presets()[name])
    assert make(write(yaml.safe_dump(asdict(original)))) == original


@pytest.mark.parametrize("group", GROUPS)
def test_options_of_a_group_differ(group):
    assert len({repr(make("default", f"{group}={name}")) for name in options(group)}) == len(options(group)) > 1


def test_a_chosen_option_drops_the_presets_option_and_keeps_its_other_keys():
    laptop, changed = make("laptop"), make("laptop", "model=resnet101")
    assert changed.model.anchors == make("default", "model=resnet101").model.anchors != laptop.model.anchors
    assert changed.input == laptop.input


def test_a_chosen_option_wins_over_a_saved_config():
    saved = write(yaml.safe_dump(asdict(make("default", "optim=sgd"))))
    assert make(saved, "optim=adamw").train.optim.name == "adamw"


def test_overrides_win_over_groups_in_any_order():
    assert make("default", "train.optim.lr=3e-3", "optim=adamw").train.optim.lr == 0.003


def test_own_file_builds_on_the_default_preset():
    assert make(write("seed: 3")) == make("default", "seed=3")
    assert make(write("defaults: [{augment: strong}]")) == make("default", "augment=strong")
    assert make(write("# nothing yet\ndata:\n")) == make("default")


@pytest.mark.parametrize("choice", ["optim: sgd", "override optim: sgd", "override /optim: sgd"])
def test_own_file_may_share_the_name_of_the_preset_it_builds_on(choice):
    write("seed: 9", "default.yaml")  # a neighbour must not stand in for what the preset builds on
    mine = make(write(f"defaults:\n  - laptop\n  - {choice}\nfast: false", "laptop.yaml"))
    assert (mine.fast, mine.seed, mine.train.optim.name) == (False, 0, "sgd")
    assert mine.model == make("laptop").model
    assert make("laptop").fast


def test_own_files_build_on_their_neighbours_and_own_group_options():
    write("defaults: [laptop]\nseed: 4", "a (1)/base.yml")
    write("# @package model\nneck: {channels: 24}", "a (1)/model/thin.yaml")
    mine = make(write("defaults: [base, {model: thin}, _self_]\nfast: no", "a (1)/lr=1.yaml"))
    assert (mine.seed, mine.fast, mine.model.neck.channels, mine.input) == (4, False, 24, make("laptop").input)


def test_one_length_replaces_the_lengths_below_it():
    assert length(make("coco_r50_fpn_1x", "train.max_minutes=3")) == (None, None, 3)
    assert length(make("demo", "train={epochs: 2, max_steps: 9e4}")) == (2, 90000, None)
    mine = write("defaults: [coco_r50_fpn_1x]\ntrain: {epochs: 50}")
    assert length(make(mine)) == (50, None, None)
    assert length(make(mine, "train.max_steps=7")) == (None, 7, None)
    assert length(make(mine, "train.max_steps=null")) == (50, None, None)


def test_own_data_replaces_generated_data():
    assert make("demo").data.generated
    assert not make("demo", "data.root=x").data.generated


def test_other_data_unsets_the_paths_to_the_old(tmp_path):
    for name in ("old/a.json", "new/a.json", "new/b.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    old = make(
        None, "data.root=old", "data.train={annotations: old/a.json, images: old}", "data.val.annotations=b.json"
    )
    saved = write(yaml.safe_dump(asdict(old)))
    assert make(saved, "data.root=old/../old", "data.train.annotations=old/a.json").data == old.data
    moved = make(saved, "data.root=new").data
    assert (moved.train.annotations, moved.train.images, moved.val.annotations) == (None, None, "b.json")
    assert make(saved, "data.train.annotations=new/a.json").data.train.images is None


@pytest.mark.parametrize("path", PATHS)
def test_paths_are_taken_as_typed(path):
    typed = make(None, f"data.root={path}", f"output={path}", f"init={path}")
    assert typed.data.root == typed.output == typed.init == path
    assert make(write(yaml.safe_dump(asdict(typed)))) == typed


def test_paths_may_be_plain_in_a_file_or_quoted_as_for_hydra():
    assert make(write("output: 2024_01\ndata: {root: no}")).output == "2024_01"
    assert make(None, "output='a,b'").output == "a,b"


def test_a_windows_path_that_double_quotes_have_mangled_is_refused():
    assert "single quotes" in refusal(write(r'output: "C:\new\test"'))


def test_home_is_expanded_and_inputs_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "cells").mkdir()
    made = make(None, "output=~/x", "init=~", "data.root=cells/", "data.val.images=~no-such-user")
    assert (made.output, made.init, made.data.val.images) == ("/home/me/x", "/home/me", "~no-such-user")
    assert made.data.root == str(tmp_path / "cells")


def test_class_names_stay_text():
    lines = "".join(f"    - {name}\n" for name in NAMES if name != "[b]") + "    - '[b]'\n"
    assert sorted(make(write(f"data:\n  classes:\n{lines}")).data.classes) == sorted(NAMES)
    typed = make(None, "data.classes=[no,010,café,'${x}',<b>,=1+1]")
    assert typed.data.classes == ["no", "010", "café", "${x}", "<b>", "=1+1"]
    assert make(None, *(f"data.rename.k{i}={name}" for i, name in enumerate(NAMES))).data.rename == {
        f"k{i}": name for i, name in enumerate(NAMES)
    }


@pytest.mark.parametrize(
    "text", ["{no:010,a.b:c}", "{no: 010, a.b: c}", '{"no": "010", "a.b": "c"}', "{no:'010',a.b:c}"]
)
def test_maps_are_read_in_every_spelling(text):
    assert make(None, f"data.rename={text}").data.rename == {"no": "010", "a.b": "c"}


@settings(max_examples=4)
@given(st.lists(st.text(min_size=1) | st.sampled_from(NAMES), min_size=1, max_size=12))
def test_any_class_names_survive_a_saved_config(tmp_path_factory, names):
    original = Settings()
    original.data.classes, original.data.rename = names, dict(zip(names, reversed(names), strict=True))
    saved = tmp_path_factory.mktemp("run") / "config.yaml"
    saved.write_text(yaml.safe_dump(asdict(original)))
    assert make(saved) == original == compose(None, Overrides(), original)


def test_interpolation_reads_keys_and_the_environment(monkeypatch):
    monkeypatch.setenv("DATA", "/sets")
    mine = write("output: runs/s${seed}\ndata:\n  root: ${oc.env:DATA}/cells\ninput:\n  test_side: ${input.max_side}")
    made = make(mine, "seed=5", "input.max_side=64")
    assert (made.output, made.data.root, made.input.test_side) == ("runs/s5", "/sets/cells", 64)
    monkeypatch.delenv("DATA")
    assert "data.root" in refusal(mine)


def test_items_of_a_list_can_be_overridden():
    made = make("default", "train.augment=[{name:Blur,blur_limit:[3,5],p:1}]", "+train.augment.0.p=1e-1")
    assert made.train.augment == [{"name": "Blur", "blur_limit": [3, 5], "p": 0.1}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("newline", "number"), [("\n", "1e-3"), ("\r\n", ".001"), ("\r", "'1.0E-3'")])
def test_every_way_to_save_a_file_gives_the_same_settings(encoding, newline, number):
    text = f"---\ndata.classes: [café]  \n\nseed: 010\ntrain:\n    optim: {{lr: {number}}}\n".replace("\n", newline)
    made = make(write(text, "MINE.YML", encoding))
    assert (made.data.classes, made.seed, made.train.optim.lr) == (["café"], 10, 0.001)


def test_merge_keys_work():
    data = make(write("data:\n  train: &a {images: x, annotations: y}\n  val: {<<: *a, annotations: z}")).data
    assert (data.val.images, data.val.annotations) == ("x", "z")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.epoch", "train.epochs"),
        ("lr", "train.optim.lr"),
        ("train.optim.rl", "train.optim.lr"),
        ("max_step", "train.max_steps"),
        ("batch_size", "train.batch_size"),
        ("data.Root", "data.root"),
    ],
)
def test_a_misspelt_key_is_refused_with_the_nearest(typed, meant):
    assert f"`{meant}`?" in refusal("default", f"{typed}=1")
    assert f"`{meant}`?" in refusal("default", f"+{typed}=1")
    nested = "".join(f"{' ' * depth}{part}:\n" for depth, part in enumerate(typed.split("."))).rstrip() + " 1"
    assert f"`{meant}`?" in refusal(write(nested))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.batch_size=0", "train.batch_size is 0"),
        ("train.batch_size=2.5", "integer"),
        ("train.batch_size=true", "integer"),
        ("train.optim.lr=0,01", "Write decimals with a point"),
        ("train.optim.lr=nan", "finite"),
        ("input.short_sides=320", "[320]"),
        ("input.short_sides=[320", "input.short_sides: not valid YAML"),
        ("input.short_sides.40=320", "no item"),
        ("eval.protocol=voc", "voc07"),
        ("data=cells", "is a section"),
        ("model=resnet5", "Did you mean `resnet50`"),
        ("model.rpn.negative_iou=0.9", "must not exceed"),
        ("seed", "not key=value"),
    ],
)
def test_a_bad_override_is_named(override, words):
    assert words in refusal("default", override)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train:\n\tepochs: 3", "line 2"),
        ("train: {epochs: 3}\nseed: 1\ntrain: {batch_size: 4}", "`train` is given twice"),
        ("seed=3", "with a space after the colon"),
        ("output: caf\xe9", "Save it as UTF-8"),
        ("defaults: [laptp]", "Did you mean `laptop`"),
        ("defaults: laptop", "must be a list"),
        ("defaults: [{modle: small}]", "`modle`"),
        ("defaults: [other]", "includes itself"),
        ("seed: " + "[" * 10_000, "too deeply"),
        ("seed: &a [*a]", "contains itself"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "each use of an alias"),
        ("#" * (2 << 20), "1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(text, words):
    write("defaults: [mine]", "other.yaml")
    message = refusal(write(text, encoding="latin-1"))
    assert "mine.yaml" in message
    assert words in message


def test_the_callers_own_hydra_is_left_working():
    write("mine: 1", "app/config.yaml")
    with hydra.initialize_config_dir(str(Path("app").resolve()), version_base="1.3"):
        assert make("laptop", "seed=2").seed == 2
        assert hydra.compose("config") == {"mine": 1}


@settings(max_examples=150)
@given(st.data())
def test_mutated_files_are_read_or_refused_without_a_traceback(tmp_path_factory, data):
    text = "defaults: [laptop, {optim: sgd}]\ndata: &d\n  rename: {a: b}\ntrain:\n  augment:\n  - {name: Blur, p: 1}\n"
    pieces = st.sampled_from([*"[]{}:,-'\"#?|\n\t. 0~", ": ", "*d", "<<: ", "${", "!x ", "# @package ", "seed", "\0"])
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(pieces) + text[at + data.draw(st.integers(0, 6)) :]
    file = tmp_path_factory.getbasetemp() / "mutated.yaml"
    file.write_text(text)
    try:
        _, assignments = read_file(file)
    except UserError as error:
        assert str(file) in str(error)
    else:
        assert all(hasattr(Settings(), path[0]) for path, _ in assignments)


def test_a_yolo_file_given_as_the_config_is_sent_to_the_right_key(tmp_path):
    (tmp_path / "data.yaml").write_text("path: .\ntrain: images/train\nnames: [cat]\n")
    with pytest.raises(UserError, match=r"Write data\.root=.*data\.yaml"):
        compose(tmp_path / "data.yaml", Overrides())


def test_a_typed_key_that_the_detector_lacks_is_named(monkeypatch):
    warnings = []
    monkeypatch.setattr("fpn_det.config.settings.log.warning", warnings.append)
    make("retinanet_laptop", "model.roi.box_weight=5", "model.retina.box_weight=5", "seed=1")
    assert warnings == ["model.roi.box_weight has no effect with model.kind=retinanet."]
