import pytest
import torch
from torch.testing import assert_close

from fpn_det.models.build import build_anchors
from fpn_det.ops.boxes import box_area, box_sides
from fpn_det.ops.roi_align import assign_levels
from fpn_det.schema.anchors import AnchorSettings


def test_each_level_has_the_papers_area_and_ratios():
    levels = build_anchors(AnchorSettings())((64, 64))
    for anchors, side in zip(levels, (32, 64, 128, 256, 512), strict=True):
        assert_close(box_area(anchors), torch.full([len(anchors)], side**2.0))
        width, height = box_sides(anchors[:3]).T
        assert_close(height / width, torch.tensor([0.5, 1, 2]))


def test_anchors_run_through_shapes_then_columns_then_rows():
    p3 = build_anchors(AnchorSettings())((32, 64))[1].view(4, 8, 3, 4)
    # Row 2 and column 5 at stride 8 is (40, 16). An area of 64² at 1:2 is 90.51 by 45.25.
    expected = [[-5.2548, -6.6274, 85.2548, 38.6274], [8, -16, 72, 48], [17.3726, -29.2548, 62.6274, 61.2548]]
    assert_close(p3[2, 5], torch.tensor(expected), atol=1e-4, rtol=0)


def test_an_800_by_1024_image_has_the_papers_200k_anchors():
    counts = [len(level) for level in build_anchors(AnchorSettings())((800, 1024))]
    assert counts == [3 * 200 * 256, 3 * 100 * 128, 3 * 50 * 64, 3 * 25 * 32, 3 * 13 * 16]


def test_torchvisions_convention_rounds_and_gives_p6_a_stride_of_61():
    levels = build_anchors(AnchorSettings(convention="torchvision"))((800, 1216))
    assert levels[0][0].tolist() == [-23, -11, 23, 11]
    p6 = levels[4].view(13, 19, 3, 4)
    assert (p6[1, 1] - p6[0, 0]).tolist() == [[64, 61, 64, 61]] * 3


@pytest.mark.parametrize(
    ("width", "height", "level"),
    [
        (224, 224, 4),
        (112, 448, 4),
        (223, 224, 3),
        (112, 112, 3),
        (111, 112, 2),
        (447, 448, 4),
        (448, 448, 5),
        (1333, 1333, 5),
        (10, 10, 2),
        (0, 0, 2),
    ],
)
def test_levels_follow_equation_1(width, height, level):
    assert assign_levels(torch.tensor([30.1, 7.3, 30.1 + width, 7.3 + height])) == level
