"""How many images share a pass through a torch model."""

from pathlib import Path

import numpy as np
import pytest

from fpn_det.inference.loading import open_detector
from fpn_det.models.build import build_model
from fpn_det.records import Classes
from fpn_det.schema.input import InputSettings
from fpn_det.weights.checkpoint import Checkpoint
from tests.models.small import small_settings


@pytest.mark.parametrize(("count", "batches"), [(80, [3]), (1200, [1, 1, 1])])
def test_a_retinanet_with_many_classes_takes_fewer_images_at_once(count, batches, monkeypatch):
    monkeypatch.setattr("fpn_det.inference.runtimes.torch_network.CPU_BATCH_PIXELS", 3 * 64 * 64)
    settings, classes = small_settings("test_resnet", "retinanet"), range(count)
    weights = build_model(settings, count).state_dict()
    named = Classes(tuple(map(str, classes)), tuple(classes))
    detector, seen = open_detector(Checkpoint(Path(), weights, settings, InputSettings([64]), named), "cpu", False), []
    detector.model.neck.register_forward_hook(lambda _, given, maps: seen.append(len(maps[0])))
    detector([np.zeros((64, 64, 3), np.uint8)] * 3)
    assert seen == batches
