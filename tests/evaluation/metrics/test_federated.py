"""LVIS's rules, against hotcoco's own LVIS scorer."""

from dataclasses import replace

import hotcoco
import numpy as np
import pytest

from fpn_det.data.dataset import open_dataset
from fpn_det.data.formats import coco_json
from fpn_det.data.read.federated import federate
from fpn_det.data.verify.problems import Findings
from fpn_det.evaluation.metrics.bootstrap import mean_over_classes, weighted_ap
from fpn_det.evaluation.metrics.matches import match
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.geometry.boxes import to_xywh
from fpn_det.records import Objects, Rles
from fpn_det.schema.data import DataSettings
from fpn_det.schema.evaluation import EvalSettings
from tests.data.exports import write
from tests.evaluation.metrics.cases import make_predictions, make_split, random_case, thing

BOX, ELSEWHERE = (10, 10, 50, 50), (200, 200, 260, 260)


def as_lvis(split, negative, partial):
    """`negative` and `partial` hold the category ids of each image."""
    images = [
        {"id": id, "height": 1000, "width": 1000, "neg_category_ids": absent, "not_exhaustive_category_ids": some}
        for id, absent, some in zip(split.ids.tolist(), negative, partial, strict=True)
    ]
    rows = zip(
        split.ids[split.owners].tolist(), split.objects.labels.tolist(), to_xywh(split.objects.boxes), strict=True
    )
    annotations = [
        {"id": id, "image_id": image, "category_id": label + 1, "bbox": box.tolist(), "area": box[2] * box[3]}
        for id, (image, label, box) in enumerate(rows, 1)
    ]
    categories = [{"id": id, "name": name, "frequency": "f"} for id, name in enumerate(split.classes.names, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def with_lists(split, content, folder):
    draft = coco_json.read(str(write(folder / "lvis.json", content)), None, None, False, Findings())
    return replace(split, federated=federate(draft.entries, split.category_labels))


def with_masks(rows):
    rles = (hotcoco.mask.frBbox(box, 1000, 1000)["counts"] for box in to_xywh(rows.boxes).tolist())
    return replace(rows, masks=Rles.of(rles)) if isinstance(rows, Objects) else replace(rows, rles=Rles.of(rles))


@pytest.mark.parametrize("settings", [EvalSettings(), EvalSettings(scorer="pycocotools"), EvalSettings("voc12")])
@pytest.mark.parametrize(
    ("negative", "partial", "alarms", "expected"),
    [
        ([[], []], [[], []], [1, 0], 1),  # not looked for
        ([[2], [1]], [[], []], [1, 0], 0.5),  # known to be absent
        ([[], []], [[], []], [0, 1], 0.5),  # fully labelled
        ([[], []], [[1], [2]], [0, 1], 1),  # labelled in part
    ],
)
def test_a_false_alarm_needs_a_fully_labelled_class(tmp_path, settings, negative, partial, alarms, expected):
    split = make_split([thing(BOX, 0)], [thing(BOX, 1)], names="ab", ids=[10, 9])
    split = with_lists(split, as_lvis(split, negative, partial), tmp_path)
    hits = [(image, BOX, 0.8, image) for image in (0, 1)]
    found = make_predictions(*hits, *((image, ELSEWHERE, 0.9, label) for image, label in enumerate(alarms)))
    metrics = score(replace(split, objects=with_masks(split.objects)), with_masks(found), settings)
    assert metrics["AP50"] == pytest.approx(expected)
    if settings.protocol == "coco":
        assert metrics["segm"]["AP"] == pytest.approx(expected)


def test_the_lists_reach_the_scorer_from_a_file(tmp_path):
    content = as_lvis(make_split([thing(BOX, 0)], [thing(BOX, 1)], names="ab"), [[], []], [[], []])
    settings = DataSettings(str(write(tmp_path / "lvis_v1_val.json", content)))
    split = open_dataset(settings, ["val"], need_images=False).splits["val"]
    found = make_predictions((0, BOX, 0.8, 0), (1, BOX, 0.8, 1), (0, BOX, 0.9, 1), (1, BOX, 0.9, 0))
    assert score(split, found, EvalSettings())["AP"] == 1


def test_a_merged_class_is_absent_only_where_all_its_categories_are(tmp_path):
    split = make_split([thing(BOX)], [], [], names="ab")
    content = as_lvis(split, [[2], [1], [1, 2]], [[], [], []])
    split = with_lists(replace(split, category_labels={"1": 0, "2": 0}), content, tmp_path)
    found = [make_predictions((0, BOX, 0.8), (image, BOX, 0.9)) for image in (1, 2)]
    assert [score(split, rows, EvalSettings())["AP"] for rows in found] == pytest.approx([1, 0.5])


def test_the_cap_is_300_over_all_classes(tmp_path):
    split = make_split([thing(BOX)], names="ab")
    split = with_lists(split, as_lvis(split, [[]], [[]]), tmp_path)
    found = [make_predictions(*[(0, ELSEWHERE, 0.9, 1)] * count, (0, BOX, 0.8, 0)) for count in (299, 300)]
    assert [score(split, rows, EvalSettings())["AP"] for rows in found] == [1, 0]


@pytest.mark.parametrize("seed", range(25))
def test_random_cases_agree_with_an_lvis_scorer(tmp_path, seed):
    split, found = random_case(seed, difficult=0, misnamed=0.3)
    rng, split = np.random.default_rng(seed), replace(split, ids=split.ids + 1)
    present = [set((record.objects.labels + 1).tolist()) for record in split]
    negative = [[id for id in {1, 2} - own if rng.random() < 0.5] for own in present]
    content = as_lvis(split, negative, [[id for id in own if rng.random() < 0.5] for own in present])
    split = with_lists(split, content, tmp_path)
    truth = hotcoco.COCO(content)
    rows = np.column_stack([split.ids[found.images], to_xywh(found.boxes), found.scores, found.labels + 1])
    reference = hotcoco.LVISeval(truth, truth.load_res(rows), "bbox")
    reference.run()
    expected = {key: None if value < 0 else value for key, value in reference.get_results().items()}
    metrics = score(split, found, EvalSettings())
    for key in ("AP", "AP50", "AP75", "APs", "APm", "APl"):
        assert metrics[key] == pytest.approx(expected[key])
    by_class = weighted_ap(match(split, found, "coco", 300), np.ones((len(split), 1), np.uint8))
    assert mean_over_classes(by_class)[0] == pytest.approx(np.float64(expected["AP"]), nan_ok=True)
