"""Scoring results files, from the annotation file to metrics.json."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fpn_det
from fpn_det.data.dataset import open_dataset
from fpn_det.errors import UserError
from fpn_det.evaluation.results_file import encode_results, read_results
from fpn_det.schema.data import DataSettings
from tests.evaluation.metrics.cases import make_split, perfect, thing

BOX, ELSEWHERE = [10, 10, 100, 100], [300, 300, 100, 100]


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr("fpn_det.evaluation.results_file.log.warning", lambda message, *_: messages.append(message))
    return messages


def truth(**fields):
    return {"id": 1, "image_id": 1, "category_id": 1, "bbox": BOX} | fields


def found(**fields):
    return {"image_id": 1, "category_id": 1, "bbox": BOX, "score": 0.9} | fields


def evaluate(annotations, results, *keys, images=(1,), categories=None):
    document = {
        "images": [{"id": id, "file_name": f"{i}.jpg", "width": 640, "height": 480} for i, id in enumerate(images)],
        "categories": [{"id": id, "name": name} for id, name in (categories or {1: "a"}).items()],
        "annotations": annotations,
    }
    Path("val.json").write_text(json.dumps(document))
    Path("results.json").write_bytes(results if isinstance(results, bytes) else json.dumps(results).encode())
    return fpn_det.evaluate("results.json", ["data.root=val.json", "output=out", *keys])


def written(name="predictions.json"):
    return json.loads(Path("out", name).read_text(encoding="utf-8"))


@pytest.mark.parametrize("scorer", ["hotcoco", "pycocotools"])
@pytest.mark.parametrize("ids", [(0,), (7, 7), (900100000001, 2)])
def test_annotation_ids_do_not_matter(ids, scorer):
    boxes = [BOX, ELSEWHERE][: len(ids)]
    annotations = [truth(id=id, bbox=box) for id, box in zip(ids, boxes, strict=True)]
    assert evaluate(annotations, [found(bbox=b) for b in boxes], f"eval.scorer={scorer}")["AP"] == 1


@pytest.mark.parametrize(
    ("own", "spelling"),
    [(1, "1"), ("1", 1), (1, 1.0), (0, 0), ("frame é", "frame é"), ("000005", 5), (2**53 + 1, 2**53 + 1)],
)
def test_results_carry_the_files_own_image_ids(own, spelling):
    assert evaluate([truth(image_id=own)], [found(image_id=spelling)], images=[own])["AP"] == 1
    assert written() == [found(image_id=own)]


def test_a_file_name_that_is_not_utf8_can_be_an_id():
    split = make_split([], [thing((1, 2, 3, 4))], ids=["cafe", "caf\udce9"])
    Path("results.json").write_bytes(encode_results(perfect(split), split))
    assert read_results(Path("results.json"), split).images.tolist() == [1]


@pytest.mark.parametrize("bbox", [[5, 5, 0, 9], [700, 5, 9, 9], [50, 50, -9, 9], [5, 5, float("nan"), 9]])
def test_the_scorers_agree_on_faulty_labels(bbox):
    annotations = [truth(), truth(id=2, bbox=bbox)]
    fast, reference = (evaluate(annotations, [found()], f"eval.scorer={name}") for name in ("hotcoco", "pycocotools"))
    assert fast == reference
    assert fast["APl"] == 1


def test_an_id_that_could_be_either_of_two_is_refused():
    with pytest.raises(UserError, match="no image_id 5"):
        evaluate([truth(image_id="05")], [found(image_id=5)], images=["05", "005"])


@pytest.mark.parametrize("ids", [(0,), (1, 3, 90)])
def test_results_carry_the_files_own_category_ids(ids):
    annotations, results = [truth(id=id, category_id=id) for id in ids], [found(category_id=id) for id in ids]
    assert evaluate(annotations, results, categories={id: f"c{id}" for id in ids})["AP"] == 1
    assert written() == results


@pytest.mark.parametrize("key", ["data.classes=[a]", "data.rename={b: a}"])
def test_chosen_and_merged_classes_apply_to_the_results_too(key):
    second = {"category_id": 2, "bbox": ELSEWHERE}
    metrics = evaluate([truth(), truth(id=2, **second)], [found(), found(**second)], key, categories={1: "a", 2: "b"})
    assert (metrics["AP"], list(metrics["per_class"])) == (1, ["a"])


@pytest.mark.parametrize(("fields", "size"), [({}, "APl"), ({"area": 0}, "APl"), ({"area": 50}, "APs")])
def test_the_size_is_the_files_area_or_else_the_boxs(fields, size):
    evaluate([truth(**fields)], [found()])
    sizes = {key: written("metrics.json")[key] for key in ("APs", "APm", "APl")}
    assert sizes == {"APs": None, "APm": None, "APl": None, size: 1}


def test_a_box_past_the_edge_is_scored_as_the_file_has_it():
    overhanging = [632, 10, 10, 100]
    assert evaluate([truth(bbox=overhanging)], [found(bbox=overhanging)])["AP"] == 1
    assert evaluate([truth(bbox=overhanging)], [found(bbox=[632, 10, 8, 100])])["AP"] == pytest.approx(0.7)


def test_an_image_without_objects_stays_in_the_split():
    assert evaluate([truth()], [found(score=0.8), found(image_id=2)], images=[1, 2])["AP"] == pytest.approx(0.5)


def test_a_crowd_in_the_file_is_not_missed():
    assert evaluate([truth(), truth(id=2, bbox=ELSEWHERE, iscrowd=1)], [found()])["AP"] == 1


def test_an_empty_results_file_scores_zero():
    assert evaluate([truth()], [])["AP"] == 0
    assert written() == []


def test_crowded_images_score_in_full_and_the_cap_is_printed(capsys):
    boxes = [[i % 15 * 20, i // 15 * 20, 10, 10] for i in range(150)]
    metrics = evaluate([truth(id=i, bbox=box) for i, box in enumerate(boxes)], [found(bbox=box) for box in boxes])
    assert metrics["AP"] == 1
    assert "up to 300 detections" in capsys.readouterr().out


def test_class_names_stay_text(capsys):
    names = ["café", "no", "010", "${x}", "<b>", "=1+1", "[b]", ":smile:"]
    evaluate([truth(id=i, category_id=i) for i in range(len(names))], [], categories=dict(enumerate(names)))
    assert list(written("metrics.json")["per_class"]) == names
    rows = capsys.readouterr().out.split("\n\n")[2].splitlines()[1:]
    assert [row.split()[0] for row in rows] == names


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_and_spellings_give_the_same_result(encoding):
    row = found(category_id="1", bbox=["10", "1e1", "100,0", 100], score="0.9", extra={"size": [1, 1]})
    evaluate([truth()], json.dumps([row], indent=1).replace("\n", "\r\n").encode(encoding))
    assert written() == [found()]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([found(), found(image_id=8)], r"no image_id 8 \(first at index 1\); it has 1"),
        ([found(category_id=0)], "no category_id 0"),
        ([found(), found(score=float("nan"))], "1 of 2 detections.*index 1"),
        ([found(bbox=[1, 1, float("inf"), 1])], "finite"),
        ([found(bbox=[1e308] * 4)], "billion"),
        ([found(bbox=[1, 1, -5, 1])], "negative"),
        ([found(score="high")], "high"),
        ([found(bbox=[1, 2, 3])], r"\$\[0\]\.bbox"),
        ([{"image_id": 1, "category_id": 1, "bbox": BOX}], "`score`"),
        ({"annotations": []}, "COCO results file"),
        (b'[{"image_id": 1,', "not valid JSON"),
        (b"", "not valid JSON"),
    ],
)
def test_a_bad_results_file_is_named_with_its_fault(results, message):
    with pytest.raises(UserError, match=f"results.json.*{message}"):
        evaluate([truth()], results)


@pytest.mark.parametrize(("box", "warned"), [([500, 300, 600, 400], True), ([0.1, 0.1, 0.2, 0.2], True), (BOX, False)])
def test_corners_or_fractions_in_place_of_a_bbox_are_pointed_out(box, warned, warnings):
    evaluate([truth()], [found(bbox=box)])
    assert bool(warnings) == warned


def test_results_for_only_some_images_are_pointed_out(warnings):
    assert evaluate([truth(), truth(id=2, image_id=2)], [found()], images=[1, 2, 3])["AR100"] == 0.5
    assert "no detection on 1 of the 2 labelled images" in warnings[0]


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=4,
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(list(found())), ANYTHING | st.tuples(*[ANYTHING] * 4), max_size=2))
def test_any_row_is_read_or_refused_with_a_message(changes):
    Path("results.json").write_text(json.dumps([found(**changes)]))
    with suppress(UserError):
        boxes = read_results(Path("results.json"), make_split([], ids=[1])).boxes
        assert (boxes[:, 2:] >= boxes[:, :2]).all()


def test_the_scored_file_is_never_overwritten():
    evaluate([truth()], [found(note="mine")])
    Path("mine").mkdir()
    mine = Path("results.json").replace("mine/predictions.json")
    assert fpn_det.evaluate(mine, ["data.root=val.json", "output=mine"])["AP"] == 1
    assert json.loads(mine.read_text()) == [found(note="mine")]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("name", ["predictions.json", "metrics.json", "report.html", "report.json"])
@pytest.mark.parametrize("was_ours", [False, True])
def test_a_file_of_the_users_is_never_overwritten(name, was_ours):
    Path("out").mkdir()
    if was_ours:
        evaluate([truth()], [found()])
    Path("out", name).write_text("[]")
    before = contents("out")
    with pytest.raises(UserError, match=f"{name} would be overwritten, and may be"):
        evaluate([truth()], [found()])
    assert contents("out") == before


def test_two_files_of_one_name_never_share_a_folder():
    evaluate([truth()], [])
    for version, results in ("v1", [found()]), ("v2", []):
        Path(version, "out").mkdir(parents=True)
        Path(version, "out/results.json").write_text(json.dumps(results))
    for version in "v1", "v2", "v1", "v2":
        fpn_det.evaluate(f"{version}/out/results.json", ["data.root=val.json", "eval.report=false"])
    folders = sorted(Path("runs/eval").iterdir())
    assert [json.loads((folder / "metrics.json").read_text())["AP"] for folder in folders] == [1, 0]
    with pytest.raises(UserError, match="another job"):
        fpn_det.evaluate("v2/out/results.json", ["data.root=val.json", f"output={folders[0]}"])


def test_the_earlier_results_that_are_compared_with_stay_with_their_figures():
    evaluate([truth()], [found()])
    before = contents("out")
    with pytest.raises(UserError, match="is an input of this command"):
        evaluate([truth()], [], "eval.compare=out/predictions.json")
    assert contents("out") == before


def scored_dataset(names, rows, categories=None, **fields):
    images = [{"id": id, "file_name": name, **fields} for id, name in enumerate(names)]
    listed = [{"id": id, "name": name} for id, name in (categories or {1: "a"}).items()]
    return {"images": images, "categories": listed, "annotations": rows}


def test_a_data_set_with_scores_is_matched_by_names_and_not_by_ids():
    labels = [truth(image_id=0), truth(id=2, image_id=1, category_id=2, bbox=ELSEWHERE)]
    rows = [found(image_id=0, bbox=ELSEWHERE), found(image_id=1, category_id=2), found(image_id=2, score=1)]
    rows.append(found(image_id=1, category_id=3, score=1))
    results = scored_dataset(["day\\1.jpg", "day/0.jpg", "other.jpg"], rows, {1: "b ", 2: "a", 3: "c"})
    assert evaluate(labels, results, images=[0, 1], categories={1: "a", 2: "b"})["AP"] == 1
    assert [(row["image_id"], row["category_id"]) for row in written()] == [(1, 2), (0, 1)]


@pytest.mark.parametrize("key", ["data.rename={b: a}", "data.one_class=true"])
def test_the_classes_of_a_data_set_with_scores_are_merged_as_the_labels_are(key):
    results = scored_dataset(["0.jpg"], [found(image_id=0)], {1: "b"})
    assert evaluate([truth()], results, key, categories={1: "a", 2: "b"})["AP"] == 1


def test_images_of_one_name_are_told_apart_by_their_splits():
    results = scored_dataset(["train/0.jpg", "valid/0.jpg"], [found(image_id=0, bbox=ELSEWHERE, score=1), found()])
    assert evaluate([truth()], results)["AP"] == 1


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (scored_dataset(["a/0.jpg", "b/0.jpg"], []), "is ambiguous, because another"),
        (scored_dataset(["x.jpg"], []), "none of its images, such as x.jpg"),
        (scored_dataset(["train/0.jpg"], []), "none of its images"),
        (scored_dataset(["0.jpg"], [], {1: "z"}), "none of its classes"),
        (scored_dataset(["0.jpg"], [], height=48, width=64), "64x48 in this file, but 640x480"),
        (scored_dataset(["0.jpg"], [found(image_id=7)]), "no image_id 7"),
        (scored_dataset(["0.jpg"], [truth(image_id=0)]), "`score`"),
    ],
)
def test_a_data_set_that_cannot_be_matched_is_refused(results, message):
    with pytest.raises(UserError, match=f"results.json.*{message}"):
        evaluate([truth()], results)


def test_proposal_recall_needs_a_checkpoint():
    with pytest.raises(UserError, match="needs a checkpoint"):
        evaluate([truth()], [], "eval.proposals=true")


def test_scoring_a_file_does_not_import_torch():
    evaluate([truth()], [found()])
    code = "import sys, fpn_det; fpn_det.evaluate('results.json', ['data.root=val.json']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hotcoco" in modules
    assert "torch" not in modules


def write_voc(**images):
    """Each image is a list of (name, xmin, ymin, xmax, ymax, difficult), and its name starts with its split's."""
    for folder in ("Annotations", "ImageSets/Main"):
        Path("voc", folder).mkdir(parents=True)
    for name, objects in images.items():
        template = (
            "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
            "<difficult>{}</difficult></object>"
        )
        body = "".join(template.format(*row) for row in objects)
        size = "<size><width>640</width><height>480</height></size>"
        Path(f"voc/Annotations/{name}.xml").write_text(f"<annotation>{size}{body}</annotation>")
        Path(f"voc/ImageSets/Main/{name}.txt").write_text(name)


