"""The manual is current, names only what exists, and builds as a site. tests/runs/test_manual.py runs its examples."""

import json
import re
from pathlib import Path

import pytest
from lxml import html
from mkdocs.commands.build import build
from mkdocs.config import load_config

from fpn_det.config.keys import all_keys, follow
from fpn_det.config.library import DEFAULT_PRESET
from fpn_det.config.settings import Overrides, compose
from tools.manual import DOCS, generated

PROJECT = DOCS.parent
PAGES = [*sorted(PROJECT.glob("*.md")), PROJECT / "datasets" / "README.md", *sorted(DOCS.glob("*.md"))]


def read(page):
    return Path(page).read_text(encoding="utf-8")


def test_the_generated_files_are_current():
    assert [name for name, text in generated().items() if read(DOCS / name) != text] == [], "run `make keys`"


def test_the_page_of_keys_gives_the_defaults_that_a_command_uses():
    shown = dict(re.findall(r"^\| `([\w.]+)` \| .*? \| `(.*?)`", read(DOCS / "keys.md"), re.MULTILINE))
    train = compose(DEFAULT_PRESET, Overrides()).train
    used = {"train.optim.name": train.optim.name, "train.optim.lr": train.optim.lr, "train.epochs": train.epochs}
    assert {key: json.loads(shown[key]) for key in used} == used


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(PROJECT).as_posix())
def test_a_pages_keys_files_and_links_exist(page):
    text = read(page)
    if page.name != "coming-from.md":  # it also has the keys of other libraries
        sections = "|".join({key.partition(".")[0] for key in all_keys() if "." in key})
        for key in re.findall(rf"(?<=[` '])(?:{sections})(?:\.[a-z_0-9]+)+(?=[`=])", text):
            if not key.endswith((".py", ".pt", ".onnx", ".yaml", ".json", ".txt")):
                follow(key)
        for path in re.findall(r"`(\w+/[a-z_/]+\.py)`", text):
            assert (PROJECT / "fpn_det" / path).exists() or (PROJECT / path).exists(), path
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", read(linked), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], heading


def test_the_pages_that_the_source_names_exist():
    folders = "fpn_det", "benchmarks", "configs", "examples"
    files = [
        file for folder in folders for file in (PROJECT / folder).rglob("*") if file.suffix in (".py", ".html", ".yaml")
    ]
    named = {name for file in files for name in re.findall(r"docs/([\w-]+\.md)", read(file))}
    assert named and named <= {page.name for page in DOCS.iterdir()}


def test_the_readme_quotes_the_page_of_results():
    number = r"\d+\.\d+×|\b0\.\d{3}\b"
    quoted = set(re.findall(number, read(PROJECT / "README.md")))
    assert quoted and quoted <= set(re.findall(number, read(DOCS / "results.md")))


def test_the_site_builds_without_a_broken_link_and_loads_nothing_from_elsewhere(tmp_path):
    build(load_config(str(PROJECT / "mkdocs.yml"), site_dir=str(tmp_path)))  # strict: any warning raises

    pages = list(tmp_path.rglob("*.html"))
    loaded = [address for page in pages for address in html.parse(page).xpath("//@src | //link/@href")]
    loaded += [address for sheet in tmp_path.rglob("*.css") for address in re.findall(r"url\((.{1,9})", read(sheet))]
    assert loaded and [address for address in loaded if re.match(r"['\"]?(https?:)?//", address)] == []
    searchable = " ".join(entry["text"] for entry in json.loads(read(tmp_path / "search/search_index.json"))["docs"])
    for term in "mAP", "bounding box", "confidence", "instance segmentation", "mixed precision", "early stopping":
        assert term in searchable
