import pytest
import torch

from fpn_det.fast.gpu.kernels import GpuKernels
from fpn_det.models.losses import FocalLoss, without_unlabelled
from tests.fast.gpu.devices import DEVICE, PRECISIONS


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("gamma", [0, 2])
def test_the_focal_kernel_leaves_out_an_unlabelled_class(dtype, gamma):
    logits = torch.zeros(1, 2, 2, device=DEVICE, dtype=dtype, requires_grad=True)
    labels = torch.tensor([[0, -1]], device=DEVICE)
    masked = without_unlabelled(logits, labels >= 0, torch.tensor([[True, False]], device=DEVICE))
    total = GpuKernels().focal_loss(FocalLoss(0.25, gamma), masked, labels, torch.ones(1, 2, device=DEVICE))
    assert total.item() == pytest.approx((0.25 + 2 * 0.75) * 0.5**gamma * 0.693147, rel=1e-5)
    total.backward()
    assert logits.grad.sign().tolist() == [[[-1, 1], [0, 1]]]
