"""Files as people save them, damaged files, and files past the limits."""

import json
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpn_det.data.read import parsing, tree
from fpn_det.errors import UserError
from tests.data.exports import (
    BOTH,
    HEIGHT,
    VAL,
    WIDTH,
    WRITERS,
    contents,
    labels_of,
    load,
    voc,
    write,
    write_voc,
    write_yolo,
)

every_format = pytest.mark.parametrize("format", WRITERS)


def text_files(root):
    return sorted(path for path in root.rglob("*.*") if path.suffix != ".jpg")


@every_format
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \n\n"])
def test_encodings_and_line_ends_change_nothing(tmp_path, format, encoding, line_end):
    names = ["café", "猫"]
    splits = {split: {f"{split} é": [(name, 4, 4, 20, 20) for name in names]} for split in BOTH}
    for path in text_files(WRITERS[format](tmp_path, splits, names)):
        path.write_bytes(path.read_text("utf-8").replace("\n", line_end).encode(encoding))
    assert contents(load(tmp_path)) == splits


@every_format
def test_an_old_code_page_is_named(tmp_path, format):
    splits = {split: {split: [("café", 4, 4, 20, 20)]} for split in BOTH}
    for path in text_files(WRITERS[format](tmp_path, splits, ["café"])):
        path.write_bytes(path.read_text("utf-8").encode("cp1252"))
    with pytest.raises(UserError, match="UTF-8"):
        load(tmp_path).raise_if_unusable()


@every_format
def test_capital_suffixes_and_archive_litter_change_nothing(tmp_path, format):
    for path in list(WRITERS[format](tmp_path).rglob("*.*")):
        write(path.with_name(f"._{path.name}"), b"\0\5\26\7")
        write(tmp_path / "__MACOSX" / path.relative_to(tmp_path), b"\0\5\26\7")
        path.rename(path.with_suffix(path.suffix.upper()))
    assert contents(load(tmp_path)) == BOTH


@pytest.mark.parametrize("spelling", ["{}", " {} ", "{}.0", "{},0", "+{}", "{}e0"])
def test_numbers_may_be_spelt_as_text(tmp_path, spelling):
    for format, pattern, form in [("coco", r"(?<=[ \[])\d+(?=[,\]}])", '"{}"'), ("voc", r"(?<=>)\d+(?=<)", "{}")]:
        for path in text_files(WRITERS[format](tmp_path / format)):
            path.write_text(re.sub(pattern, form.format(spelling.format(r"\g<0>")), path.read_text()))
        assert contents(load(tmp_path / format)) == BOTH


@pytest.mark.parametrize("changes", [{" ": "\t"}, {" ": "   "}, {".": ","}, {"0.": "."}, {"0 0": "0.0 0"}])
def test_yolo_rows_may_be_spaced_and_spelt_otherwise(tmp_path, changes):
    for path in write_yolo(tmp_path).rglob("*.txt"):
        path.write_text(path.read_text().replace(*next(iter(changes.items()))))
    assert contents(load(tmp_path)) == BOTH


def test_a_comma_that_may_separate_thousands_is_named(tmp_path):
    write(write_voc(tmp_path) / "Annotations/d.xml", voc(VAL["d"]).replace("<xmax>24", "<xmax>1,024"))
    with pytest.raises(UserError, match=r"d\.xml, object 1: '1,024' could have a decimal comma"):
        load(tmp_path).raise_if_unusable()


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("format", "file", "content", "message"),
    [
        ("coco", "annotations/instances_val.json", '{"images": [], "info": ' + "[" * 10**5, "nested too deeply"),
        ("coco", "annotations/instances_val.json", '\ufeff{"images": [], "x": ' + "[" * 10**5, "nested too deeply"),
        (
            "voc",
            "Annotations/d.xml",
            f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e12;</annotation>',
            "DOCTYPE",
        ),
        ("voc", "Annotations/d.xml", " " * (parsing.MAX_LABEL_BYTES + 1), "limit of 8 MB"),
        ("yolo", "data.yaml", "names: " + "[" * 10**5, "nested too deeply"),
        ("yolo", "data.yaml", f"a0: &a0 [x]\n{ALIASES}names: *a20", "must be a list of names"),
    ],
    ids=lambda value: value[:12],
)
def test_files_past_the_limits_are_refused(tmp_path, format, file, content, message):
    write(WRITERS[format](tmp_path) / file, content)
    with pytest.raises(UserError, match=rf"{Path(file).name}: .*{message}"):
        load(tmp_path).raise_if_unusable()


