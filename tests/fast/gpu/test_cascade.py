"""A cascade on the kernels."""

import pytest
import torch
from torch.testing import assert_close

from fpn_det.fast.gpu.capture import obstacle
from tests.fast.gpu.devices import DEVICE, slow_in_interpreter
from tests.fast.gpu.recording import Tape
from tests.fast.gpu.test_models import assert_same_step
from tests.fast.gpu.tiny import tiny_batch, tiny_settings
from tests.models.small import lively_model


@pytest.mark.parametrize("ious", [slow_in_interpreter([0.5, 0.6])])
def test_it_has_the_plain_results_and_never_waits_for_the_host(ious):
    settings = tiny_settings("mask_rcnn")
    settings.roi.cascade_ious = ious
    plain = lively_model(settings, torch.float32).to(DEVICE)
    batch = tiny_batch([3])
    fast = assert_same_step(plain, batch)
    assert obstacle(fast) is None
    step = Tape()
    step.record(lambda: sum(fast(batch).values()).backward())
    assert_close(fast.eval().detect(batch.images), plain.eval().detect(batch.images), rtol=1e-3, atol=1e-4)
    inference = Tape()
    inference.record(lambda: fast.detect(batch.images))
    assert step.host_calls() == inference.host_calls() == []
