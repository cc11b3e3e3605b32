"""Two processes against one, in float64, where rounding cannot flip a ReLU and hide or fake a difference."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

from fpn_det.fast.accelerate import accelerate
from fpn_det.schema.training import OptimSettings, TrainSettings
from fpn_det.structures import map_tensors
from fpn_det.training.step import TrainStep
from tests.models.small import lively_model, random_batch, small_settings
from tests.runs.harness import PROCESSES

SEEDS = range(4)


def two_steps(seed, images):
    settings = small_settings("test_resnet")
    settings.backbone.norm, settings.backbone.frozen_stages, settings.neck.norm = "batch", 0, "batch"
    settings.rpn.samples, settings.roi.samples = 32, 16  # which every image can fill
    model, batch = accelerate(lively_model(settings)), random_batch(((64, 90), (50, 96)))
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1 + 0.3 * torch.randn_like(weight)
    step = TrainStep(model, TrainSettings(batch_size=2, optim=OptimSettings("sgd", 0.01, 2)), torch.device("cpu"))
    for number in range(2):
        step([map_tensors(lambda tensor: tensor[images], batch._replace(seeds=batch.seeds + 2 * seed + number))])
    return model.state_dict()


def one_of_two(rank, folder, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save([two_steps(seed, [rank]) for seed in SEEDS], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_make_the_update_of_one_on_every_seed(tmp_path):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
    both = [PROCESSES.Process(target=one_of_two, args=(rank, tmp_path, environment), daemon=True) for rank in range(2)]
    for process in both:
        process.start()
    alone = [two_steps(seed, [0, 1]) for seed in SEEDS]
    for rank, process in enumerate(both):
        process.join(120)
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone, rtol=1e-9, atol=1e-11)
