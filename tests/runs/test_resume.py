import errno
import json
import resource
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import fpn_det
from fpn_det.data.images import read_image
from fpn_det.errors import UserError
from fpn_det.training.run.folder import RunFolder
from tests.runs.harness import OTHER_DETECTORS, Command, assert_same_run, contents, load, rows, tensors


def test_five_steps_and_five_more_are_ten(train, stopped, unbroken, shapes):
    assert load(stopped / "last.pt")["step"] == 5
    with mock.patch("fpn_det.data.load.batches.read_image", side_effect=read_image) as read:
        train(stopped)
    assert_same_run(stopped, unbroken)
    assert sum(call.args[0].parent == shapes / "train" for call in read.call_args_list) == 5 * 2  # none of the past


@pytest.mark.parametrize(
    "recipe",
    [
        ["optim=sgd", "train.ema_decay=0", "model.backbone.norm=frozen", "train.micro_batch=1", "augment=strong"],
        ["optim=sgd", "train.precision=float16", "train.optim.clip_norm=1", "fast=false"],
        ["train.precision=bfloat16", "train.size_per_image=true"],
        OTHER_DETECTORS["retinanet"],
        [*OTHER_DETECTORS["mask_rcnn"], "augment=strong"],
    ],
)
def test_other_recipes_resume_exactly(train, tmp_path, recipe):
    recipe = [*recipe, "train.max_steps=4"]
    train(tmp_path / "broken", *recipe, stop_at=2)
    assert_same_run(train(tmp_path / "broken", *recipe).output, train(tmp_path / "whole", *recipe).output)


def test_resume_alone_continues_in_a_new_folder_and_again_in_that(stopped, unbroken, tmp_path, messages):
    before = contents(stopped)
    for _ in range(2):
        fpn_det.train(None, [f"resume={stopped / 'last.pt'}", f"output={tmp_path / 'new'}"])
        assert_same_run(tmp_path / "new", unbroken)
    assert "has finished" in messages.text
    assert contents(stopped) == before


def test_best_continues_the_run_too(train, stopped, unbroken, tmp_path):
    alone = shutil.copy(stopped / "best.pt", tmp_path / "sent.pt")
    assert_same_run(train(tmp_path / "new", f"resume={alone}").output, unbroken)


def test_resume_does_not_overwrite_another_run(train, stopped, unbroken):
    before = contents(stopped)
    with pytest.raises(UserError, match="holds a different run"):
        train(stopped, f"resume={unbroken / 'last.pt'}")
    assert contents(stopped) == before


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:-200_000] + bytes(9_000) + data[-191_000:]],
    ids=["cut", "zeroed"],
)
def test_a_damaged_checkpoint_falls_back_aloud_without_forking_the_curves(train, stopped, unbroken, messages, damage):
    train(stopped, stop_at=2)  # last.pt has step 7, previous.pt step 5, and the log a row for step 6
    (stopped / "last.pt").write_bytes(damage((stopped / "last.pt").read_bytes()))
    train(stopped)
    assert f"Falling back to {stopped / 'previous.pt'}, step 5" in messages.text
    assert "is damaged" in (stopped / "log.txt").read_text()
    assert_same_run(stopped, unbroken)
    [file] = [file for file in (stopped / "tensorboard").iterdir() if file.stat().st_size]
    events = [event for event in LegacyEventFileLoader(str(file)).Load() if event.summary.value]
    assert [event.step for event in events] == [row["step"] for row in rows(unbroken)]
    assert [event.step for event in events if event.summary.value[-1].HasField("image")] == [4, 8, 10]


def test_a_tensorboard_that_stays_open_shows_no_repeats(train, stopped, unbroken):
    board = EventAccumulator(str(stopped / "tensorboard"))
    board.Reload()
    train(stopped)
    board.Reload()
    assert [event.step for event in board.Tensors("loss/loss")] == [
        row["step"] for row in rows(unbroken) if "lr" in row
    ]


def test_naming_the_damaged_checkpoint_falls_back_too(train, stopped, unbroken):
    (stopped / "last.pt").write_bytes(b"")
    assert_same_run(train(stopped, f"resume={stopped / 'last.pt'}").output, unbroken)


def test_resume_alone_falls_back_too(stopped, unbroken):
    (stopped / "last.pt").write_bytes(b"")
    assert_same_run(fpn_det.train(overrides=[f"resume={stopped / 'last.pt'}"]).output, unbroken)


def test_a_run_remembers_its_first_weights_and_lets_them_move(train, unbroken, tmp_path):
    run, first = tmp_path / "run", shutil.copy(unbroken / "last.pt", tmp_path / "first.pt")
    train(run, f"init={first}", stop_at=1)
    with pytest.raises(UserError, match=r"init was .* and is now None"):  # it asks for a run from other weights
        train(run)
    train(run, f"resume={run / 'last.pt'}", stop_at=1)
    assert load(run / "last.pt")["settings"]["init"] == str(first)
    (tmp_path / "moved").mkdir()
    moved = first.rename(tmp_path / "moved" / first.name)
    train(run, f"init={moved}", stop_at=1)
    assert load(run / "last.pt")["step"] == 3
    shutil.copy(unbroken / "previous.pt", first)
    with pytest.raises(UserError, match="init was"):
        train(run, f"init={first}")


