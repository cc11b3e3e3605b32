"""Swap the fast kernels into a plain model."""

from typing import TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Make the model faster in place. Its parameters and its state dict stay as they are."""
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
