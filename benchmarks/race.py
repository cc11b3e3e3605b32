"""Set a row up, and let the two sides take turns."""

import json
import math
import multiprocessing
import platform
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torchvision

from benchmarks.peer import to_peer, with_peer_conventions
from benchmarks.rows import MODELS, Row
from benchmarks.side import serve
from benchmarks.workload import Workload
from fpn_det.config.settings import Overrides, compose
from fpn_det.data.dataset import open_dataset
from fpn_det.data.images import read_image
from fpn_det.models.build import build_model, with_detection_cap
from fpn_det.models.detector import PyramidDetector
from fpn_det.models.retinanet import RetinaNet
from fpn_det.ops.resize import stack_images
from fpn_det.records import Classes, detection_cap
from fpn_det.weights.checkpoint import Checkpoint
from fpn_det.weights.imagenet import load_imagenet_weights
from fpn_det.weights.importers.class_layers import ANCHOR_SCORES, SCORES

SIDES = "ours", "theirs"
VAL_SHARE = 8  # an epoch ends with one validation image for this many training images
GPU_WORKERS = 8
ANY_OVERLAP = 0.001  # as `positive_iou`, it gives the mask head its full share of RoIs from an untrained RPN
CANDIDATES = 2000  # pairs of anchor and class that pass a RetinaNet's score threshold
REST_SECONDS = 0.05  # OpenMP's threads spin for a moment after their work
EXIT_SECONDS = 10
LINE = "{:<58} {:>9} {:>11} {:>7} {:>10} {:>8} {:>8} {:>9}"
HEADING = LINE.format("", "fpn_det", "torchvision", "ratio", "range", "MB", "their MB", "images/s")


@dataclass
class Result:
    row: Row
    seconds: dict[str, list[float]] = field(default_factory=lambda: {side: [] for side in SIDES})
    peak_bytes: dict[str, int | None] = field(default_factory=dict)
    reserved_bytes: dict[str, int | None] = field(default_factory=dict)  # on a GPU, with what torch keeps cached

    def __str__(self) -> str:
        ours, theirs = (statistics.median(self.seconds[side]) for side in SIDES)
        ratios = [b / a for a, b in zip(*self.seconds.values(), strict=True)]
        times = f"{ours:.3f} s", f"{theirs:.3f} s", f"{theirs / ours:.2f}x", f"{min(ratios):.1f}-{max(ratios):.1f}"
        peaks = (peak >> 20 if peak else "" for peak in self.peak_bytes.values())
        pace = "" if self.row.task == "run" else f"{self.row.count * self.row.rounds / ours:.1f}"
        return LINE.format(self.row.name, *times, *peaks, pace)


def describe_machine(device: torch.device) -> str:
    processor = (
        f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    )
    name = processor if device.type == "cpu" else torch.cuda.get_device_name(device)
    return f"{name}; torch {torch.__version__}, torchvision {torchvision.__version__}"


def race(row: Row, device: torch.device, repeats: int, data: Path | None = None) -> Result:
    """A whole run, on `data`, has no warm-up."""
    context = multiprocessing.get_context("spawn")
    result = Result(row)
    with tempfile.TemporaryDirectory() as folder:
        work = prepare_run(row, Path(folder), str(device), data) if data else prepare(row, Path(folder), str(device))
        pipes = {}
        processes = []
        try:
            for side in SIDES:
                pipes[side], far_end = context.Pipe()
                processes.append(context.Process(target=serve, args=(side, work, far_end)))
                processes[-1].start()
                far_end.close()
            for side in SIDES:
                pipes[side].recv()  # it is set up
            for turn in range(0 if data else -1, repeats):  # turn -1 is the warm-up
                for side in SIDES:
                    pipes[side].send(True)
                    seconds, result.peak_bytes[side], result.reserved_bytes[side] = pipes[side].recv()
                    result.seconds[side] += [seconds] if turn >= 0 else []
                    time.sleep(REST_SECONDS)
            for pipe in pipes.values():
                pipe.send(False)  # one that is killed leaves its semaphores behind
            for process in processes:
                process.join(EXIT_SECONDS)
        except (EOFError, ConnectionError):
            raise RuntimeError(f"{row.name} failed:\n{(work.folder / f'{side}.log').read_text()[-3000:]}") from None
        finally:
            for process in processes:
                process.kill()
                process.join()
    return result