@pytest.mark.parametrize(("protocol", "expected"), [("voc07", 6 / 11), ("voc12", 0.5)])
def test_voc_pixels_are_inclusive_and_a_class_may_be_absent_from_val(protocol, expected):
    write_voc(
        train=[("ant", 1, 1, 9, 9, 0), ("bee", 1, 1, 9, 9, 0)],
        val=[("bee", 1, 1, 10, 10, 0), ("bee", 50, 50, 60, 60, 0), ("bee", 80, 80, 90, 90, 1)],
    )
    # (1, 1, 9, 6) against (1, 1, 10, 10) has IoU 0.54 by the development kit's rule, and 0.49 without its +1.
    Path("results.json").write_text(
        json.dumps([found(image_id="val", category_id=c, bbox=[0, 0, 9, 6]) for c in (1, 2)])
    )
    metrics = fpn_det.evaluate("results.json", ["data.root=voc", f"eval.protocol={protocol}"])
    assert (metrics["AP50"], metrics["protocol"]) == (pytest.approx(expected), protocol)


@pytest.mark.parametrize("name", ["aquarium", "bccd", "chess", "coco", "voc"])
@pytest.mark.parametrize("part", ["train", "val"])
def test_real_labels_scored_against_themselves_are_perfect(real_data, name, part):
    split = open_dataset(DataSettings(str(real_data / name)), [part], need_images=False).splits[part]
    Path("results.json").write_bytes(encode_results(perfect(split), split))
    for protocol, figure in [("coco", "AP"), ("voc07", "AP50"), ("voc12", "AP50")]:
        keys = [f"data.root={real_data / name}", f"data.split={part}", f"eval.protocol={protocol}"]
        assert fpn_det.evaluate("results.json", keys)[figure] == 1


@pytest.mark.parametrize("shift", [0, 1])
def test_classes_counted_from_another_number_are_pointed_out(warnings, shift):
    boxes = [[50 * index, 10, 40, 40] for index in range(12)]
    annotations = [truth(bbox=box, category_id=index % 2) for index, box in enumerate(boxes)]
    results = [found(bbox=box, category_id=index % 2 + shift) for index, box in enumerate(boxes)]
    assert evaluate(annotations, results, categories={0: "a", 1: "b", 2: "c"})["AP"] == 1 - shift
    assert ["0 is 'a'" in message for message in warnings] == [True] * shift


@pytest.mark.parametrize("key", ["data.classes=[cat,dgo]", "data.rename={dgo:cat}"])
def test_a_misspelt_class_is_refused(key):
    with pytest.raises(UserError, match="no class 'dgo'; the nearest are 'dog'"):
        evaluate([truth()], [found()], key, categories={1: "cat", 2: "dog"})
