"""Each form of YOLO row gives its true box, or a stop that names the key which then does."""

import numpy as np
import pytest

from fpn_det.data.formats.yolo_rows import RowReader
from fpn_det.errors import UserError
from fpn_det.schema.data import SplitSettings
from tests.data.exports import contents, load, problems, write, write_yolo


def random_box(rng, centred):
    sides = rng.uniform(0.4, 0.7, 2) if centred else rng.uniform(0.03, 0.5, 2)
    return np.r_[rng.uniform(0.45, 0.55, 2) if centred else rng.uniform(sides / 2, 1 - sides / 2), sides]


def boxed(*extras):
    return lambda rng, box, number: ([*box, *(x for extra in extras for x in extra(rng, box, number))], None)


def outlined(corners, *extras):
    def make(rng, box, number):
        count = corners or rng.integers(3, 30)
        turns = (np.arange(count) + rng.uniform(0, 0.6, count)) * 2 * np.pi / count + rng.uniform(0, 7)
        points = box[:2] + box[2:] / 2 * np.c_[np.cos(turns), np.sin(turns)] * rng.uniform(0.7, 1, (count, 1))
        return [*points.ravel(), *(x for extra in extras for x in extra(rng, box, number))], points

    return make


def oriented(rng, box, number):
    turns = rng.uniform(0, 7) + np.array([0, 1, np.pi, np.pi + 1])
    points = box[:2] + box[2:] / 2 * np.c_[np.cos(turns), np.sin(turns)]
    return points.ravel(), points


def score(rng, box, number):
    return [rng.uniform(0.25, 0.99)]


def track(rng, box, number):
    return [number + 1]


def angle(low, high, digits=1):
    return lambda rng, box, number: [round(rng.uniform(low, high), digits)]


def keypoints(count, third=None):
    def make(rng, box, number):
        points = box[:2] + box[2:] * rng.uniform(-0.5, 0.5, (count, 2))
        thirds = {None: np.zeros((count, 0)), "flag": rng.choice([1, 2, 2], count), "score": rng.random(count)}
        return np.c_[points, thirds[third]].ravel()

    return make


# Each form's kind, its maker, and whether 40 rows of it must be read without the key.
FORMS = {
    "box": ("boxes", boxed(), True),
    "score": ("boxes", boxed(score), True),
    "track": ("boxes", boxed(track), True),
    "score track": ("boxes", boxed(score, track), True),
    "track score": ("boxes", boxed(track, score), True),
    "two scores": ("boxes", boxed(score, score), False),
    "percent": ("boxes", boxed(angle(25, 99)), False),
    "degrees": ("angles", boxed(angle(-90, 90)), True),
    "acute degrees": ("angles", boxed(angle(7, 90)), False),
    "whole degrees": ("angles", boxed(angle(7, 179, 0)), False),
    "degrees score": ("angles", boxed(angle(-90, -7), score), True),
    "radians": ("radians", boxed(angle(1.01, 3.14, 4)), False),
    "oriented": ("polygons", oriented, True),
    "triangles": ("polygons", outlined(3), False),
    "quadrilaterals": ("polygons", outlined(4), True),
    "octagons": ("polygons", outlined(8), True),
    "polygons": ("polygons", outlined(None), True),
    "polygons score": ("polygons", outlined(None, score), True),
    "polygons score track": ("polygons", outlined(None, score, track), True),
    **{
        f"{count} keypoints {third} {len(tail)}": ("poses", boxed(keypoints(count, third), *tail), count > 4)
        for count in (1, 2, 4, 5, 17)
        for third in (None, "flag", "score")
        for tail in ((), (score,), (score, track))
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_its_true_boxes_or_stops(tmp_path, form):
    kind, make, decidable = FORMS[form]
    for seed in range(24):
        rng, count = np.random.default_rng(seed), [2, 3, 8, 40][seed % 4]
        boxes = [random_box(rng, centred=seed % 3 == 0) for _ in range(count)]
        rows = [make(rng, box, number) for number, box in enumerate(boxes)]
        lines = [f"0 {' '.join(f'{value:g}' for value in values)}" for values, _ in rows]
        file = str(write(tmp_path / "a.txt", "\n".join(lines)))

        def shapes(chosen, file=file, lines=lines):
            reader = RowReader(chosen)
            reader.include([file], [])
            return [reader.read(line)[1] for line in lines]

        try:
            found = shapes(None)
        except UserError as error:
            assert not (decidable and count == 40), seed
            assert "a.txt, line" in str(error) and str(error).count("data.yolo_rows=") > 1
            found = shapes("boxes" if kind == "poses" and "=poses" not in str(error) else kind)
        for shape, box, (values, points) in zip(found, boxes, rows, strict=True):
            corners = np.array([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2]) if points is None else points
            assert shape.box == pytest.approx([*corners.min(0), *corners.max(0)], abs=1e-5), seed
            degrees = {"angles": values[4:5], "radians": np.degrees(values[4:5])}.get(kind, [0])
            assert [shape.degrees] == pytest.approx(degrees), seed


def with_rows(root, train, val):
    write_yolo(root, {"train": {"a": []}, "val": {"d": []}})
    write(root / "labels/train/a.txt", "\n".join(train))
    write(root / "labels/val/d.txt", "\n".join(val))
    return root


def test_a_trackers_rows_are_boxes(tmp_path):
    with_rows(tmp_path, ["0 0.5 0.5 0.25 0.5 0.91 7"], ["0 0.5 0.5 0.25 0.5 0.88 1"])
    box = [("cat", 24, 12, 40, 36)]
    assert contents(load(tmp_path)) == {"train": {"a": box}, "val": {"d": box}}


def test_an_angle_turns_the_box_in_pixels(tmp_path):
    with_rows(tmp_path, ["0 0.5 0.5 0.5 0.25 90"], ["0 0.5 0.5 0.5 0.25 0"])
    with pytest.raises(UserError, match=r"a\.txt, line 1: .*0\.25 90`.*yolo_rows=boxes .*yolo_rows=angles"):
        load(tmp_path)
    upright, turned = [("cat", 16, 18, 48, 30)], [("cat", 26, 8, 38, 40)]
    assert contents(load(tmp_path, yolo_rows="angles")) == {"train": {"a": turned}, "val": {"d": upright}}
    assert contents(load(tmp_path, yolo_rows="boxes")) == {"train": {"a": upright}, "val": {"d": upright}}


@pytest.mark.parametrize("explicit", [False, True])
def test_val_alone_is_read_as_train_shows(tmp_path, explicit):
    rng = np.random.default_rng(0)
    poses = [boxed(keypoints(4, "score"))(rng, random_box(rng, False), 0)[0] for _ in range(20)]
    train = [f"0 {' '.join(map(str, values))}" for values in poses]
    with_rows(tmp_path, train, ["0 0.5 0.5 0.5 0.5" + " 0.4 0.4 0.9 0.6 0.6 0.8" * 2])
    paths = {split: SplitSettings(f"labels/{split}") for split in ("train", "val") if explicit}
    dataset = load(tmp_path, ["val"], **paths)
    assert contents(dataset) == {"val": {"d": [("cat", 16, 12, 48, 36)]}}
    assert problems(dataset, "pose_rows")


def test_a_polygon_that_lost_a_value_is_named(tmp_path):
    square = "0 0.1 0.1 0.9 0.1 0.9 0.9 0.1 0.9"
    with_rows(tmp_path, [square] * 3, [square[:-4]])
    with pytest.raises(UserError, match=r"d\.txt, line 1: 8 values are neither"):
        load(tmp_path).raise_if_unusable()
