"""VOC files in other encodings, and objects that are not given by an upright box."""

import math

import pytest

from fpn_det.errors import UserError
from tests.data.exports import VAL, contents, load, voc, write, write_voc


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("Shift_JIS", "猫"), ("EUC-JP", "猫"), ("GBK", "猫"), ("Big5", "貓"), ("EUC-KR", "개"), ("windows-1251", "кот")],
)
def test_the_declared_encoding_is_read(tmp_path, encoding, name):
    images = {"a": [(name, 4, 6, 20, 30)]}
    text = f'<?xml version="1.0" encoding="{encoding}"?>\n{voc(images["a"])}'
    write(write_voc(tmp_path, {"train": images}) / "Annotations/a.xml", text.encode(encoding))
    assert contents(load(tmp_path, ["train"])) == {"train": images}


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def with_shape(root, shape):
    write(write_voc(root) / "Annotations/d.xml", tags(annotation=tags(object=tags(name="cat") + shape)))
    return load(root)


TURNED = tags(robndbox=tags(cx=30, cy=24, w=20, h=8, angle=math.pi / 2))


@pytest.mark.parametrize(
    "shape",
    [
        TURNED,
        "<bndbox/>" + TURNED,
        tags(robndbox=tags(cx=30, cy=24, w=8, h=20, angle=0)),
        tags(robndbox=tags(cx=30, cy=24, w=20, h=8, angle=-90)),
        tags(robndbox=tags(x_left_top=26, y_left_top=20, x_right_top=34, y_right_top=14, x_foot=30, y_foot=34)),
        tags(bndbox=tags(x0=26, y0=20, x1=30, y1=14, x2=34, y2=28, x3=30, y3=34)),
        tags(polygon="".join(tags(pt=tags(x=x, y=y)) for x, y in [(26, 14), (34, 20), (30, 34)])),
        tags(bndbox=tags(xmin="2<!-- checked -->7", ymin=15, xmax=34, ymax=34), polygon=tags(x1=0, y1=0)),
    ],
)
def test_other_shapes_give_the_upright_box_around_them(tmp_path, shape):
    assert contents(with_shape(tmp_path, shape))["val"]["d"] == [("cat", 26, 14, 34, 34)]


def test_a_turned_box_is_not_clipped_before_it_is_turned(tmp_path):
    shape = tags(robndbox=tags(cx=4, cy=24, w=40, h=8, angle=math.pi / 2))
    assert contents(with_shape(tmp_path, shape))["val"]["d"] == [("cat", 0, 4, 8, 44)]


def test_a_turned_box_without_its_angle_is_named(tmp_path):
    with pytest.raises(UserError, match=r"d\.xml, object 1: its <robndbox> has no <angle>"):
        with_shape(tmp_path, tags(robndbox=tags(cx=30, cy=24, w=20, h=8))).raise_if_unusable()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_entity_brings_in_no_other_file(tmp_path, encoding):
    other = write(tmp_path / "name.dat", "cat")
    text = f'<!DOCTYPE annotation [<!ENTITY e SYSTEM "{other}">]>' + voc(VAL["d"]).replace("cat", "&e;")
    write(write_voc(tmp_path) / "Annotations/d.xml", text.encode(encoding))
    with pytest.raises(UserError, match=r"d\.xml: .*DOCTYPE"):
        load(tmp_path).raise_if_unusable()


def test_deep_nesting_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"d\.xml: .*depth"):
        with_shape(tmp_path, "<a>" * 10**5 + "</a>" * 10**5).raise_if_unusable()
