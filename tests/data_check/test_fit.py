import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fpn_det.data_check.fit import best_anchors
from fpn_det.models.build import build_anchors
from fpn_det.ops.boxes import pairwise_iou
from fpn_det.ops.resize import padded_shape
from fpn_det.schema.anchors import AnchorSettings


@settings(max_examples=20)
@given(
    st.integers(32, 300), st.integers(32, 300), st.sampled_from([4, 16, 32]), st.integers(2, 3), st.integers(0, 1000)
)
def test_the_nearest_anchors_give_the_best_iou_of_all_the_models_anchors(height, width, finest, first, seed):
    anchors = AnchorSettings([[finest * 2**level, finest * 2**level * 1.3] for level in range(5)], [0.3, 1, 2])
    corners = np.random.default_rng(seed).beta(0.5, 0.5, (30, 2, 2)) * [width, height]
    boxes = np.sort(corners, axis=1).reshape(-1, 4).astype(np.float32)
    levels = range(first, first + 5)
    grids = build_anchors(anchors, levels)(padded_shape(height, width))
    expected = torch.stack([pairwise_iou(torch.from_numpy(boxes), grid).amax(1) for grid in grids], 1).numpy()
    iou, level = best_anchors(boxes, np.tile([height, width], (30, 1)), anchors, levels)
    np.testing.assert_allclose(iou, expected.max(1), atol=1e-5)
    np.testing.assert_allclose(iou, expected[np.arange(30), level - first], atol=1e-5)