@pytest.mark.parametrize("length", ["train.max_steps=9", "train.max_minutes=0.00001"])
def test_a_length_that_the_run_has_passed_is_refused(train, unbroken, tmp_path, length):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    before = contents(folder)
    with pytest.raises(UserError, match="past the new length"):
        train(folder, length)
    assert contents(folder) == before


def test_a_finished_run_that_lost_its_best_reports_a_file_that_exists(train, unbroken, tmp_path, messages):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    content = load(folder / "last.pt")
    content["training"]["state"] |= {
        "best_step": 4,
        "best_metrics": {**content["training"]["state"]["metrics"], "AP": 1},
    }
    torch.save(content, folder / "last.pt")
    (folder / "best.pt").unlink()
    run = train(folder)
    assert load(run.best)["step"] == 10
    assert run.metrics["AP"] == rows(folder)[-1]["AP"]
    assert "step 4 is gone. Step 10 takes its place" in messages.text


def test_safe_changes_are_applied(train, stopped, unbroken, shapes, tmp_path, messages):
    moved = shutil.copytree(shapes, tmp_path / "moved")
    train(stopped, f"data.root={moved}", "data.format=coco", "data.workers=1", "train.save_every_steps=2")
    assert "data.workers was 0 and is now 1" in messages.text
    assert_same_run(stopped, unbroken)


def test_a_run_moves_between_the_fast_and_the_plain_path(train, stopped, unbroken):
    train(stopped, "fast=false", stop_at=1)  # the two lay their weights out differently
    train(stopped)
    moments, wanted = (tensors(folder / "last.pt")["optimizer"] for folder in (stopped, unbroken))
    for layer, moment in ("neck.outputs.0", "momentum_buffer"), ("rpn.head.deltas", "exp_avg_sq"):
        ours, theirs = (state[f"{layer}.weight"][moment] for state in (moments, wanted))
        assert torch.dist(ours, theirs) < 0.02 * theirs.norm()


def test_a_new_length_redraws_the_schedule(train, unbroken, tmp_path, messages):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    run = train(folder, "train.max_steps=15")
    assert "recomputed from step 10 on" in messages.text
    assert load(run.last)["step"] == 15
    assert rows(folder)[:10] == rows(unbroken)
    rates = {row["step"]: row["lr"] for row in rows(folder) if "lr" in row}
    assert rates[12] > rates[10] > rates[15]


@pytest.mark.parametrize("change", ["seed=1", "train.batch_size=4", "train.optim.lr=0.1", "model.roi.hidden=8"])
def test_other_changes_are_refused_by_name(train, stopped, change):
    key, value = change.split("=")
    before = contents(stopped)
    with pytest.raises(UserError, match=f"{key} was .* and is now {value}"):
        train(stopped, change)
    assert contents(stopped) == before


def test_changed_data_is_refused(train, stopped, shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "changed")
    path = root / "annotations" / "instances_train.json"
    document = json.loads(path.read_text())
    document["annotations"][0]["bbox"][2] -= 1
    path.write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"the data .* has changed"):
        train(stopped, f"data.root={root}")


def test_a_finished_run_says_so_and_is_left_alone(arguments, unbroken, tmp_path):
    before = contents(unbroken)
    again = Command(arguments(unbroken), tmp_path / "out")
    assert again.wait() == 0
    assert "has finished" in again.output
    assert contents(unbroken) == before


def test_a_folder_in_use_is_refused(arguments, stopped, tmp_path):
    before = contents(stopped)
    with RunFolder(stopped).locked():
        second = Command(arguments(stopped), tmp_path / "out")
        assert second.wait() == 2
    assert f"Another run is writing to {stopped}" in second.output
    assert contents(stopped) == before


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        (lambda: files_limited_to(500_000), "last.pt: File too large"),
        (lambda: mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")), "No space left"),
        (lambda: mock.patch("os.open", side_effect=OSError(errno.EROFS, "Read-only file system")), "Read-only"),
    ],
    ids=["full in a write", "full in a flush", "read-only"],
)
def test_a_folder_that_takes_no_more_is_named_and_the_run_is_whole(train, stopped, unbroken, trouble, words):
    before = (stopped / "last.pt").read_bytes()
    with trouble(), pytest.raises(UserError, match=f"Cannot write .*{words}"):
        train(stopped)
    assert (stopped / "last.pt").read_bytes() == before
    assert not list(stopped.glob("*.partial"))
    assert_same_run(train(stopped).output, unbroken)
