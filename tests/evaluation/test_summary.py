import numpy as np
from rich.cells import cell_len

from fpn_det.evaluation.metrics import scoring
from fpn_det.evaluation.metrics.scoring import score
from fpn_det.evaluation.summary import format_headline, format_scores
from fpn_det.schema.evaluation import EvalSettings
from tests.evaluation.metrics.cases import make_split, perfect, thing


def perfect_metrics(names, protocol="coco", objects=1):
    split = make_split([thing((0, 0, 100, 100), label) for label in range(len(names))] * objects, names=names)
    return score(split, perfect(split), EvalSettings(protocol))


def test_the_twelve_figures_the_protocol_and_the_cap_are_printed():
    metrics = perfect_metrics(["a"], objects=150)
    words = " ".join(format_scores(metrics).split())
    assert "COCO protocol, up to 300 detections per image" in words
    assert "AP 1.000 AP50 1.000 AP75 1.000 APs n/a APm n/a APl 1.000" in words
    assert "AR1 0.007 AR10 0.067 AR100 1.000 ARs n/a ARm n/a ARl 1.000" in words
    assert format_headline(metrics) == "AP 1.000  AP50 1.000  (COCO protocol, up to 300 detections per image)"


def test_a_voc_figure_names_its_protocol():
    metrics = perfect_metrics(["a"], "voc07")
    assert format_headline(metrics) == "AP50 1.000  (VOC07 protocol (11 points))"
    assert format_scores(metrics).splitlines()[-1].split() == ["a", "1", "1.000"]


def test_class_names_stay_text_and_columns_stay_straight():
    names = ["café", "no", "010", "${x}", "<b>", "=1+1", "[b]", "猫と犬"]
    rows = format_scores(perfect_metrics(names)).splitlines()[-len(names) :]
    assert [row.split()[0] for row in rows] == names
    assert len(set(map(cell_len, rows))) == 1


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    assert r"\x1b[2J\n" in format_scores(perfect_metrics(["\x1b[2J\n"]))


def test_a_further_metric_is_printed_and_logged(monkeypatch):
    usual = scoring.coco_metrics
    monkeypatch.setattr(scoring, "coco_metrics", lambda *given: usual(*given) | {"F1": np.array([0.25, 0.75])})
    metrics = perfect_metrics(["a", "b"])
    assert scoring.flatten_metrics(metrics)["F1"] == 0.5
    assert "F1 0.500" in " ".join(format_scores(metrics).split())
    assert format_scores(metrics).endswith("0.750")
