"""Reading masks, in the forms that exports have."""

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as reference

from fpn_det.data.dataset import open_dataset
from fpn_det.data.generated import write_shapes
from fpn_det.data.images import read_image
from fpn_det.masks.rle import decode
from fpn_det.schema.data import DataSettings
from tests.data.exports import HEIGHT, WIDTH, labels_of, problems, write, write_coco, write_voc, write_yolo
from tests.masks.test_rle import whole

BOX = (4, 6, 20, 30)
SQUARE = [4, 6, 20, 6, 20, 30, 4, 30]
FILLED = np.zeros((HEIGHT, WIDTH), np.uint8)
FILLED[6:30, 4:20] = 1
RLE = {"size": [HEIGHT, WIDTH], "counts": reference.encode(np.asfortranarray(FILLED))["counts"].decode()}
RUNS = [4 * HEIGHT + 6, *[24, 24] * 15, 24, 18 + 44 * HEIGHT]


def load(root, masks=True, **settings):
    return open_dataset(DataSettings(str(root), **settings), ["train"], masks=masks, training=True)


def with_fields(root, *fields, image=None):
    """One image, with an object in `BOX` for each of `fields`."""

    def edit(_, content):
        content["images"][0] |= image or {}
        for row, own in zip(content["annotations"], fields, strict=True):
            row |= own

    return write_coco(root, {"train": {"a": [(["cat", "dog"][i % 2], *BOX) for i in range(len(fields))]}}, edit=edit)


def bitmaps(dataset):
    dataset.raise_if_unusable()
    return [whole(decode(rle, HEIGHT), HEIGHT, WIDTH) for rle in dataset.splits["train"].objects.masks]


@pytest.mark.parametrize("bbox", [{}, {"bbox": None}, {"bbox": []}, {"bbox": [0, 0, 0, 0]}])
@pytest.mark.parametrize(
    "segmentation",
    [
        [SQUARE],
        SQUARE,
        [list(map(str, SQUARE))],
        np.reshape(SQUARE, (-1, 2)).tolist(),
        [[4, 6, 20, 6, 20, 20, 4, 20], [4, 15, 20, 15, 20, 30, 4, 30]],
        [[40, 40, 50, 45], SQUARE, []],
        RLE,
        RLE | {"counts": RUNS},
        RLE | {"counts": list(map(float, RUNS))},
    ],
)
def test_every_form_gives_the_same_mask_and_a_missing_box(tmp_path, segmentation, bbox):
    root = with_fields(tmp_path, {"segmentation": segmentation} | bbox)
    assert np.array_equal(bitmaps(load(root)), [FILLED])
    for masks in True, False:
        assert labels_of(load(root, masks).splits["train"]) == {"a": [("cat", *BOX)]}


@pytest.mark.parametrize(
    ("segmentation", "words"),
    [
        ([SQUARE[:-1]], "odd number"),
        ([SQUARE, 3], "mixes numbers and lists"),
        ("mask.png", "neither polygons nor an RLE"),
        ([[1e12, *SQUARE[1:]]], "very far outside"),
        ([["nan", *SQUARE[1:]]], "not a number"),
        (RLE | {"size": [WIDTH, HEIGHT]}, "[height, width] is [48, 64]"),
        (RLE | {"counts": RLE["counts"][:-4]}, "do not add up"),
        (RLE | {"counts": "b'é'"}, "damaged"),
        (RLE | {"counts": [*RUNS, 1]}, "do not add up"),
        (RLE | {"counts": [-1, HEIGHT * WIDTH + 1]}, "damaged"),
    ],
)
def test_a_damaged_mask_is_named_but_does_not_concern_a_model_of_boxes(tmp_path, segmentation, words):
    root = with_fields(tmp_path, {"segmentation": segmentation})
    [problem] = [problem for problem in load(root).problems if problem.severity == "error"]
    assert (problem.kind, problem.record) == ("bad_mask", "annotation 1 (a.jpg)")
    assert words in problem.what
    boxes = load(root, masks=False)
    boxes.raise_if_unusable()
    assert boxes.splits["train"].objects.masks is None