def test_folders_nested_past_the_limit_are_refused(tmp_path):
    write_yolo(tmp_path).joinpath(*"x" * (tree.MAX_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(UserError, match="32 levels"):
        load(tmp_path)


def spans(limit):
    return st.lists(st.integers(0, 4 * limit), min_size=2, max_size=2, unique=True).map(lambda ends: sorted(ends))


@st.composite
def data_sets(draw):
    words = st.text("abXY09é猫 -_.&<$", min_size=1, max_size=6).map(str.strip).filter(bool)
    names = draw(st.lists(words, min_size=1, max_size=4, unique=True))
    stems = draw(st.lists(words.map("i{}i".format), min_size=2, max_size=6, unique_by=str.casefold))

    def objects(labels):
        boxes = [(name, draw(spans(WIDTH)), draw(spans(HEIGHT))) for name in labels]
        return [(name, x1 / 4, y1 / 4, x2 / 4, y2 / 4) for name, (x1, x2), (y1, y2) in boxes]

    some = st.lists(st.sampled_from(names), max_size=4)
    rest = {stem: objects(draw(some)) for stem in stems[2:]}
    return names, {"train": {stems[0]: objects(names)} | rest, "val": {stems[1]: objects(draw(some))}}


@every_format
@settings(max_examples=25)
@given(data=data_sets())
def test_random_data_sets_read_back_the_same(format, data):
    names, splits = data
    with tempfile.TemporaryDirectory() as folder:
        dataset = load(WRITERS[format](Path(folder), splits, names))
    assert {name: labels_of(split) for name, split in dataset.splits.items()} == splits


TOKENS = [
    *'{}[]"<>/:,-\n\0',
    "null",
    "true",
    "[]",
    "{}",
    '""',
    "NaN",
    "-1",
    "1e999",
    "1e308",
    "9" * 30,
    "../",
    "\\ud800",
]


def mutate(text, rng):
    """Swap, drop or repeat a few of a file's tokens, which leaves it nearly valid."""
    tokens = re.findall(r'"[^"]*"|[\w.]+|\W', text) or [""]
    for _ in range(rng.choice([1, 1, 2, 4])):
        words = [index for index, token in enumerate(tokens) if len(token) > 1 or token.isalnum()]
        index = rng.choice(words if words and rng.random() < 0.8 else range(len(tokens)))
        tokens[index] = rng.choice([rng.choice(TOKENS), rng.choice(TOKENS), rng.choice(tokens), "", tokens[index] * 2])
    return "".join(tokens)


@every_format
@pytest.mark.filterwarnings("error")
def test_damaged_files_give_sound_data_or_a_message(tmp_path, format):
    rng = random.Random(0)
    files = text_files(WRITERS[format](tmp_path))
    outcomes = set()
    for _ in range(120):
        path = rng.choice(files)
        original = path.read_text()
        path.write_text(mutate(original, rng))
        try:
            dataset = load(tmp_path)
            json.dumps([dataset.summary(None), dataset.fingerprint()])
            dataset.raise_if_unusable()
        except UserError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            for split in dataset.splits.values():
                assert np.isfinite(split.objects.boxes).all()
                assert all(record.path.is_file() for record in split)
                assert set(split.objects.labels) <= set(range(len(dataset.classes)))
        path.write_text(original)
    assert outcomes == {"read", "refused"}
