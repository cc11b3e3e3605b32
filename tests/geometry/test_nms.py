import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from fpn_det.geometry.nms import nms


@pytest.mark.parametrize("iou", [0, 0.3, 0.5, 0.7])
@pytest.mark.parametrize("count", [0, 40, 900])
def test_it_keeps_what_torchvision_keeps(count, iou):
    rng = np.random.default_rng(count)
    corners = rng.uniform(0, 200, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 60, (count, 2))])
    given = boxes, rng.random(count), rng.integers(2, size=count)
    assert nms(*given, iou).tolist() == batched_nms(*map(torch.from_numpy, given), iou).tolist()