@pytest.mark.parametrize("nothing", [[], [[]], None, "", {}, [SQUARE[:4]]])
def test_objects_without_masks_are_named_and_stop_training_if_they_are_all(tmp_path, nothing):
    mixed = load(with_fields(tmp_path, {"segmentation": nothing}, {"segmentation": RLE}))
    assert [bitmap.any() for bitmap in bitmaps(mixed)] == [False, True]
    assert [problem.record for problem in problems(mixed, "object_without_mask")] == ["annotation 1 (a.jpg)"]
    assert problems(load(with_fields(tmp_path, {"segmentation": nothing}, {})), "no_masks")


@pytest.mark.parametrize("writer", [write_coco, write_voc, write_yolo])
def test_boxes_alone_cannot_be_trained_on_but_can_be_scored(tmp_path, writer):
    assert [problem.severity for problem in problems(load(writer(tmp_path)), "no_masks")] == ["error"]
    open_dataset(DataSettings(str(tmp_path)), masks=True).raise_if_unusable()


def test_masks_that_are_empty_or_away_from_their_boxes_are_named(tmp_path):
    shares, doubled = ({"segmentation": [[value * scale for value in SQUARE]]} for scale in (1 / 64, 2))
    assert "in pixels" in problems(load(with_fields(tmp_path, shares)), "no_masks")[0].what
    few = load(with_fields(tmp_path, shares, doubled))
    assert [problem.kind for problem in few.problems] == ["empty_mask", "mask_outside_box"]
    few.raise_if_unusable()
    assert problems(load(with_fields(tmp_path, *[doubled] * 5)), "mask_outside_box")[0].severity == "error"


def test_painted_masks_that_are_marked_as_crowds_can_be_taken_as_objects(tmp_path):
    root = with_fields(tmp_path, *[{"segmentation": RLE, "iscrowd": 1, "category_id": 1}] * 5)
    assert "data.crowds_as_objects=true" in problems(load(root), "many_crowds")[0].action
    assert len(load(root, crowds_as_objects=True).splits["train"][0].target_masks()) == 5


@pytest.mark.parametrize("stored", [(WIDTH, HEIGHT), (HEIGHT, WIDTH)])
def test_a_mask_lies_in_the_frame_that_was_annotated_however_exif_turns_it(tmp_path, stored):
    root, exif = with_fields(tmp_path, {"segmentation": RLE}), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", stored).save(root / "train/a.jpg", exif=exif)
    [record], [bitmap] = load(root).splits["train"], bitmaps(load(root))
    assert read_image(record.path, record.ignore_exif).shape[:2] == bitmap.shape
    assert np.array_equal(bitmap, FILLED)


def test_a_polygon_past_the_edge_is_clipped(tmp_path):
    fields = {"bbox": [-10, 40, 100, 30], "segmentation": [[-10, 40, 90, 40, 90, 70, -10, 70]]}
    [bitmap] = bitmaps(load(with_fields(tmp_path, fields)))
    assert bitmap[40:].all()
    assert not bitmap[:40].any()


def test_masks_are_rescaled_with_their_boxes(tmp_path):
    doubled = reference.encode(np.asfortranarray(FILLED.repeat(2, 0).repeat(2, 1)))
    forms = [[2 * value for value in SQUARE]], doubled | {"counts": doubled["counts"].decode()}
    fields = ({"bbox": [8, 12, 32, 48], "segmentation": form} for form in forms)
    root = with_fields(tmp_path, *fields, image={"width": 2 * WIDTH, "height": 2 * HEIGHT})
    assert np.array_equal(bitmaps(load(root, rescale_boxes=True)), [FILLED] * 2)


