"""A classifier without its head, what a detector needs to know of it, and how that is found by running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fpn_det.errors import UserError, in_brief

STRIDES = (4, 8, 16, 32)  # of C2 to C5
TRIAL_SIZES = (32, 96), (160, 64)  # padded sides are multiples of 32


@dataclass
class Body:
    network: nn.Module  # gives a list of maps
    stages: list[int]  # the places in that list of the maps that the pyramid may read, finest first
    channels: list[int]  # of those maps
    weights: list[set[nn.Parameter]]  # of the stem and of C2 to C5; a set may repeat those before it
    last_stage: str | None = None  # the child that makes C5 from C4, where there is one
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # of the pixels that it was trained on, from 0 to 1
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    channels_last: bool = False  # the maps are [B, H, W, C]
    unnormalised: bool = False  # the maps are running sums, and each reader is expected to normalise them
    strides: tuple[int, ...] = STRIDES  # of those maps

    def depths(self) -> dict[str, int]:
        """For each weight, the first stage that uses it: 0 is the stem, and 1 to 4 are C2 to C5."""
        first = {weight: depth for depth, stage in reversed(list(enumerate(self.weights))) for weight in stage}
        return {name: first[weight] for name, weight in self.network.named_parameters() if weight in first}


def try_out(
    network: nn.Module,
    stages: Sequence[int],
    channels: Sequence[int],
    strides: Sequence[int],
    refusal: Callable[[str], UserError],
) -> tuple[list[Tensor], bool]:
    """Run the network on two small images. Returns the maps of the last, and whether their channels come last."""
    found, wanted = [], []
    network.eval()
    for height, width in TRIAL_SIZES:
        try:
            maps = network(torch.zeros(1, 3, height, width))
            found += [tuple(maps[stage].shape[1:]) for stage in stages]
        except UserError:
            raise
        except Exception as error:
            raise refusal(f"does not take images of any size ({in_brief(error)})") from error
        wanted += [(c, height // stride, width // stride) for c, stride in zip(channels, strides, strict=True)]
    network.train()
    if found not in (wanted, [(h, w, c) for c, h, w in wanted]):
        raise refusal(
            f"has maps that do not cover the image at strides {strides[0]} to {strides[-1]} with {list(channels)} "
            "channels, so anchors would be misplaced"
        )
    return maps, found != wanted


def weights_behind(result: Tensor) -> set[nn.Parameter]:
    """Read from autograd's graph, since a model need not list its layers in the order in which they run."""
    nodes: list[Any] = [result.grad_fn]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        nodes += (new := {earlier for earlier, _ in node.next_functions} - seen)
        seen |= new
    return {node.variable for node in nodes if hasattr(node, "variable")}


def freeze_unused(network: nn.Module, used: Sequence[set[nn.Parameter]]) -> None:
    """Several processes would wait for the gradient of a weight that no map depends on."""
    for unused in set(network.parameters()).difference(*used):
        unused.requires_grad_(False)
