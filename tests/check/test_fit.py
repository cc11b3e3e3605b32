import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fpn_det.check.fit import best_anchor_iou
from fpn_det.models.build import build_anchors
from fpn_det.ops.boxes import pairwise_iou
from fpn_det.ops.resize import padded_shape
from fpn_det.schema.model import AnchorSettings


@settings(max_examples=20)
@given(st.integers(32, 200), st.integers(32, 200), st.sampled_from([4, 16, 32]), st.integers(0, 1000))
def test_the_nearest_anchors_give_the_best_iou_of_all_the_models_anchors(height, width, finest, seed):
    anchors = AnchorSettings([[finest * 2**level, finest * 2**level * 1.3] for level in range(5)], [0.3, 1, 2])
    corners = np.random.default_rng(seed).beta(0.5, 0.5, (30, 2, 2)) * [width, height]
    boxes = np.sort(corners, axis=1).reshape(-1, 4).astype(np.float32)
    every_anchor = torch.cat(build_anchors(anchors)(padded_shape(height, width)))
    expected = pairwise_iou(torch.from_numpy(boxes), every_anchor).amax(1)
    np.testing.assert_allclose(best_anchor_iou(boxes, np.tile([height, width], (30, 1)), anchors), expected, atol=1e-5)
