"""Every command on a list of roots."""

import json
from pathlib import Path

import pytest

import fpn_det
from fpn_det import cli
from fpn_det.data.dataset import open_dataset
from fpn_det.data.generated import write_shapes
from fpn_det.schema.data import DataSettings
from tests.data.exports import contents, write_images, write_voc
from tests.runs.harness import SHORT

PLAIN = *SHORT, "fast=false"  # no kernels to compile
PETS = {"train": {name: [("cat", 4, 6, 40, 30)] for name in "abcdef"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, one_thread):
    folder = tmp_path_factory.mktemp("joined")
    write_shapes(folder / "shapes", {"train": 4, "val": 2})
    write_voc(folder / "my pets", PETS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert cli.main(["train", "demo", "data.root=[shapes/, my pets]", *PLAIN, "output=run"]) == 0
        yield folder


def test_eval_finds_the_runs_data_and_its_results_score_the_same(folder):
    metrics = fpn_det.evaluate("run/best.pt", ["output=scores"])
    assert list(metrics["per_set"]) == ["shapes", "my pets"]
    assert "<td>my pets</td>" in Path("scores/report.html").read_text(encoding="utf-8")
    assert json.loads(Path("scores/predictions.json").read_text())
    roots = [Path("my pets"), Path("shapes")]
    assert fpn_det.evaluate("scores/predictions.json", {"data.root": roots[::-1], "eval.report": False}) == metrics


@pytest.mark.long
def test_the_run_continues_unless_a_set_has_gone(folder, capsys):
    longer = *PLAIN, "train.max_steps=3", "resume=run/last.pt"
    assert cli.main(["train", *longer, "output=longer"]) == 0
    assert cli.main(["train", *longer, "data.root=shapes", "output=other"]) == 2
    assert "has changed" in capsys.readouterr().err


@pytest.mark.long
def test_a_class_that_no_root_labels_is_named_as_lost(folder):
    assert cli.main(["train", "demo", "data.root=shapes", *PLAIN, "init=run/best.pt", "output=fewer"]) == 0
    assert "will not detect 'cat'" in Path("fewer/log.txt").read_text(encoding="utf-8")


def test_check_reports_on_each_set(folder, capsys):
    assert cli.main(["check", "demo", "data.root=[shapes,my pets]", "output=checked"]) == 0
    assert "my pets (VOC), boxes of 1 class" in capsys.readouterr().out
    sets = json.loads(Path("checked/check.json").read_text())["sets"]
    assert sets["my pets"]["boxes"] == {"cat": 6}
    assert [own["images"] for own in sets["shapes"]["splits"].values()] == [4, 2]
    assert ">my pets</td>" in Path("checked/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("format", ["coco", "csv", "voc", "yolo"])
def test_two_folders_of_drafts_are_roots(folder, format):
    drafts = []
    for batch in "may", "june":
        write_images(folder / batch, [f"{batch}_{name}" for name in "uvw"])
        drafts.append(f"{format}-{batch}")
        words = [f"predict.format={format}", "predict.threshold=0.001", f"output={drafts[-1]}"]
        assert cli.main(["predict", "run/best.pt", batch, *words]) == 0
    dataset = open_dataset(DataSettings(root=["my pets", *drafts]))
    stems = [stem for images in contents(dataset).values() for stem in images]
    assert sum(map(len, dataset.splits.values())) == len(set(stems)) == 12
    for split in dataset.splits.values():
        for name in drafts:
            assert len(split.select(split.sets[name]).objects)
            assert not split.federated.unlabelled(split.ids[split.sets[name]], len(split.classes)).any()
