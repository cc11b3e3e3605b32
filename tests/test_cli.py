import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fpn_det
from fpn_det.cli import main
from fpn_det.data.generated import write_shapes

TOOLS = Path(__file__).parents[1] / "tools"
TINY = [
    "model=small",
    "model.backbone={name: test_resnet, pretrained: false}",
    "model.neck.channels=16",
    "model.roi={hidden: 16, samples: 16}",
    "model.rpn={train_proposals: 30, test_proposals: 30}",
    "input={short_sides: [64], max_side: 96}",
    "train={max_steps: 2, batch_size: 2, eval_every_steps: 2, augment: []}",
    "fast=false",
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data") / "données (1),a=b", {"train": 4, "val": 2})


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["-m", "fpn_det", "--help"], 0, "benchmark"),
        ([TOOLS / "train.py", "--help"], 0, "laptop"),
        ([TOOLS / "benchmark.py", "--help"], 0, "usage"),
        ([TOOLS / "predict.py", "--help"], 0, "predict.format=yolo"),
        ([TOOLS / "train.py", "laptop", "data.root=x", "train.epochs=-1"], 2, "train.epochs"),
        ([TOOLS / "eval.py", "best.pt", "data.spilt=val"], 2, "`data.split`?"),
        ([TOOLS / "check.py"], 2, "data.root=FOLDER"),
    ],
)
def test_help_and_mistakes_come_without_torch_or_a_traceback(command, status, words):
    done = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert words in (done.stderr if status else done.stdout)
    assert "fpn_det.cli" in imported
    assert "torch" not in imported
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["train", "laptp", "data.root=x"], "Did you mean `laptop`?"),
        (["train", "."], "data.root=."),
        (["train", "laptop", "data.root=my", "data"], "put quotes around values"),
        (["train", "laptop", "data.root=nowhere"], "nowhere"),
        (["train", "-m", "laptop", "data.root=x", "seed=1,-1"], "seed is -1"),
        (["eval", "data.root=x"], "the file to evaluate"),
        (["export"], "the file to export"),
        (["convert", "output=a.pt"], "the file to convert"),
        (["predict", "best.pt"], "images, folders or videos"),
        (["predict", "best.pt", "photos", "predict.treshold=0.5"], "`predict.threshold`?"),
        (["eval", "runs/epoch=3.pt"], "runs/epoch=3.pt"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(argv, words, capsys):
    assert main(argv) == 2
    assert words in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_run_is_evaluated_reproduced_and_continued_from_its_files_alone(shapes, monkeypatch):
    shutil.copytree(shapes, shapes.name)
    run = fpn_det.train("laptop", [f"data.root={shapes.name}", *TINY, "data.rename={cross: '${seed}'}", "seed=3"])
    assert run.output == Path("runs", f"laptop-{shapes.name}")
    folder = run.output.resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    metrics = fpn_det.evaluate(folder / "best.pt")
    assert metrics == run.metrics
    assert "${seed}" in metrics["per_class"]
    assert not (folder / "predictions.json").exists()

    assert main(["train", str(folder / "config.yaml"), "output=again"]) == 0
    first, second = (fpn_det.load(path / "last.pt", fast=False).model.state_dict() for path in (folder, Path("again")))
    assert all(weight.equal(second[name]) for name, weight in first.items())

    assert main(["train", f"resume={folder / 'last.pt'}", "train.max_steps=3"]) == 0
    assert json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 3


def test_other_data_replaces_the_checkpoints_own_paths(shapes):
    explicit = [f"data.{split}.annotations={shapes}/annotations/instances_{split}.json" for split in ("train", "val")]
    run = fpn_det.train(overrides=[*explicit, *TINY, "output=run"])
    other = write_shapes(Path("other"), {"val": 3})
    assert fpn_det.evaluate(run.best, [f"data.root={other}"])["images"] == 3


def test_a_sweep_survives_a_failed_run_and_continues_when_run_again(shapes, capsys):
    argv = ["train", "--multirun", "laptop", f"data.root='{shapes}'", *TINY, "output=sweep"]
    assert main([*argv, "device=cuda:99,cpu"]) == 2
    table = capsys.readouterr().out.splitlines()[-3:]
    ap = json.loads(Path("sweep/sweep.json").read_text())[1]["metrics"]["AP"]
    assert [row.split()[:2] for row in table] == [["device", "AP"], ["cuda:99", "failed"], ["cpu", f"{ap:.3f}"]]

    last = Path("sweep/device=cpu/last.pt")
    written = last.stat().st_mtime_ns
    assert main([*argv, "device=cpu,cpu:0"]) == 0
    assert last.stat().st_mtime_ns == written
    trials = json.loads(Path("sweep/sweep.json").read_text())
    assert [Path(trial["output"], "best.pt").exists() for trial in trials] == [True, True]


@pytest.mark.parametrize(("name", "images"), [("bccd", 87), ("aquarium", 127), ("coco", 45), ("voc", 6), ("chess", 2)])
def test_each_real_set_trains_and_evaluates_given_only_its_path(real_data, name, images):
    assert main(["train", f"data.root={real_data / name}", *TINY]) == 0
    assert main(["eval", f"runs/default-{name}/best.pt", "output=scores"]) == 0
    metrics = json.loads(Path("scores/metrics.json").read_text())
    assert metrics["images"] == images
    assert 0 <= metrics["AP"] <= 1
