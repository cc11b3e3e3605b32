import json
import threading
from unittest import mock

import pytest

import fpn_det
from fpn_det.schema import Settings
from fpn_det.training.loggers import registry, tracker
from fpn_det.training.loggers.mlflow import MLflowTracker
from tests.runs.harness import assert_same_run, load, rows


@pytest.fixture
def mlflow_history(tmp_path, monkeypatch):
    """Reads the one run in a local store."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)

    def history(tag):
        from mlflow import MlflowClient

        client = MlflowClient()
        [run] = client.search_runs([client.get_experiment_by_name("fpn_det").experiment_id])
        return run, [(metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, tag)]

    return history


def losses(folder):
    return [(row["step"], row["loss"]) for row in rows(folder) if "loss" in row]


@pytest.mark.parametrize("stops_on", ["loss", "AP"])
def test_callbacks_get_every_row_and_one_that_raises_loses_no_step(arguments, unbroken, tmp_path, stops_on):
    seen = []

    def prune(row):
        if row["step"] >= 3 and stops_on in row:
            raise StopIteration("pruned")
        row.clear()

    preset, *overrides = arguments(tmp_path)
    with pytest.raises(StopIteration, match="pruned"):
        fpn_det.train(preset, overrides, callbacks=[seen.append, prune])
    assert load(tmp_path / "last.pt")["step"] == seen[-1]["step"]
    fpn_det.train(preset, overrides, callbacks=[seen.append])
    assert seen == list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert_same_run(tmp_path, unbroken)


def test_a_resumed_run_continues_its_mlflow_run_without_repeats(train, tmp_path, mlflow_history, unbroken):
    folder = tmp_path / "run"
    train(folder, "train.trackers=[mlflow]", stop_at=7)
    assert mlflow_history("loss/loss")[0].info.status == "KILLED"
    (folder / "last.pt").unlink()  # back to step 4, as after a kill, while the tracker has step 6
    train(folder, "train.trackers=[mlflow]")
    run, history = mlflow_history("loss/loss")
    assert history == losses(unbroken)
    assert (run.info.status, run.data.params["train.max_steps"]) == ("FINISHED", "10")
    assert [step for step, _ in mlflow_history("val/AP")[1]] == [4, 8, 10]


def test_a_tracker_that_fails_costs_no_step_and_catches_up(train, tmp_path, mlflow_history, unbroken, messages):
    folder = tmp_path / "run"
    with mock.patch.object(MLflowTracker, "send", side_effect=ConnectionError("gone")):
        train(folder, "train.trackers=[mlflow]", stop_at=7)
    assert load(folder / "last.pt")["step"] == 7
    assert "mlflow failed" in messages.text
    train(folder, "train.trackers=[mlflow]")
    assert mlflow_history("loss/loss")[1] == losses(unbroken)


def test_a_tracker_that_failed_is_still_told_that_the_run_has_ended(messages):
    broken = tracker.Tracker("id", Settings())
    broken.name = "broken"
    broken.open, broken.send, broken.finish = lambda: 0, mock.Mock(side_effect=ConnectionError), mock.Mock()
    broken.start([])
    broken.log({"step": 1}), broken.log({"step": 2})
    broken.close(finished=True)
    assert broken.send.call_count == 1
    broken.finish.assert_called_once_with(False)


def test_a_tracker_that_hangs_does_not_hold_up_the_run(messages):
    answer = threading.Event()

    class Silent(tracker.Tracker):
        name = "silent"

        def open(self):
            return 0

        def send(self, index, row):
            answer.wait()

        def finish(self, finished):
            pass

    silent = Silent("id", Settings())
    silent.start([])
    silent.log({"step": 1})
    with mock.patch.object(tracker, "SECONDS_TO_CLOSE", 0):
        silent.close(True)
    answer.set()
    assert "silent is not responding" in messages.text


def test_wandb_gets_the_whole_run_under_one_id(train, tmp_path, monkeypatch, unbroken, messages):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    import wandb

    assert not wandb.env.error_reporting_enabled()
    try:
        train(tmp_path / "run", "train.trackers=[wandb]", stop_at=5)
        with mock.patch.object(wandb.Run, "log", autospec=True, side_effect=wandb.Run.log) as log:
            train(tmp_path / "run", "train.trackers=[wandb]")
    finally:
        wandb.teardown()
    assert "wandb failed" not in messages.text
    run_id = load(tmp_path / "run/last.pt")["training"]["state"]["id"]
    assert {path.name for path in tmp_path.glob("wandb/offline-*/*.wandb")} == {f"run-{run_id}.wandb"}
    sent = [call.args[1] for call in log.call_args_list]
    assert [(row["step"], row["loss/loss"]) for row in sent if "loss/loss" in row] == losses(unbroken)


def test_a_tracker_that_is_not_installed_is_named_first(train, tmp_path):
    with (
        mock.patch.object(registry, "find_spec", return_value=None),
        pytest.raises(fpn_det.UserError, match=r"pip install '\.\[wandb\]'"),
    ):
        train(tmp_path / "run", "train.trackers=[wandb]")
    assert not (tmp_path / "run").exists()
