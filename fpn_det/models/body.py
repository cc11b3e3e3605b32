"""A classifier without its head, and what a detector needs to know of it."""

from dataclasses import dataclass

from torch import nn

STRIDES = (4, 8, 16, 32)  # of C2 to C5


@dataclass
class Body:
    network: nn.Module  # gives a list of maps
    stages: list[int]  # the places of C2 to C5 in that list
    channels: list[int]
    weights: list[set[nn.Parameter]]  # of the stem and of each stage; a set may repeat those before it
    last_stage: str | None  # the child that makes C5 from C4, where there is one
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # of the pixels that it was trained on, from 0 to 1
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    channels_last: bool = False  # the maps are [B, H, W, C]
    unnormalised: bool = False  # the maps are running sums, and each reader is expected to normalise them
