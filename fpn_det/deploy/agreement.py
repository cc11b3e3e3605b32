"""Check that a graph gives the checkpoint's detections, on test images that cover the ways tracing can go wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from fpn_det.data.generated import paint_scene
from fpn_det.inference.detector import Network, NetworkInput
from fpn_det.inference.instances import Instances
from fpn_det.inference.runtimes.torch_network import TorchNetwork
from fpn_det.schema.input import InputSettings
from fpn_det.weights.checkpoint import Checkpoint

PIXELS, SCORE, MASK = 0.5, 0.001, 0.01
NEAR_TIES = 0.02  # the share of detections that may differ: rounding decides between boxes of almost equal score
NO_FLOOR = -1.0

Probes = dict[str, NetworkInput]
Answers = dict[str, Instances]


def paint_probes(sizes: InputSettings) -> Probes:
    """Generate the test images. Some need enlarging and some shrinking. Only the blank one makes all scores tie."""
    rng = np.random.default_rng(0)
    side = sizes.inference_side

    def scenes(height: float, width: float, count: int = 1) -> NDArray[np.uint8]:
        tiles = [[cv2.resize(paint_scene(rng)[0], (256, 256)) for _ in range(count)] for _ in range(count)]
        picture = cv2.resize(np.vstack([np.hstack(row) for row in tiles]), (int(width), int(height)))
        return (picture + rng.normal(0, 8, picture.shape)).clip(0, 255).astype(np.uint8)

    images = {
        "portrait": scenes(1.5 * side + 5, 1.2 * side + 1),
        "landscape": scenes(0.6 * side + 3, 0.9 * side + 7),
        "tiny": scenes(13, 17),
        "narrow": scenes(23, sizes.max_side + 11),
        "crowded": scenes(side + 9, side + 9, count=6),
        "blank": np.full((side // 2, side // 2 + 1, 3), 255, np.uint8),
    }
    return {name: NetworkInput(image, side) for name, image in images.items()}


def ask(network: Network, probes: Probes) -> Answers:
    return dict(zip(probes, network.run(probes.values()), strict=True))


def ask_checkpoint(checkpoint: Checkpoint, probes: Probes) -> Answers:
    """The plain model's best detections however low they score, so that there is always something to compare."""
    model = checkpoint.model_settings
    eager = replace(checkpoint, model_settings=replace(model, detect=replace(model.detect, score_threshold=NO_FLOOR)))
    network = TorchNetwork.from_checkpoint(eager, "cpu", fast=False)
    with _FirstOfEquals():
        return ask(network, probes)


class _FirstOfEquals(TorchFunctionMode):
    """Of exactly equal values, torch's `topk` may take any, and ONNX's takes the first. Make torch do the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.topk or kwargs or len(args) != 2:
            return func(*args, **kwargs or {})
        values, count = args
        ordered, order = values.sort(descending=True, stable=True)
        return torch.return_types.topk((ordered[..., :count], order[..., :count]))


@dataclass(frozen=True)
class Agreement:
    compared: dict[str, int]  # for each image, the detections of both sides
    unmatched: dict[str, int]

    @property
    def holds(self) -> bool:
        return all(self.compared.values()) and sum(self.unmatched.values()) <= NEAR_TIES * sum(self.compared.values())

    def __str__(self) -> str:
        total = sum(self.compared.values())
        counts = [f"{name} {n}" for name, n in self.unmatched.items() if n]
        differing = f" (unmatched: {', '.join(counts)})" if counts else ""
        return f"{total - sum(self.unmatched.values()):,} of {total:,} detections match{differing}"


def compare(expected: Answers, found: Answers) -> Agreement:
    compared = {name: len(answer.scores) + len(found[name].scores) for name, answer in expected.items()}
    # Any place on a blank image is as good as another.
    unmatched = {name: count_unmatched(expected[name], found[name], anywhere=name == "blank") for name in expected}
    return Agreement(compared, unmatched)


def count_unmatched(first: Instances, second: Instances, anywhere: bool = False) -> int:
    """Count the detections on either side that have no match on the other."""

    def lonely(ours: Instances, theirs: Instances) -> Iterator[bool]:
        for row, (box, score, label) in enumerate(zip(ours.boxes, ours.scores, ours.labels, strict=True)):
            near = anywhere | (abs(theirs.boxes - box) <= PIXELS).all(1)
            twins = np.flatnonzero(near & (abs(theirs.scores - score) <= SCORE) & (theirs.labels == label)).tolist()
            if ours.maps is None or theirs.maps is None:
                yield not len(twins) or ours.maps is not theirs.maps
            else:
                yield not any(anywhere or abs(theirs.maps[twin] - ours.maps[row]).max() <= MASK for twin in twins)

    return sum(lonely(first, second)) + sum(lonely(second, first))


def is_part_above(floor: float, part: Answers, whole: Answers) -> bool:
    """Whether `part` is just what scores above `floor` in `whole`, in shape too where that is nothing."""
    above = {name: answer[answer.scores > np.float32(floor)] for name, answer in whole.items()}
    return all(
        part[name].boxes.shape == above[name].boxes.shape and not count_unmatched(part[name], above[name])
        for name in whole
    )
