import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fpn_det.geometry.boxes import overlaps, to_xywh


@given(st.lists(st.integers(0, 20_000 * 10**6), min_size=4, max_size=4), st.integers(0, 6))
def test_decimal_widths_come_back_to_the_last_bit(numbers, places):
    x, y, w, h = (round(number / 10**6, places) for number in numbers)
    assert to_xywh(np.array([[x, y, x + w, y + h]])).tolist() == [[x, y, w, h]]


@given(st.lists(st.floats(2**-10, 20_000, width=32), min_size=4, max_size=4))
def test_a_models_corners_survive_a_results_file(numbers):
    corners = np.array([sorted(numbers)])
    start, size = np.hsplit(to_xywh(corners), 2)
    assert np.hstack([start, start + size]).tolist() == corners.tolist()


def test_overlap_with_an_object_a_crowd_and_an_empty_box():
    found, truth = np.array([[0.0, 0, 10, 10], [5, 5, 5, 5]]), np.array([[5.0, 0, 25, 10], [5, 5, 5, 5]])
    assert overlaps(found, truth).tolist() == [[0.2, 0], [0, 0]]
    assert overlaps(found, truth, crowd=True).tolist() == [[0.5, 0], [0, 0]]
