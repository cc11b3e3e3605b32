import io
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
import yaml
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fpn_det
from fpn_det.data.generated import write_shapes
from fpn_det.errors import UserError
from fpn_det.evaluation.evaluator import evaluate_split
from fpn_det.models.faster_rcnn import FasterRCNN
from fpn_det.progress import progress_bar
from fpn_det.training.step import TrainStep
from tests.data.exports import write_images, write_xmls
from tests.runs.harness import assert_same_run, before_call, contents, load, rows, tensors


def listed(run):
    return (run.output / "val_images.txt").read_text().splitlines()


def test_a_run_writes_its_files_and_curves(unbroken):
    assert [row["step"] for row in rows(unbroken)] == [1, 3, 4, 4, 6, 8, 8, 9, 10, 10]
    assert "100%  step 10" in (unbroken / "log.txt").read_text()
    origin = json.loads((unbroken / "run.json").read_text())
    assert origin["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert origin == load(unbroken / "last.pt")["training"]["origin"]

    events = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    losses = {f"loss/{stage}_{kind}" for stage in ("rpn", "roi") for kind in ("class", "box")}
    assert set(events.Tags()["scalars"]) >= losses | {"train/lr", "train/images_per_second", "val/val_loss", "val/AP"}
    assert [image.step for image in events.Images("val/detections")] == [4, 8, 10]


def test_the_time_left_fits_a_narrow_terminal(train, tmp_path):
    bar = progress_bar()
    with mock.patch("fpn_det.training.monitor.progress_bar", return_value=bar):
        train(tmp_path, "train.max_steps=2")
    [task] = bar.tasks
    bar.update(task.id, note=task.fields["note"].replace("step 2", "step 90000"))
    terminal = Console(width=80, file=io.StringIO())
    terminal.print(bar)
    assert re.search(r"0:00:00 step 90000 .* images/s\n$", terminal.file.getvalue())


def test_a_thread_can_train(train, unbroken, tmp_path):
    with ThreadPoolExecutor(initializer=torch.set_num_threads, initargs=[1]) as pool:
        assert_same_run(pool.submit(train, tmp_path, "data.workers=1").result().output, unbroken)


def test_the_saved_config_repeats_the_run(unbroken, tmp_path):
    assert_same_run(fpn_det.train(unbroken / "config.yaml", [f"output={tmp_path}"]).output, unbroken)


def test_loader_workers_do_not_change_the_run(train, unbroken, tmp_path):
    assert_same_run(train(tmp_path, "data.workers=2").output, unbroken)


def test_the_saved_files_score_what_training_printed(train, tmp_path, capsys):
    run = train(tmp_path, "data.split=train", "train.max_steps=60", "train.eval_every_steps=30", "train.optim.lr=0.004")
    printed = capsys.readouterr().out
    assert run.metrics["AP50"] > 0
    for path, label in (run.best, "Best"), (run.last, "Last"):
        metrics = fpn_det.evaluate(path, [f"output={tmp_path / 'scores' / path.stem}"])
        step = load(path)["step"]
        assert f"{label}: {path}  step {step}  AP {metrics['AP']:.3f}  AP50 {metrics['AP50']:.3f}" in printed
        assert [row["AP"] for row in rows(tmp_path) if "AP" in row and row["step"] == step] == [metrics["AP"]]
        assert path == run.last or metrics == run.metrics


def test_the_rate_follows_the_batch_size(train, tmp_path):
    recipe = "optim=sgd", "train.optim.lr=0.02", "train.optim.lr_batch_size=16", "train.schedule.warmup_steps=0"
    assert rows(train(tmp_path, *recipe, "train.max_steps=1").output)[0]["lr"] == pytest.approx(0.0025)


def test_accumulation_makes_the_update_of_the_whole_batch(train, tmp_path):
    recipe = "optim=sgd", "model.backbone.norm=frozen", "train.batch_size=3", "train.max_steps=2"
    whole, parts = (train(tmp_path / str(n), *recipe, f"train.micro_batch={n}").last for n in (3, 2))
    torch.testing.assert_close(tensors(parts), tensors(whole), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("fault", ["roi_box", "gradient_norm"])
def test_a_value_that_is_not_finite_is_named_and_never_saved(train, shapes, tmp_path, fault):
    forward, calls = FasterRCNN.forward, []

    def poisoned(model, batch):
        losses = forward(model, batch)
        calls.append(batch)
        if len(calls) == 3:  # the root of 0 is finite, and its gradient is not
            losses["roi_box"] = losses["roi_box"] * torch.inf if fault == "roi_box" else (0 * losses["roi_box"]).sqrt()
        return losses

    with mock.patch.object(FasterRCNN, "forward", poisoned), pytest.raises(UserError) as error:
        train(tmp_path, "train.save_every_steps=1")
    assert f"step 3: {fault} is" in str(error.value)
    assert str(error.value).count(str(shapes / "train")) == 2
    saved = load(tmp_path / "last.pt")
    assert saved["step"] == 2
    assert all(weight.isfinite().all() for weight in saved["model"].values())


@pytest.mark.parametrize(("images", "cure"), [(2, "Lower it"), (1, "smaller model")])
def test_running_out_of_memory_gets_a_cure_that_can_be_followed(train, tmp_path, images, cure):
    with (
        mock.patch.object(TrainStep, "__call__", side_effect=torch.OutOfMemoryError),
        pytest.raises(UserError, match=cure),
    ):
        train(tmp_path, f"train.micro_batch={images}")


def test_a_rate_that_is_far_too_high_gets_a_message(train, tmp_path):
    with pytest.raises(UserError, match=r"diverged at step \d+.*train.optim.lr"):
        train(tmp_path, "optim=sgd", "train.optim.lr=1e12", "model.backbone.norm=frozen")


def test_best_score_and_patience_survive_a_resume(train, tmp_path, messages):
    scores = iter([0.2, 0.5, 0.4, 0.3, 0.9])

    def scripted(*args):
        evaluation = evaluate_split(*args)
        evaluation.metrics["AP"] = next(scores)
        return evaluation

    recipe = "train.max_steps=20", "train.eval_every_steps=2", "train.patience=2"
    with mock.patch("fpn_det.training.validation.evaluate_split", scripted):
        train(tmp_path, *recipe, stop_at=7)
        run = train(tmp_path, *recipe)
    assert (load(run.best)["step"], load(run.last)["step"], run.metrics["AP"]) == (4, 8, 0.5)
    assert "Stopping early" in messages.text


@pytest.fixture
def slow_clock():
    """Time passes only as a step takes 10 s and an evaluation 25 s."""
    now = [0.0]

    def taking(seconds, function):
        def timed(*args):
            now[0] += seconds
            return function(*args)

        return timed

    with (
        mock.patch("fpn_det.training.loop.time", mock.Mock(monotonic=lambda: now[0])) as clock,
        mock.patch("fpn_det.commands.train.time", clock),
        mock.patch.object(TrainStep, "__call__", taking(10, TrainStep.__call__)),
        mock.patch("fpn_det.training.validation.evaluate_split", taking(25, evaluate_split)),
    ):
        yield now


def test_a_timed_run_keeps_its_elapsed_time_and_ends_annealed_within_it(train, tmp_path, slow_clock):
    recipe = "train.max_steps=null", "train.max_minutes=4", "train.eval_every_steps=8", "train.log_every_steps=1"
    train(tmp_path, *recipe, stop_at=10)
    train(tmp_path, *recipe)
    assert 230 <= slow_clock[0] <= 245
    rates = [row["lr"] for row in rows(tmp_path) if "lr" in row]
    assert rates[-1] < max(rates) / 50


def test_a_finished_timed_run_takes_no_more_steps_in_another_folder(train, tmp_path, slow_clock):
    recipe = "train.max_steps=null", "train.max_minutes=4", "train.eval_every_steps=100"
    run = train(tmp_path / "run", *recipe)
    assert_same_run(train(tmp_path / "copy", *recipe, f"resume={run.last}").output, run.output)


def test_the_clock_saves_a_run(train, tmp_path, slow_clock):
    with mock.patch("torch.save", side_effect=torch.save) as save:
        train(tmp_path, "train.save_every_minutes=0.5", "train.eval_every_steps=100")
    assert {call.args[0]["step"] for call in save.call_args_list} == {3, 6, 9, 10}


def test_ctrl_c_during_evaluation_does_not_wait_for_it(train, unbroken, tmp_path, messages):
    press = before_call("fpn_det.training.validation:evaluate_split", 1, lambda: signal.raise_signal(signal.SIGINT))
    with press, pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    assert load(tmp_path / "last.pt")["step"] == 4
    assert "Stopped at step 4" in messages.text
    assert not any("AP" in row for row in rows(tmp_path))
    assert_same_run(train(tmp_path).output, unbroken)


def test_init_starts_a_new_run_from_the_weights(train, unbroken, tmp_path, messages):
    source, still = load(unbroken / "last.pt")["model"], ("train.max_steps=1", "train.optim.lr=1e-30")
    same = load(train(tmp_path / "same", f"init={unbroken / 'last.pt'}", *still).last)
    assert same["step"] == 1
    for name in "rpn.head.conv.weight", "roi_head.head.classes.weight":
        torch.testing.assert_close(same["model"][name], source[name], rtol=0, atol=1e-9)

    name = load(unbroken / "last.pt")["classes"]["names"][0]
    other = train(tmp_path / "other", f"init={unbroken / 'last.pt'}", *still, f"data.rename={{{name}: new}}")
    weights = load(other.last)["model"]
    torch.testing.assert_close(weights["roi_head.head.fc2.weight"], source["roi_head.head.fc2.weight"])
    assert not torch.allclose(weights["roi_head.head.classes.weight"], source["roi_head.head.classes.weight"])
    assert "other classes" in messages.text

    with pytest.raises(UserError, match=r"model.neck.channels was 8 and is now 16"):
        train(tmp_path / "wider", f"init={unbroken / 'last.pt'}", "model.neck.channels=16")


def test_the_caps_follow_crowded_data(train, shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "crowded")
    path = root / "annotations" / "instances_train.json"
    document = json.loads(path.read_text())
    boxes = [[2 + 9 * (i % 15), 2 + 9 * (i // 15), 8, 8] for i in range(150)]
    document["annotations"] += [
        {"id": 1000 + i, "image_id": 1, "category_id": 1, "bbox": b} for i, b in enumerate(boxes)
    ]
    path.write_text(json.dumps(document))
    run = train(tmp_path / "run", f"data.root={root}", "train.max_steps=1")
    assert load(run.last)["architecture"]["detect"]["max_detections"] == 300
    assert yaml.safe_load((run.output / "config.yaml").read_text())["model"]["detect"]["max_detections"] == 300


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "last.pt"])
def test_a_users_file_in_the_folder_is_not_overwritten(train, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="another `output`"):
        train(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_target_in_a_checkpoints_settings_is_never_called(unbroken, tmp_path):
    content = load(unbroken / "last.pt")
    content["settings"]["train"]["augment"] = [{"_target_": "os.mkdir", "path": str(tmp_path / "ran")}]
    torch.save(content, tmp_path / "sent.pt")
    assert fpn_det.evaluate(tmp_path / "sent.pt", [f"output={tmp_path / 'scores'}"])["images"] == 3
    with pytest.raises(UserError, match="has no `name`"):
        fpn_det.train(None, [f"resume={tmp_path / 'sent.pt'}", f"output={tmp_path / 'run'}"])
    assert not (tmp_path / "ran").exists()


def test_a_made_validation_split_is_saved_with_the_run(train, tmp_path):
    root = write_shapes(tmp_path / "data", {"train": 10})
    run = train(tmp_path / "run", f"data.root={root}", "train.max_steps=1")
    listed = (run.output / "val_images.txt").read_text().splitlines()
    assert len(listed) == len(load(run.best)["held_out"]) == run.metrics["images"] > 0
    assert all(Path(line).is_file() for line in listed)


def test_first_weights_are_never_scored_on_images_that_they_learned(train, tmp_path):
    data = f"data.root={write_shapes(tmp_path / 'data', {'train': 20})}"
    first, fresh = (train(tmp_path / f"{seed}", data, f"seed={seed}", "train.max_steps=1").last for seed in (0, 1))
    assert load(fresh)["held_out"] == load(first)["held_out"]
    more = ["data.val_fraction=0.6", f"init={first}"]
    for steps in 1, 2:  # it starts, and then continues
        second = train(tmp_path / "second", data, *more, f"train.max_steps={steps}").last
        assert load(second)["held_out"] == load(first)["held_out"]

    torch.save(load(first) | {"held_out": ["of other data"], "seen": None}, tmp_path / "foreign.pt")
    third = train(tmp_path / "third", data, f"init={tmp_path / 'foreign.pt'}", "train.max_steps=1").last
    assert load(third)["held_out"] == load(fresh)["held_out"]


def test_a_class_that_joins_is_validated_and_numbered_last_and_check_agrees(train, tmp_path):
    def add(name, count):
        images = {f"{name}{n}": [(name, 8, 8, 40, 40)] for n in range(count)}
        write_xmls(tmp_path / "data", images)
        write_images(tmp_path / "data", images)

    data = f"data.root={tmp_path / 'data'}"
    add("raccoon", 15)
    first = train(tmp_path / "first", data, "data.val_fraction=0.5", "train.max_steps=1")
    add("kangaroo", 30)
    for steps in 1, 2:  # it starts, and then continues
        second = train(tmp_path / "second", data, f"init={first.last}", f"train.max_steps={steps}")
        assert load(second.last)["classes"] == {"names": ["raccoon", "kangaroo"], "ids": [1, 2]}
    assert [path for path in listed(second) if "raccoon" in Path(path).name] == listed(first)
    assert len(listed(second)) > len(listed(first))
    report = fpn_det.api.check("laptop", [data, f"init={first.last}", f"output={tmp_path / 'check'}"]).as_json()
    assert (report["classes"], report["val_images"]) == (["raccoon", "kangaroo"], listed(second))
    assert fpn_det.evaluate(second.best, [f"output={tmp_path / 'eval'}"])["images"] == len(listed(second))


def test_a_run_continues_on_the_split_that_it_stored(train, tmp_path):
    data = f"data.root={write_shapes(tmp_path / 'data', {'train': 10})}"
    usual = train(tmp_path / "usual", data, "train.max_steps=1").last
    with mock.patch("fpn_det.data.split.splits.hold_out", lambda draft, *_: np.arange(len(draft.entries)) >= 6):
        last = train(tmp_path / "run", data, "train.max_steps=1").last
    stored = load(last)
    del stored["seen"]  # as release 0.1.0 wrote it
    torch.save(stored, last)
    continued = load(train(tmp_path / "run", data, "train.max_steps=2").last)
    assert continued["step"] == 2
    assert continued["held_out"] == stored["held_out"] != load(usual)["held_out"]


def test_twins_are_counted_beside_the_score(train, tmp_path):
    root = write_shapes(tmp_path / "data", {"train": 4, "val": 3})
    document = json.loads((root / "annotations/instances_val.json").read_text())
    mirrored = cv2.imread(str(root / "train/0002.jpg"))[:, ::-1]
    size = document["images"][0]["width"], document["images"][0]["height"]
    cv2.imwrite(str(root / "val/0001.jpg"), cv2.resize(mirrored, size, interpolation=cv2.INTER_AREA))
    run = train(tmp_path / "run", f"data.root={root}", "train.max_steps=1")
    before, _, after = (run.output / "log.txt").read_text().partition("Best:")
    assert "0001.jpg: this val image looks the same as the train image" in before
    assert "1 of the 3 val images have a duplicate" in after
    assert fpn_det.evaluate(run.last, [f"output={tmp_path / 'eval'}"])["unseen"]["images"] == 2
    assert set(load(run.last)["seen"]["trained"]) == {"digests", "sources"}  # nothing that shows an image


def test_no_verdict_is_given_on_images_that_either_model_trained_on(train, tmp_path, capsys):
    root = write_shapes(tmp_path / "data", {"train": 30})
    few, many = (
        train(tmp_path / str(share), f"data.root={root}", "train.max_steps=1", f"data.val_fraction={share}")
        for share in (0.05, 0.7)
    )
    fpn_det.evaluate(many.last, [f"eval.compare={few.last}", f"output={tmp_path / 'eval'}"])
    comparison = json.loads((tmp_path / "eval/report.json").read_text())["comparison"]
    assert comparison["left_out"] == len(set(listed(many)) - set(listed(few))) > 10
    assert "too few labelled images to tell which detector is better" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_two_thousand_steps(train, tmp_path):
    update, calls, megabytes = TrainStep._update, count(1), []

    def measured(*args):
        if next(calls) % 250 == 0:
            workers = [worker.pid for worker in multiprocessing.active_children()]
            pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in ("self", *workers)]
            megabytes.append([number * os.sysconf("SC_PAGE_SIZE") >> 20 for number in pages])
        return update(*args)

    recipe = "train.max_steps=2000", "train.eval_every_steps=200", "train.log_every_steps=20", "data.workers=2"
    with mock.patch.object(TrainStep, "_update", measured):
        train(tmp_path, *recipe)
    print(megabytes)
    assert len(megabytes[-1]) == 3
    assert all(late - early < 20 for early, late in zip(megabytes[1], megabytes[-1], strict=True))
