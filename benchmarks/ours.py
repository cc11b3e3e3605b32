"""Our side of each row. A task sets itself up, and returns the work of one turn."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict

import torch
import yaml

import fpn_det
from benchmarks.rows import MODELS
from benchmarks.workload import Turn, Workload, run_python
from fpn_det.data.dataset import open_dataset
from fpn_det.data.images import read_image
from fpn_det.data.load.loader import TrainingData
from fpn_det.fast.memory import keep_freed_memory
from fpn_det.inference.detector import Detector
from fpn_det.inference.instances import Instances
from fpn_det.inference.loading import open_detector
from fpn_det.structures import Batch, to_device
from fpn_det.training.step import TrainStep
from fpn_det.weights.checkpoint import read_checkpoint


def step(work: Workload) -> Turn:
    """Forward, backward, optimiser and moving average on loaded batches, as `train` runs them."""
    keep_freed_memory()
    train = TrainStep(load(work).model, work.settings.train, torch.device(work.device))
    batches = loaded_batches(work)
    return lambda: [train(batch) for batch in batches * work.row.rounds]


def predict(work: Workload) -> Turn:
    detector = load(work)
    images = [read_image(path) for path in work.images("train")]
    batch = work.row.batch

    def detect(start: int) -> list[Instances]:
        results = detector(images[start : start + batch])
        for found in results:
            _ = found.masks  # they are pasted at first use, and torchvision pastes them always
        return results

    return lambda: list(map(detect, [*range(0, len(images), batch)] * work.row.rounds))


def loader(work: Workload) -> Turn:
    """From files to the normalised batch, as torchvision's loader and transform make it."""
    normalise = load(work).model.backbone.normalise
    data = _data(work)

    def turn() -> None:
        for batches in _epochs(work, data, work.row.rounds):
            for batch in batches:
                normalise(to_device(batch.images, torch.device(work.device)))

    keep_freed_memory()
    return turn


def evaluate(work: Workload, with_report: bool = False) -> Turn:
    """The whole `eval` command but for its imports."""
    keep_freed_memory()
    overrides = [f"data.root={work.folder}", f"output={work.folder / 'scores'}", f"device={work.device}"]
    return lambda: fpn_det.evaluate(work.folder / "ours.pt", [*overrides, f"eval.report={with_report}"])


def report(work: Workload) -> Turn:
    return evaluate(work, with_report=True)


def folder(work: Workload) -> Turn:
    """The whole `predict` command but for its imports: loading, reading the files, and writing the results."""
    keep_freed_memory()
    outputs = (work.folder / f"found{n}" for n in itertools.count())
    overrides = [f"device={work.device}"]
    model, source = work.folder / "ours.pt", work.folder / "train"
    return lambda: fpn_det.predict(model, source, [*overrides, "predict.pictures=false", f"output={next(outputs)}"])


def onnx(work: Workload) -> Turn:
    """The graph that `export` writes, as `load` runs it. The command's checks are left out of the set-up."""
    from fpn_det.commands.export import describe
    from fpn_det.deploy.graph import trace
    from fpn_det.deploy.quantisation import quantise

    checkpoint = read_checkpoint(work.folder / "ours.pt")
    images = [read_image(path) for path in work.images("train")]
    model = trace(checkpoint)
    model = quantise(model, images) if work.row.precisions[0] == "int8" else model
    detector = open_detector(describe(checkpoint, work.settings, work.folder / "ours.onnx", model.SerializeToString()))
    return lambda: detector(images)


def score(work: Workload) -> Turn:
    overrides = [f"data.root={work.annotations('val')}", f"output={work.folder / 'scores'}", "eval.report=false"]
    return lambda: fpn_det.evaluate(work.folder / "results.json", overrides)


def start(work: Workload) -> Turn:
    """A new process, up to its first detections."""
    program = "import sys, fpn_det; fpn_det.load(sys.argv[1], sys.argv[2])(sys.argv[3:])"
    return lambda: run_python("-c", program, work.folder / "ours.pt", work.device, work.images("train")[0])


def epoch(work: Workload) -> Turn:
    """The whole command: start-up, the data check, one epoch, one evaluation and the checkpoints."""
    config = work.folder / "config.yaml"
    runs = (work.folder / f"run{number}" for number in itertools.count())
    config.write_text(yaml.safe_dump(asdict(work.settings)))
    overrides = "train.epochs=1", f"train.eval_every_steps={work.row.count}", f"init={work.folder / 'ours.pt'}"
    return lambda: run_python("-m", "fpn_det", "train", config, *overrides, f"output={next(runs)}")


def run(work: Workload) -> Turn:
    """The whole command as a user types it, with the preset's own model, optimiser and evaluations."""
    preset = MODELS[work.row.model][0]
    runs = (work.folder / f"run{number}" for number in itertools.count())
    overrides = f"data.root={work.settings.data.root}", f"device={work.device}", *work.row.overrides
    return lambda: run_python("-m", "fpn_det", "train", preset, *overrides, f"output={next(runs)}")


def load(work: Workload) -> Detector:
    return fpn_det.load(work.folder / "ours.pt", work.device, precision=work.settings.inference_precision)


def _data(work: Workload) -> TrainingData:
    split = open_dataset(work.settings.data, ["train"], masks=work.settings.model.has_masks).splits["train"]
    return TrainingData(split, work.settings, torch.device(work.device))


def loaded_batches(work: Workload) -> list[list[Batch]]:
    return list(_epochs(work, _data(work), 1))


def _epochs(work: Workload, data: TrainingData, count: int) -> Iterator[list[Batch]]:
    """The workers stop with them, or they would work ahead during the other side's turn."""
    with closing(data.stream()) as stream:
        yield from itertools.islice(stream, count * work.row.count // work.row.batch)