def prepare(row: Row, folder: Path, device: str) -> Workload:
    precision = row.tuned or ("float32" if device == "cpu" else None)  # the same as torchvision's
    overrides = [
        f"data.root={folder}",
        f"device={device}",
        f"data.workers={0 if device == 'cpu' else GPU_WORKERS}",
        f"input.short_sides=[{min(row.size)}]",
        f"input.max_side={max(row.size)}",
        f"train.batch_size={row.batch}",
        f"train.micro_batch={row.batch}",
        "train.optim.lr=1e-9",  # the two sides keep the same weights, and so the same proposals
        *(f"{key}={precision}" for key in ("train.precision", "inference_precision") if precision),
        *row.overrides,
    ]
    settings = compose(MODELS[row.model][0], Overrides.read(overrides))
    settings.model = with_peer_conventions(with_detection_cap(settings.model, detection_cap(row.objects)))
    if settings.train.optim.name == "muon":  # both sides need the same maths
        settings.train.optim.name = "adamw"
    if settings.model.has_masks:
        settings.model.roi.positive_iou = ANY_OVERLAP
    work = Workload(row, settings, folder, device, MODELS[row.model][1])
    if row.task in ("evaluate", "report", "score"):
        work.write_split("val", row.count)
    else:
        work.write_split("train", row.count)
        work.write_split("val", math.ceil(row.count / VAL_SHARE))
    if row.task != "score":
        # ImageNet weights, because a random ResNet has zero gradients that our backward pass would skip.
        torch.manual_seed(0)
        model = build_model(settings.model, work.classes)
        load_imagenet_weights(model.backbone, settings.model.backbone)
        _encourage(model, work)
        classes = Classes(tuple(map(str, range(work.classes))), tuple(range(1, work.classes + 1)))
        Checkpoint(folder / "ours.pt", model.state_dict(), settings.model, settings.input, classes).write()
        torch.save(to_peer(model.state_dict(), settings.model), folder / "theirs.pth")
    return work


def prepare_run(row: Row, folder: Path, device: str, data: Path) -> Workload:
    """The preset as it is, on real data, which torchvision's side reads from COCO files."""
    overrides = [f"data.root={json.dumps(str(data.resolve()))}", f"device={device}", *row.overrides]
    settings = compose(MODELS[row.model][0], Overrides.read(overrides))
    dataset = open_dataset(settings.data, ["train", "val"])
    settings.model = with_peer_conventions(settings.model)
    settings.data.workers = 0 if device == "cpu" else GPU_WORKERS
    settings.train.optim.name = "adamw"
    if device == "cpu":
        settings.train.precision = "float32"  # as on torchvision's side
    work = Workload(row, settings, folder, device, len(dataset.classes))
    for name in "train", "val":
        work.copy_split(name, dataset.splits[name])
    model = build_model(settings.model, work.classes)
    load_imagenet_weights(model.backbone, settings.model.backbone)
    torch.save(to_peer(model.state_dict(), settings.model), folder / "theirs.pth")
    return work


@torch.no_grad()
def _encourage(model: PyramidDetector, work: Workload) -> None:
    """Raise an untrained model's scores, so that there are detections to suppress and to score."""
    if isinstance(model, RetinaNet):
        images = stack_images([torch.from_numpy(read_image(work.images("val")[0]))])
        weakest = model.head(model.eval().pyramid(images)).logits.flatten().topk(CANDIDATES).values[-1]
        threshold = torch.tensor(work.settings.model.detect.score_threshold)
        model.get_parameter(f"{ANCHOR_SCORES}.bias").add_(threshold.logit() - weakest)
    else:  # five classes are likely
        model.get_parameter(f"{SCORES}.bias")[:5] += math.log(work.classes)
