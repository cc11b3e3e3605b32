"""The step as a graph. Without a GPU, a tape of the calls stands in for CUDA's."""

import weakref

import pytest
import torch
from torch.testing import assert_close

from benchmarks.counts import pretending
from fpn_det.fast import derived
from fpn_det.fast.accelerate import accelerate
from fpn_det.fast.gpu import graphs
from fpn_det.fast.gpu.capture import obstacle
from fpn_det.inference.runtimes import gpu_pass as passes
from fpn_det.models.build import build_model
from fpn_det.training import gradients
from tests.fast.gpu.devices import DEVICE, needs_gpu, slow_in_interpreter
from tests.fast.gpu.recording import Tape
from tests.fast.gpu.tiny import new_step, tiny_batch, tiny_model, tiny_settings

RECIPES = [("faster_rcnn", "muon", "float16"), ("mask_rcnn", "sgd", "float32"), ("retinanet", "adamw", "float32")]


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_other_batches_and_rates_make_the_same_calls_and_none_involves_the_host(recipe):
    step, outlines = new_step(*recipe), []
    step([tiny_batch([2])])
    for counts, seed, rate in ([3], 1, 1.0), ([0], 2, 0.5):
        tapes = []

        def taped(work, *inputs, tapes=tapes):
            tapes.append(Tape())
            return tapes[-1].record(lambda: work(*inputs))

        step.pass_graphs = step.update_graph = taped
        step([tiny_batch(counts, seed)], rate)
        assert [tape.host_calls() for tape in tapes] == [[], []]
        outlines.append([tape.outline() for tape in tapes])
    assert len(outlines[0][0]) > 300
    assert outlines[0] == outlines[1]


def test_convnext_with_stochastic_depth_can_be_captured():
    settings = tiny_settings("faster_rcnn")
    settings.backbone.name = "convnext_atto"
    settings.backbone.drop_path = 0.5
    model = accelerate(build_model(settings, 4)).to(DEVICE)
    assert obstacle(model) is None
    tapes = [Tape(), Tape()]
    with pretending():  # the interpreter would take minutes
        model(tiny_batch([2]))
        for seed, tape in enumerate(tapes):
            batch = tiny_batch([2], seed)
            tape.record(lambda batch=batch: model(batch))
    assert not tapes[0].host_calls()
    assert tapes[0].outline() == tapes[1].outline()


def test_the_tape_notices_a_step_that_waits_for_the_host():
    tape, model, batch = Tape(), tiny_model("mask_rcnn"), tiny_batch()
    tape.record(lambda: model(batch))
    assert {"nonzero", "index"} <= set(tape.host_calls())


@pytest.mark.parametrize("recipe", [slow_in_interpreter(RECIPES[0]), *RECIPES[1:]], ids=str)
def test_replays_give_the_bits_of_ordinary_calls(recipe, capturing):
    """With two passes a step, two shapes, a rate that changes and, in float16, a scale that starts too high."""
    captured, ordinary = new_step(*recipe, 2), new_step(*recipe, 2)
    ordinary.pass_graphs.enabled = ordinary.update_graph.enabled = False
    start = ordinary.inference_weights()["neck.outputs.0.weight"].clone()
    for step in captured, ordinary:
        if step.scaler:
            step.scaler.scale.fill_(2.0**9)
    for number in range(4):
        batches = [tiny_batch([number], number, 30), tiny_batch([2], number, 60 if number % 3 else 30)]
        for step in captured, ordinary:
            if step.scaler and number > 1:
                step.scaler.scale.mul_(2.0**30 if number == 2 else 2.0**-30)
        reports = [step(batches, 1 / (number + 1)) for step in (captured, ordinary)]
        assert_close(*reports, rtol=0, atol=0)
        assert (reports[0]["gradient_norm"] == 0) == (captured.scaler is not None and number == 2)
    assert [len(captured.pass_graphs.graphs), len(captured.update_graph.graphs)] == [2, 1]
    assert_close(captured.inference_weights(), ordinary.inference_weights(), rtol=0, atol=0)
    assert_close(captured.state_dict(), ordinary.state_dict(), rtol=0, atol=0)
    assert not torch.equal(start, captured.inference_weights()["neck.outputs.0.weight"])


@needs_gpu
def test_nccl_sums_beside_the_graphs(monkeypatch):
    """In a group of one, which leaves the gradients as they are. tests/fast/gpu/test_runs.py has two processes."""
    alone = new_step("retinanet", "sgd", "float32")
    monkeypatch.setattr(gradients, "world_size", lambda: 2)
    monkeypatch.setattr(gradients, "BUCKET_BYTES", 2**14)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        grouped = new_step("retinanet", "sgd", "float32")
        for seed in range(4):
            assert_close(grouped([tiny_batch([2], seed)]), alone([tiny_batch([2], seed)]), rtol=0, atol=0)
    finally:
        torch.distributed.destroy_process_group()
    assert grouped.pass_graphs.graphs and len(grouped.gradients.complete) > 2


def test_only_shapes_that_recur_are_captured_and_only_so_many(capturing, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    doubling = graphs.Graphs(DEVICE, enabled=True)
    given = [torch.rand(length, device=DEVICE) for length in (1, 2, 3, 4, 3, 2, 3, 4, 4, 2)]
    assert_close([doubling(lambda x: 2 * x, x) for x in given], [2 * x for x in given])
    assert [key[0][0] for key in doubling.graphs] == [(3,), (2,)]


def detections(model, images):
    with torch.autocast(DEVICE.type, torch.float16):
        return model.detect(images)


@pytest.mark.parametrize("kind", [slow_in_interpreter("mask_rcnn"), "retinanet"])
def test_captured_detection_follows_its_images_and_any_change_to_the_model(kind, capturing):
    model, seen = accelerate(tiny_model(kind)).eval(), []
    detect = passes.GpuPass(model, DEVICE)
    detect.watch_model()

    def check(*seeds):
        for images in (tiny_batch([0], seed, 30).images for seed in seeds):
            found = detect.start(images)()[1]
            assert found.boxes.dtype == found.scores.dtype == torch.float32
            assert_close(found, detections(model, images), rtol=0, atol=0, check_device=False)

    check(0, 1, 2)
    assert len(detect.graphs.graphs) == 1
    filters = weakref.ref(derived._derived[model.neck.outputs[0]][1][torch.float16])
    model.pyramid(tiny_batch([0], 0, 30).images)  # with gradients, which drops what was derived
    assert filters() is not None
    check(1)
    model.load_state_dict({name: 1.02 * value for name, value in model.state_dict().items()})
    check(0, 1)
    model.neck.register_forward_hook(lambda *_: seen.append(True))
    check(0)
    assert len(seen) == 2
