"""The benchmark runs, and its two sides do the same work. No timing is judged here."""

import importlib
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection import roi_heads

from benchmarks import counts, ours, race, theirs
from benchmarks.rows import BREADTH, COUNTED, HEADLINE, Row
from fpn_det.cli import main
from fpn_det.data.generated import write_shapes
from fpn_det.models import mask_rcnn

OFFLINE = "model.backbone.pretrained=false", "model.backbone.norm=frozen", "model.backbone.frozen_stages=2"
TINY = Row("predict", "laptop", (64, 96), batch=2, images=2, overrides=OFFLINE)


@pytest.mark.parametrize(
    ("model", "backbone"),
    [
        ("laptop", "resnet18"),
        ("retinanet_laptop", "resnet18"),
        ("mask_laptop", "resnet18"),
        ("laptop", "convnext_atto"),
    ],
)
def test_both_sides_find_the_same_objects(model, backbone, tmp_path):
    overrides = *OFFLINE, f"model.backbone.name={backbone}"
    work = race.prepare(replace(TINY, model=model, overrides=overrides), tmp_path, "cpu")
    [[found, _]], [[expected, _]] = ours.predict(work)(), theirs.predict(work)()
    assert len(found) == len(expected["scores"]) > 10
    assert_close(torch.from_numpy(found.scores), expected["scores"], rtol=0, atol=1e-4)
    if "masks" in expected:
        assert found.masks.shape == expected["masks"][:, 0].shape


@pytest.mark.parametrize(("tuned", "dtype"), [(None, torch.float32), ("bfloat16", torch.bfloat16)])
def test_the_tuned_peer_gets_autocast_channels_last_and_the_allocator(tuned, dtype, tmp_path, monkeypatch):
    work, seen, kept = race.prepare(replace(TINY, task="step", tuned=tuned), tmp_path, "cpu"), set(), []
    monkeypatch.setattr(theirs, "keep_freed_memory", lambda: kept.append(True))

    def note(layer, _, maps):
        if isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (7, 7):
            seen.add((maps.dtype, maps.is_contiguous(memory_format=torch.channels_last)))

    with torch.nn.modules.module.register_module_forward_hook(note):
        theirs.step(work)()
    assert seen == {(dtype, bool(tuned))}
    assert bool(kept) == bool(tuned)


def test_both_sides_learn_from_as_many_masks(tmp_path, monkeypatch):
    work, counts = race.prepare(replace(TINY, task="step", model="mask_laptop"), tmp_path, "cpu"), []
    for side, module, loss in (ours, mask_rcnn, "mask_loss"), (theirs, roi_heads, "maskrcnn_loss"):
        monkeypatch.setattr(module, loss, lambda logits, *_: counts.append(len(logits)) or logits.mean())
        side.step(work)()
    assert counts == [TINY.batch * work.settings.model.roi.samples / 4] * 2


@pytest.mark.parametrize("task", ["step", "loader", "evaluate", "report", "folder", "score"])
def test_both_sides_can_take_two_turns(task, tmp_path):
    work = race.prepare(replace(TINY, task=task), tmp_path, "cpu")
    for side in race.SIDES:
        turn = getattr(importlib.import_module(f"benchmarks.{side}"), task)(work)
        turn(), turn()
    assert (tmp_path / "scores/metrics.json").exists() == (task in ("evaluate", "report", "score"))
    assert (tmp_path / "scores/report.html").exists() == (task == "report")
    assert (tmp_path / "found1/predictions.json").exists() == (task == "folder")


@pytest.mark.long
def test_both_exported_files_find_the_same_boxes(tmp_path):
    work = race.prepare(replace(TINY, task="onnx"), tmp_path, "cpu")
    [found, _], [expected, _] = ours.onnx(work)(), theirs.onnx(work)()
    assert len(found) > 10
    assert found.scores == pytest.approx(expected[2], abs=1e-4)


@pytest.mark.long
def test_a_race_times_each_side_in_its_own_process():
    result = race.race(TINY, torch.device("cpu"), repeats=2)
    assert [len(seconds) for seconds in result.seconds.values()] == [2, 2]
    assert str(result).startswith("predict laptop 64x96")


def test_rows_are_chosen_by_their_words(capsys):
    assert len({row.name for row in HEADLINE + BREADTH}) == len(HEADLINE + BREADTH)
    assert main(["benchmark", "--list", "start"]) == 0
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        ["start", "resnet50"],
        ["start", "laptop"],
    ]
    assert main(["benchmark", "no-such-row"]) == 2


@pytest.mark.long
def test_a_whole_run_on_real_data_has_both_sides_train_and_score(tmp_path):
    data = write_shapes(tmp_path / "shapes", {"train": 3, "val": 1})
    overrides = *OFFLINE, "train.epochs=2", "input.short_sides=[64]", "train.batch_size=2"
    (folder := tmp_path / "work").mkdir()
    work = race.prepare_run(Row("run", "laptop", (64, 64), batch=2, overrides=overrides), folder, "cpu", data)
    ours.run(work)(), theirs._main(work)
    peer = torch.load(folder / "trained.pth")["optimizer"]["state"][0]["step"]
    assert torch.load(folder / "run0/last.pt")["step"] == peer == 4


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.long
@pytest.mark.parametrize("row", COUNTED, ids=lambda row: row.model)
def test_the_gpus_kernels_spare_two_thirds_of_the_bytes_outside_products(row):
    before, after = counts.count_step(row)
    assert 0 < after.elsewhere < before.elsewhere / 3


def test_calls_and_bytes_are_counted_by_their_kind():
    x, count = torch.ones(8, 8), counts.Count()
    with counts.Counting(count):
        (x @ x.T).relu_().flatten() + x[0, :1].expand(64)
    assert (count.calls, count.in_products, count.elsewhere) == (3, 3 * 256, 256 + 3 * 256)
