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

from fpn_det import api, cli
from fpn_det.data import generated
from fpn_det.data.generated import write_shapes
from fpn_det.weights.checkpoint import read_checkpoint
from tests.runs.harness import shrunk
from tests.weights.peers import blank, small_peer

PROJECT = Path(__file__).parents[2]
DOCS = PROJECT / "docs"
README = PROJECT / "README.md"
TUTORIAL = DOCS / "tutorial.md"
LOOP = DOCS / "labelling.md"

# What sets a machine up, needs a cluster or a download, or takes minutes by its nature.
NOT_RUN = re.compile(r"^(make|pip|\.) |benchmark|finetune|ablate data")
COMMAND = re.compile(r"(?:fpn-det|torchrun(?: --\S+)* -m fpn_det) (.*)")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(text):
    return [line.partition("  #")[0].strip() for line in text.splitlines()]


def run_line(line):
    """`torchrun` is left out: one process does the work."""
    if found := COMMAND.fullmatch(line):
        assert cli.main(shlex.split(found[1])) == 0, line
        return
    python, *words = shlex.split(line)
    assert python == "python", line
    with mock.patch.object(sys, "argv", words), pytest.raises(SystemExit) as ended:
        runpy.run_path(words[0], run_name="__main__")
    assert ended.value.code == 0, line


def run_page(page):
    """A command that the tutorial has run in this folder is not run again."""
    done = {line for language, text in blocks(TUTORIAL) if language == "sh" for line in commands(text)}
    names = {}
    for language, text in blocks(page):
        if named := re.match(r"# (\w+\.(py|yaml))", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            if "from trackers" not in text or find_spec("trackers"):  # which cannot be a dependency, as its page says
                exec(text, names)
        elif language == "yaml":
            Path("block.yaml").write_text(text)
            api.training_settings("block.yaml", ["data.root=cells"])
        elif language == "sh":
            for line in commands(text):
                if line not in done and not NOT_RUN.search(line):
                    run_line(line)


def few_shapes(root, splits, seed=0):
    return write_shapes(
        root, {split: min(count, 4 if split == "train" else 2) for split, count in splits.items()}, seed
    )


@pytest.fixture(scope="module")
def after_tutorial(tmp_path_factory, one_thread):
    """The notebook, run in an empty folder. tests/test_docs.py checks that it is the tutorial."""
    folder = tmp_path_factory.mktemp("user")
    cells = json.loads((DOCS / "tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    names = {}
    with shrunk(folder), mock.patch.object(generated, "write_shapes", few_shapes):
        for text in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
            if text.startswith("!"):
                for line in commands(text):
                    run_line(line.removeprefix("!"))
            else:
                exec(text, names)
    return folder, names


@pytest.fixture(scope="module")
def users_folder(after_tutorial):
    """That folder, with the other files that the manual speaks of."""
    folder, _ = after_tutorial
    with shrunk(folder):
        for name in "more", "datasets/coco":
            shutil.copytree("cells", name)
        write_shapes(Path("held_back"), {"test": 1}, seed=2)
        shutil.copytree("held_back", "cells", dirs_exist_ok=True)
        shutil.copy("cells/annotations/instances_val.json", ".")
        shutil.copy("cells/val/0001.jpg", "photo.jpg")
        shutil.copy("runs/laptop-cells/best.pt", "sent.pt")
        shutil.copy(next(Path("runs/eval").rglob("predictions.json")), "results.json")
        video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 5, (64, 48))
        video.write(cv2.resize(cv2.imread("photo.jpg"), (64, 48)))
        video.release()
        torch.save(blank(small_peer(classes=2)), "model_final.pth")
    return folder


def test_the_tutorial_leaves_what_it_promises(after_tutorial):
    folder, names = after_tutorial
    promised = set(re.findall(r"`(runs/[^`]+)`", TUTORIAL.read_text(encoding="utf-8")))
    assert promised and all((folder / path).exists() for path in promised)
    assert names["detector"].thresholds == read_checkpoint(folder / "runs/laptop-cells/best.pt").thresholds is not None
    assert len(names["results"]) == len(list((folder / "photos").rglob("*.jpg")))


def traced(path):
    import onnx

    model = onnx.load(path)
    del model.metadata_props[:]
    return model


def has_examples(page):
    is_generated = page.name in ("api.md", "commands.md")
    return not is_generated and any(language in ("sh", "python", "yaml") for language, _ in blocks(page))


@pytest.mark.parametrize(
    "page",
    [page for page in [README, *sorted(DOCS.glob("*.md"))] if has_examples(page) and page not in (TUTORIAL, LOOP)],
    ids=lambda page: page.name,
)
def test_a_page_runs_after_the_tutorial(page, users_folder, tmp_path, monkeypatch):
    # MLflow's default store needs its extra, which the tests do without.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(generated, "SPLITS", {"train": 4, "val": 2})
    monkeypatch.setattr(generated, "cache_folder", lambda: tmp_path / "cache")  # other tests need the full set
    # Tracing takes longer than all else here, and the pages export the tutorial's model. The export still checks it.
    monkeypatch.setattr("fpn_det.deploy.graph.trace", lambda _: traced(users_folder / "cells.onnx"))
    with shrunk(shutil.copytree(users_folder, tmp_path / "user")):
        run_page(page)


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
