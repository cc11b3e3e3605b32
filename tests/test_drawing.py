import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpn_det.drawing import PAPER, colour, draw_boxes, sheet

BLACK = np.zeros((200, 300, 3), np.uint8)
BOX = [[50, 60, 150, 160]]


def test_a_box_is_drawn_where_it_lies_on_a_copy():
    picture = draw_boxes(BLACK, BOX, [1], ["a", "b"], [0.5])
    assert {tuple(picture[y, x]) for x, y in [(50, 100), (150, 100), (140, 60), (100, 160)]} == {colour(1)}
    assert not picture[65:155, 55:145].any()
    assert not BLACK.any()


def test_boxes_follow_the_image_to_another_size():
    picture = draw_boxes(BLACK, BOX, [0], ["a"], side=600)
    assert picture.shape == (400, 600, 3)
    assert tuple(picture[200, 300]) == colour(0)


@pytest.mark.parametrize("names", [("cafe", "café"), ("кот", "кит"), ("α", "β"), ("a b", "a c"), ("猫", "犬")])
def test_names_in_any_script_can_be_told_apart(names):
    first, second = (draw_boxes(BLACK, BOX, [label], names) for label in (0, 1))
    text = [(picture == colour(label)).all(2) for label, picture in enumerate((first, second))]
    assert (text[0] != text[1]).any()


def test_a_name_that_the_font_lacks_is_shown_as_its_label():
    assert (draw_boxes(BLACK, BOX, [0], ["猫"]) == draw_boxes(BLACK, BOX, [0], ["#0"])).all()


def test_a_later_tag_does_not_cover_an_earlier_one():
    alone, both = draw_boxes(BLACK, BOX, [0], "ab"), draw_boxes(BLACK, BOX * 2, [0, 1], "ab")
    assert (alone[:60] == both[:60]).all()
    assert (both == colour(1)).all(2).any()


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.floats()] * 4), max_size=3), st.text(), st.integers(1, 60), st.integers(1, 60))
def test_any_boxes_and_any_name_can_be_drawn_on_any_image(boxes, name, height, width):
    assert draw_boxes(BLACK[:height, :width], boxes, [0] * len(boxes), [name]).shape == (height, width, 3)


def test_a_sheet_shows_every_image_and_shrinks_the_large_ones():
    shapes = [(40, 60), (60, 40), (1000, 500), (10, 10), (30, 30)]
    page = sheet([np.full((*shape, 3), 100 + i, np.uint8) for i, shape in enumerate(shapes)], side=100)
    assert [(page[..., 0] == 100 + i).sum() for i in range(5)] == [2400, 2400, 5000, 100, 900]
    assert (sheet([]) == PAPER).all()
