import numpy as np
import pytest
import torch

from fpn_det.evaluation.analysis.tracing import SUPPRESSED, NMSCall
from fpn_det.ops.nms import NMS


@pytest.mark.parametrize("seed", range(8))
def test_a_fitting_box_has_the_place_that_an_nms_without_a_cap_gives_it(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 60, (400, 2))
    boxes = torch.tensor(np.c_[corners, corners + rng.uniform(15, 30, (400, 2))]).float()
    scores = torch.tensor(rng.random(400).round(2)).float()  # with ties
    groups = torch.tensor(rng.integers(3, size=400))
    nms = NMS(0.6)
    ranked, is_kept = nms(boxes[None], scores[None], groups[None], torch.ones(1, 400, dtype=torch.bool), 400)
    uncapped = ranked[is_kept]
    wanted = np.full(400, SUPPRESSED)
    wanted[uncapped] = np.arange(len(uncapped))

    call = NMSCall(nms, boxes, scores, groups, 20, uncapped[:20])
    pairs, places = call.fitting(boxes[:3].double().numpy(), groups[:3].numpy() if seed % 2 else None)

    assert (places >= 20).any() and (places == SUPPRESSED).any()
    assert places.tolist() == wanted[pairs.found].tolist()
