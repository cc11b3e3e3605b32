import torch
from hypothesis import strategies as st

from fpn_det.structures import Targets

seeds = st.integers(0, 2**31)


def random_boxes(seed, *shape):
    """On whole pixels, so that IoUs tie and fall exactly on thresholds."""
    torch.manual_seed(seed)
    corners = torch.randint(60, (*shape, 2))
    return torch.cat([corners, corners + torch.randint(1, 40, (*shape, 2))], -1).float()


def random_targets(seed, *shape):
    return Targets(random_boxes(seed, *shape), torch.zeros(shape, dtype=torch.int64), torch.rand(shape) < 0.7)
