"""The manual's commands and examples run as they are written, but with a tiny model on generated images."""

import json
import re
import runpy
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import cv2
import pytest
import torch

import fpn_det
from fpn_det import api, cli
from fpn_det.config.keys import all_keys, follow
from fpn_det.data.generated import SHAPES, write_shapes
from fpn_det.weights.checkpoint import read_checkpoint
from tests.runs.harness import shrunk
from tests.weights.peers import blank, small_peer

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
LOOP = PROJECT / "docs" / "labelling.md"

# What sets a machine up, needs a cluster or a download, or takes minutes by its nature.
NOT_RUN = re.compile(r"^(make|pip|\.) |pytest|benchmark|finetune|torchvision:|ablate data")
COMMAND = re.compile(r"(?:python|torchrun(?: --\S+)*) tools/(\w+)\.py(.*)|fpn-det (\w+)(.*)")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_line(line):
    """`torchrun` is left out: one process does the work."""
    if found := COMMAND.fullmatch(line):
        name, words = filter(None, found.groups())
        assert cli.main([name, *shlex.split(words, comments=True)]) == 0, line
        return
    python, *words = shlex.split(line, comments=True)
    assert python == "python", line
    with mock.patch.object(sys, "argv", words), pytest.raises(SystemExit) as ended:
        runpy.run_path(words[0], run_name="__main__")
    assert ended.value.code == 0, line


def run_page(page, start=None):
    """A page's `train` commands are alternatives, so each finds its folder empty, and `start`'s runs are put back."""
    names = {"fpn_det": fpn_det, "torch": torch, "frames": [cv2.imread("a.jpg")]}
    for language, text in blocks(page):
        if named := re.match(r"# (\w+\.(py|yaml))", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            if "from trackers" not in text or find_spec("trackers"):  # which cannot be a dependency, as its page says
                exec(text, names)
        elif language == "yaml":
            Path("block.yaml").write_text(text)
            api.training_settings("block.yaml", ["data.root=cells"])
        elif language in ("sh", "bash") and "#SBATCH" not in text:
            for line in filter(None, (line.partition("  #")[0].strip() for line in text.splitlines())):
                exported_already = start and line.startswith("fpn-det export") and line in PAGES[0].read_text("utf-8")
                if NOT_RUN.search(line) or exported_already:
                    continue
                if start and re.search(r"\btrain(\.py)? ", line) and "resume=" not in line:
                    shutil.rmtree("runs")
                run_line(line)
                for run in (start / "runs").iterdir() if start else ():
                    if not Path("runs", run.name).exists():
                        shutil.copytree(run, Path("runs", run.name))


@pytest.fixture(scope="module")
def after_readme(tmp_path_factory, one_thread):
    """A user's folder once the README has been followed, with the other files that the manual speaks of."""
    folder = tmp_path_factory.mktemp("user")
    with shrunk(folder):
        cells = write_shapes(Path("cells"), {"train": 4, "val": 2, "test": 1})
        for labels in cells.rglob("*.json"):
            labels.write_text(labels.read_text().replace(next(iter(SHAPES)), "Platelets"))
        for name in "more", "other", "drone", "aquarium", "datasets/coco", "data/cells":
            shutil.copytree(cells, name)
        shutil.copytree(cells / "val", "photos")
        shutil.copy(cells / "annotations" / "instances_val.json", ".")
        picture = cv2.imread("photos/0001.jpg")
        for name in "a.jpg", "photo.jpg", "slide.tif":
            cv2.imwrite(name, picture)
        video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 5, (64, 48))
        video.write(cv2.resize(picture, (64, 48)))
        video.release()
        torch.save(blank(small_peer(classes=2)), "model_final.pth")

        run_page(PAGES[0])
        for name in "best.pt", "sent.pt", "other/best.pt":
            shutil.copy("runs/laptop-cells/best.pt", name)
        shutil.copy(next(Path("runs/eval").rglob("predictions.json")), "results.json")
    return folder


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the README ends with an export")
@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if blocks(page) and page != LOOP], ids=lambda page: page.name
)
def test_a_page_runs_after_the_readme(page, after_readme, tmp_path):
    with shrunk(shutil.copytree(after_readme, tmp_path / "user")):
        run_page(page, after_readme)


def correct_drafts(folder, truth):
    """As a person would in a labelling tool: each image gets its true labels."""
    drafts = json.loads((folder / "predictions.json").read_text())
    labelled = json.loads(truth.read_text())
    ids = {image["file_name"]: image["id"] for image in drafts["images"]}
    new_ids = {image["id"]: ids[image["file_name"]] for image in labelled["images"] if image["file_name"] in ids}
    rows = [
        row | {"image_id": new_ids[row["image_id"]]} for row in labelled["annotations"] if row["image_id"] in new_ids
    ]
    (folder / "predictions.json").write_text(json.dumps(drafts | {"annotations": rows}))


def test_the_labelling_loop_runs_and_compares_on_images_that_neither_model_has_seen(tmp_path, one_thread):
    with shrunk(tmp_path):
        write_shapes(Path("cells"), {"train": 4, "val": 2})
        later = write_shapes(Path("later"), {"train": 6}, seed=1)
        shutil.copytree(later / "train", "photos")
        for split in "train", "val":
            shutil.copy(f"cells/{split}/0001.jpg", f"photos/{split}.jpg")
        for line in (line for _, text in blocks(LOOP) for line in text.splitlines()):
            run_line(line)
            if line.startswith("fpn-det select"):
                correct_drafts(Path("batch1"), later / "annotations" / "instances_train.json")

        assert sorted(path.name for path in Path("batch1/images").iterdir()) == [f"000{n}.jpg" for n in range(1, 7)]
        old, new = (read_checkpoint(f"runs/{name}/best.pt").seen for name in ("first", "second"))
        assert set(old.trained.digests) < set(new.trained.digests)
        compared = json.loads(Path("comparison/metrics.json").read_text())["images"]
        assert compared == 4 + 2 + 6 - len(new.trained)
        assert json.loads(Path("comparison/report.json").read_text())["comparison"]["left_out"] == 0
        assert set(read_checkpoint("runs/third/best.pt").seen.trained.digests) == set(new.trained.digests)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_keys_files_and_links_exist(page):
    text = page.read_text(encoding="utf-8")
    if page.name != "coming-from.md":  # it also has the keys of other libraries
        sections = "|".join({key.partition(".")[0] for key in all_keys() if "." in key})
        for key in re.findall(rf"(?<=[` '])(?:{sections})(?:\.[a-z_0-9]+)+(?=[`=])", text):
            if not key.endswith((".py", ".pt", ".onnx", ".yaml", ".json", ".txt")):
                follow(key)
    for path in re.findall(r"`((?:models|ops|fast|data|training|inference|export|tests)/[\w/]+\.py)`", text):
        assert (PROJECT / "fpn_det" / path).exists() or (PROJECT / path).exists(), path
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], heading
