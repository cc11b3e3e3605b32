"""The page for a results file, as a browser shows it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fpn_det
from fpn_det.errors import UserError
from fpn_det.evaluation.summary import figure
from fpn_det.reports import eval_page as page_module
from tests.data_check.sets import CocoSet

NAMES = ["café", "no", "010", "${x}", "<b>", "=1+1", '"><img src=x onerror=alert(1)>', "{{ 7 * 7 }}"]
ERRORS = ["missed", "wrong_class", "loose_box", "duplicate", "background"]


@pytest.fixture(autouse=True)
def scene(tmp_path, monkeypatch):
    """Twelve images with three objects each, a crowd, and a detector that makes every kind of mistake."""
    monkeypatch.chdir(tmp_path)
    data, rng, results = CocoSet(tmp_path / "set", NAMES), np.random.default_rng(0), []
    data.add("train", "train.jpg")
    for image in range(1, 13):
        label, boxes = image % (len(NAMES) - 1) + 1, [(5 + 50 * k, 10, 40, 40) for k in range(3)]
        data.add("val", f"<i>{image}.jpg", boxes, category_id=label)
        guesses = [(boxes[0], label, 0.6), (boxes[0], label, 0.7), ((50, 70, 30, 30), label, rng.uniform(0.6, 1))]
        guesses += [((55, 10, 12, 40), label, 0.8) if image % 2 else (boxes[1], label + 1, 0.8)]
        guesses += [(boxes[2], label, 0.55)] * (image % 3 > 0)
        results += [{"image_id": image, "category_id": k, "bbox": box, "score": s} for box, k, s in guesses]
    crowd = {"id": 99, "image_id": 1, "category_id": 2, "bbox": [0, 60, 160, 60], "iscrowd": 1}
    data.splits["val"]["annotations"].append(crowd)
    data.write()
    Path("results.json").write_text(json.dumps(results))
    return results


def evaluate(*keys, source="results.json", root="set", output="out"):
    metrics = fpn_det.evaluate(source, [f"data.root={root}", f"output={output}", *keys])
    return metrics, json.loads(Path(output, "report.json").read_text())


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def show(browser):
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or trouble.append(request.url))

    def show():
        page.goto(Path("out/report.html").absolute().as_uri())
        return page

    yield show
    page.close()
    assert [entry for entry in trouble if not entry.startswith("data:")] == []


def counts(page, rows):
    """The cells of these rows, as numbers."""
    texts = page.eval_on_selector_all(
        rows, "rows => rows.map(r => [...r.querySelectorAll('td')].map(c => c.innerText))"
    )
    return [[int(text or 0) for text in row] for row in texts]


def named(page, within, name):
    return list(map(int, page.locator(f"{within} [data-count={name}]").all_inner_texts()))


@pytest.mark.parametrize("protocol", ["coco", "voc07"])
def test_the_table_the_matrix_and_the_errors_agree(show, protocol):
    metrics, report = evaluate(f"eval.protocol={protocol}")
    page, size = show(), len(NAMES)
    table = {name: named(page, "#classes tbody", name) for name in ["objects", "correct", *ERRORS]}
    names = page.locator("#classes tbody .name").all_inner_texts()
    assert table["objects"] == [metrics["per_class"][name]["objects"] for name in names]

    rows = counts(page, "#confusion tbody tr")
    objects, (loose, duplicate, background, detections) = np.array(rows[:size]), rows[size:]
    square = objects[:, :size]
    assert objects[:, :-1].sum(1).tolist() == objects[:, -1].tolist() == table["objects"]
    assert (square.sum(0) + loose + duplicate + background).tolist() == detections
    assert square.diagonal().tolist() == table["correct"]
    assert (square.sum(1) - square.diagonal()).tolist() == table["wrong_class"]
    assert objects[:, size].tolist() == loose == table["loose_box"]
    assert [objects[:, -2].tolist(), duplicate, background] == [table[k] for k in ("missed", "duplicate", "background")]
    for error in ERRORS:
        assert named(page, "#errors", error) == named(page, "#classes tfoot", error) == [sum(table[error])]
        assert sum(table[error]) == report["overall"][error] > 0
    assert sum(named(page, "#stages", "lost")) == sum(table["objects"]) - sum(table["correct"])
    assert report["overall"]["excused"] == 1


def test_names_stay_text_pictures_show_and_links_lead_somewhere(show, capsys):
    _, report = evaluate("eval.target_recall=0.9")
    page = show()
    assert (
        sorted(page.locator("#classes tbody .name").all_inner_texts()) == sorted(report["per_class"]) == sorted(NAMES)
    )
    assert sorted(page.locator("#confusion tbody .name").all_inner_texts()) == sorted(NAMES)
    terminal = capsys.readouterr().out
    assert all(f"\n{name} " in terminal[terminal.index("threshold ") :] for name in NAMES)
    assert f"{NAMES[-1]}: it has no objects here" in page.inner_text("#classes")
    assert page.locator("img, script").count() == 0
    assert page.inner_text(".gallery .file").startswith("<i>")

    pictures = page.locator(".gallery image")
    assert pictures.count() == page.locator(".gallery figure").count() > 25
    pictures.evaluate_all("images => Promise.all(images.map(image => image.decode()))")
    assert page.locator("#suspects figure").count() == min(len(report["likely_missing_labels"]), 8) > 0
    assert page.locator("#curves .chosen").count() == len(NAMES) - 1
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    assert page.eval_on_selector("#classes .scroll", "table => table.scrollWidth <= table.clientWidth")
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_rare_classes_share_a_row_of_the_matrix(show, monkeypatch):
    monkeypatch.setattr(page_module, "MOST_PLOTTED", 3)
    evaluate()
    rows = counts(show(), "#confusion tbody tr")
    assert (len(rows), sum(sum(row[:-1]) for row in rows[:4])) == (8, 36)


def test_without_images_the_page_says_what_it_lacks():
    with_images = evaluate(output="first")[1]
    assert evaluate(root="set/annotations/instances_val.json")[1]["per_class"] == with_images["per_class"]
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "<image" not in page
    assert "only their boxes are drawn" in page
    assert "evaluate a checkpoint" in page


def test_images_without_objects_and_scores_of_any_size_still_get_a_page(scene):
    Path("results.json").write_text(json.dumps([row | {"score": (row["score"] - 0.7) * 1e300} for row in scene]))
    assert evaluate()[1]["overall"]["correct"] > 0
    annotations = Path("set/annotations/instances_val.json")
    annotations.write_text(json.dumps(json.loads(annotations.read_text()) | {"annotations": []}))
    _, report = evaluate("eval.compare=results.json", "eval.target_recall=0.5")
    assert (report["interval"]["overall"], report["overall"]["recall"]) == (None, None)
    assert report["overall"]["background"] == report["overall"]["detections"] > 0


def test_a_comparison_is_paired(scene, show, capsys):
    _, same = evaluate("eval.compare=results.json")
    assert same["comparison"]["gain"]["overall"] == {"value": 0, "low": 0, "high": 0}
    assert same["interval"]["overall"]["high"] - same["interval"]["overall"]["low"] > 0.05
    assert "is not statistically significant" in capsys.readouterr().out

    Path("worse.json").write_text(json.dumps([row for row in scene if row["score"] != 0.55]))
    ours, report = evaluate("eval.compare=worse.json")
    assert "This detector is better" in show().inner_text("#comparison")
    theirs, reverse = evaluate("eval.compare=results.json", source="worse.json", output="reverse")
    gain, loss = (r["comparison"]["gain"]["overall"] for r in (report, reverse))
    assert gain["value"] == pytest.approx(ours["AP"] - theirs["AP"])
    assert 0 < gain["low"] == pytest.approx(-loss["high"])


def test_the_file_to_compare_with_is_never_overwritten(scene):
    Path("out").mkdir()
    Path("out/predictions.json").write_text(theirs := json.dumps(scene[:5]))
    evaluate("eval.compare=out/predictions.json")
    assert Path("out/predictions.json").read_text() == theirs


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["eval.store_thresholds=true"], "needs a model"),
        (["eval.compare=absent.json"], "absent.json"),
        (["eval.target_recall=90"], "target_recall"),
        (["eval.target_recall=0.9", "eval.target_precision=0.9"], "not both"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(keys, words):
    with pytest.raises(UserError, match=words):
        evaluate(*keys)
    assert not Path("out").exists()


def test_mask_figures_stand_beside_those_of_boxes(scene, show):
    def triangle(row):
        x, y, width, height = row["bbox"]
        return row | {"segmentation": [[x, y, x + width, y, x + width * (row.get("score") == 0.7), y + height]]}

    Path("results.json").write_text(json.dumps(list(map(triangle, scene))))
    evaluate()
    assert "Masks are not scored" in show().inner_text("#masks")

    labels = json.loads((file := Path("set/annotations/instances_val.json")).read_text())
    file.write_text(json.dumps(labels | {"annotations": list(map(triangle, labels["annotations"]))}))
    metrics, page = evaluate()[0], show()
    names, segm = page.locator("#classes tbody .name").all_inner_texts(), metrics["segm"]
    assert 0 < segm["AP"] < metrics["AP"]
    wanted = [figure(row["AP"]) for row in (*map(segm["per_class"].get, names), segm)]
    assert page.locator("#classes .mask").all_inner_texts() == wanted
    assert "Everything else on this page is about bounding boxes" in page.inner_text("#masks")
    for role in "truth", "found":
        assert page.locator(f".gallery path.{role}").count() == page.locator(f".gallery rect.{role}").count() > 0
    assert page.eval_on_selector("#classes .scroll", "table => table.scrollWidth <= table.clientWidth")


def test_agnostic_nms_is_suggested_only_where_objects_get_two_classes(scene):
    evaluate()
    assert "predict.agnostic_nms" not in Path("out/report.html").read_text("utf-8")
    right = [row for row in scene if row["score"] == 0.7]
    seconds = [row | {"category_id": row["category_id"] + 1, "score": 0.69} for row in right]
    Path("results.json").write_text(json.dumps(scene + seconds))
    evaluate(output="twice")
    assert "predict.agnostic_nms=true" in Path("twice/report.html").read_text("utf-8")