def test_masks_stay_with_their_objects_through_choosing_merging_and_holding_out(tmp_path):
    root = write_shapes(tmp_path / "shapes", {"train": 8})
    settings = DataSettings(str(root), classes=["circle", "square"], rename={"triangle": "square"})
    dataset = open_dataset(settings, masks=True)
    assert not problems(dataset, "mask_outside_box")
    for record in (record for split in dataset.splits.values() for record in split):
        vivid = np.ptp(read_image(record.path), axis=2) > 70
        for box, rle in zip(record.objects.boxes, record.objects.masks, strict=True):
            patch = decode(rle, record.height)
            np.testing.assert_allclose(patch.window, box, atol=1)
            assert vivid[whole(patch, record.height, record.width) > 0].mean() > 0.9


def test_a_mended_mask_changes_the_fingerprint_only_where_masks_count(tmp_path):
    def fingerprints(polygon):
        root = with_fields(tmp_path, {"segmentation": [polygon]})
        return [load(root, masks).fingerprint() for masks in (False, True)]

    assert np.equal(fingerprints(SQUARE), fingerprints(SQUARE[:6])).tolist() == [True, False]


def yolo_rows(root, rows):
    write_yolo(root, {"train": {"a": []}})
    write(root / "labels/train/a.txt", "".join(f"0 {' '.join(map(str, row))}\n" for row in rows))
    return root


def test_yolo_polygons_are_masks_and_its_boxes_are_not(tmp_path):
    polygon = np.divide(SQUARE, [WIDTH, HEIGHT] * 4).tolist()
    assert np.array_equal(bitmaps(load(yolo_rows(tmp_path, [polygon, [0.5] * 4]))), [FILLED, 0 * FILLED])


@pytest.mark.parametrize("visibility", [[], [2]])
@pytest.mark.parametrize("seed", range(5))
def test_poses_are_told_from_polygons_without_kpt_shape(tmp_path, visibility, seed):
    rng = np.random.default_rng(seed)
    sides = rng.uniform(0.05, 0.5, (12, 2))
    centres = rng.uniform(sides / 2, 1 - sides / 2)
    points = (centres[:, None] + sides[:, None] * rng.uniform(-0.5, 0.5, (12, 4, 2))).tolist()
    poses = [
        [*box, *np.ravel([p + visibility for p in own])] for box, own in zip(np.c_[centres, sides], points, strict=True)
    ]
    dataset = load(yolo_rows(tmp_path, poses))
    expected = np.c_[centres - sides / 2, centres + sides / 2] * ([WIDTH, HEIGHT] * 2)
    np.testing.assert_allclose(dataset.splits["train"].objects.boxes, expected)
    assert problems(dataset, "pose_rows")
    assert not problems(load(yolo_rows(tmp_path, np.reshape(points, (12, 8)).tolist())), "pose_rows")


HOLE = [8, 10, 16, 10, 16, 26, 8, 26]
ISLAND = [10, 14, 14, 14, 14, 18, 10, 18]


@pytest.mark.parametrize("error", [0, -9, 9])
@pytest.mark.parametrize("parts", [[SQUARE, HOLE], [HOLE, SQUARE], [ISLAND, SQUARE, HOLE]])
def test_a_polygon_inside_another_is_a_hole_where_the_area_leaves_it_out(tmp_path, parts, error):
    ring = FILLED.copy()
    ring[10:26, 8:16] = 0
    ring[14:18, 10:14] = ISLAND in parts
    root = with_fields(tmp_path, {"segmentation": parts, "area": int(ring.sum()) + error})
    assert np.array_equal(bitmaps(load(root)), [ring])


@pytest.mark.parametrize("area", [None, 0, 0.08, 384, 384 + 128])
def test_any_other_area_leaves_it_filled(tmp_path, area):
    assert np.array_equal(
        bitmaps(load(with_fields(tmp_path, {"segmentation": [SQUARE, HOLE], "area": area}))), [FILLED]
    )


def test_parts_that_only_overlap_make_no_hole(tmp_path):
    halves = [[4, 6, 20, 6, 20, 22, 4, 22], [4, 14, 20, 14, 20, 30, 4, 30]]
    assert np.array_equal(bitmaps(load(with_fields(tmp_path, {"segmentation": halves, "area": 256}))), [FILLED])
