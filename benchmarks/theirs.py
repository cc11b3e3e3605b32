"""torchvision's side of each row, written as its users would, with pycocotools for the scores.

It gets a fused optimiser. On a GPU, and in the tuned rows, it also gets channels-last and autocast.
"""

import pickle
import sys
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.data import DataLoader
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.ops import box_convert
from torchvision.transforms import v2

import fpn_det
from benchmarks.peer import build_peer, first_label
from benchmarks.workload import Turn, Workload, run_python
from fpn_det.data.load.sampler import Sampler
from fpn_det.fast.memory import keep_freed_memory

TO_FLOAT = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def step(work: Workload) -> Turn:
    model = _load(work)
    batches = list(_loader(work, "train"))
    optimizer = _optimizer(work, model)
    return lambda: _train(work, model, optimizer, batches * work.row.rounds)


def predict(work: Workload) -> Turn:
    model = _load(work)
    images = [np.array(Image.open(path)) for path in work.images("train")]
    batch = work.row.batch
    starts = [*range(0, len(images), batch)] * work.row.rounds
    return lambda: [_detect(work, model, images[start : start + batch]) for start in starts]


def loader(work: Workload) -> Turn:
    transform = _load(work).transform
    batches = _loader(work, "train")

    def turn() -> None:
        for batch in chain(*[batches] * work.row.rounds):
            transform(*_move(work, *batch))

    return turn


def evaluate(work: Workload) -> Turn:
    return lambda: _evaluate(work, _load(work))


report = evaluate  # it has none to write


def folder(work: Workload) -> Turn:
    """The one row that is not torchvision's: our own model, already loaded, on images that are already decoded."""
    from fpn_det.data.images import read_image

    keep_freed_memory()
    detector = fpn_det.load(work.folder / "ours.pt", work.device)
    images = [read_image(path) for path in work.images("train")]
    return lambda: detector(images)


def onnx(work: Workload) -> Turn:
    """Exported as torchvision's manual says, for one image size, and run on OpenVINO."""
    from fpn_det.inference.runtimes.exported import import_extra

    images = [np.array(Image.open(path)) for path in work.images("train")]
    file = work.folder / "theirs.onnx"
    torch.onnx.export(_load(work).cpu().eval(), ([TO_FLOAT(images[0])],), file, opset_version=11, dynamo=False)
    precision = {"INFERENCE_PRECISION_HINT": work.row.precisions[1]}
    compiled = import_extra("openvino").Core().compile_model(file, "CPU", precision)
    return lambda: [compiled(np.divide(image.transpose(2, 0, 1), 255, dtype=np.float32, order="C")) for image in images]


def score(work: Workload) -> Turn:
    return lambda: _score(work, str(work.folder / "results.json"))


def start(work: Workload) -> Turn:
    """This module, run as a program, does the work of `start`, `epoch` and `run`."""
    (file := work.folder / "workload.pickle").write_bytes(pickle.dumps(work))
    return lambda: run_python("-m", __name__, file)


epoch = run = start


def _main(work: Workload) -> None:
    model = _load(work)
    if work.row.task == "start":
        _detect(work, model, [Image.open(work.images("train")[0])])
        return
    optimizer = _optimizer(work, model)
    batches = _loader(work, "train")
    for _ in range(round(work.settings.train.epochs or 1) if work.row.task == "run" else 1):
        _train(work, model, optimizer, batches)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, work.folder / "trained.pth")
    _evaluate(work, model)


def _load(work: Workload) -> Any:
    model = build_peer(work.settings.model, work.settings.input, work.classes)
    model.load_state_dict(torch.load(work.folder / "theirs.pth", weights_only=True))
    model.eval()
    if work.row.tuned:
        keep_freed_memory()
    elif work.device == "cpu":
        return model
    return model.to(work.device, memory_format=torch.channels_last)


def _autocast(work: Workload, on_gpu: torch.dtype) -> torch.autocast:
    if work.device == "cpu":
        return torch.autocast("cpu", torch.bfloat16, enabled=work.row.tuned == "bfloat16")
    return torch.autocast("cuda", on_gpu)


def _optimizer(work: Workload, model: Any) -> torch.optim.Optimizer:
    optim = work.settings.train.optim
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if optim.name == "adamw":
        return torch.optim.AdamW(weights, optim.lr, weight_decay=optim.weight_decay, fused=True)
    return torch.optim.SGD(weights, optim.lr, optim.momentum, weight_decay=optim.weight_decay, fused=True)


def _loader(work: Workload, split: str) -> DataLoader[Any]:
    transforms = v2.Compose([v2.RandomHorizontalFlip(), v2.ToImage()]) if split == "train" else v2.ToImage()
    dataset = CocoDetection(work.folder / split, str(work.annotations(split)), transforms=transforms)
    sizes = np.array([[image["height"], image["width"]] for image in dataset.coco.loadImgs(dataset.ids)])
    # Batches of like shape, as its reference script makes them.
    grouped = work.row.task == "run" and split == "train"
    batches = Sampler(sizes, work.row.batch, 0).epoch(0).tolist() if grouped else None
    workers = work.settings.data.workers or 0
    return DataLoader(
        wrap_dataset_for_transforms_v2(dataset, {"image_id", *_target_keys(work)}),
        1 if batches else work.row.batch,
        batch_sampler=batches,
        collate_fn=_collate,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=work.device != "cpu",
    )


def _target_keys(work: Workload) -> list[str]:
    return ["boxes", "labels", "masks"] if work.settings.model.has_masks else ["boxes", "labels"]


def _id_offset(work: Workload) -> int:
    """The category id of the model's label 0."""
    return 1 - first_label(work.settings.model)


def _collate(samples: list[Any]) -> list[Any]:
    return list(zip(*samples, strict=True))


def _move(work: Workload, images: Any, targets: Any) -> tuple[Any, Any]:
    moved = [{key: target[key].to(work.device, non_blocking=True) for key in _target_keys(work)} for target in targets]
    for target in moved:
        target["labels"] = target["labels"] - _id_offset(work)
    return [_to_input(work, image) for image in images], moved


def _to_input(work: Workload, image: Any) -> Any:
    return v2.functional.to_image(image).as_subclass(torch.Tensor).to(work.device, non_blocking=True) / 255


def _train(work: Workload, model: Any, optimizer: torch.optim.Optimizer, batches: Iterable[Any]) -> None:
    model.train()
    for batch in batches:
        with _autocast(work, torch.bfloat16):
            losses = model(*_move(work, *batch))
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.inference_mode()
def _detect(work: Workload, model: Any, images: Any) -> list[dict[str, Any]]:
    with _autocast(work, torch.float16):
        found = model([_to_input(work, image) for image in images])
    return [{key: value.cpu() for key, value in image.items()} for image in found]


def _evaluate(work: Workload, model: Any) -> None:
    results = []
    model.eval()
    for images, targets in _loader(work, "val"):
        for found, target in zip(_detect(work, model, images), targets, strict=True):
            boxes = box_convert(found["boxes"].float(), "xyxy", "xywh")
            columns = boxes, found["scores"], found["labels"] + _id_offset(work)
            for box, score, label in zip(*(column.tolist() for column in columns), strict=True):
                results.append({"image_id": target["image_id"], "bbox": box, "score": score, "category_id": label})
    if results:  # pycocotools fails on none
        _score(work, results)


def _score(work: Workload, results: Any) -> None:
    truth = COCO(work.annotations("val"))
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()


if __name__ == "__main__":
    _main(pickle.loads(Path(sys.argv[1]).read_bytes()))
