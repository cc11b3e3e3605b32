import json

import pytest

import fpn_det
from fpn_det.cli import main
from fpn_det.commands.ablate import MEASURING
from fpn_det.config.settings import Overrides, compose
from fpn_det.reports.ablation_table import PAPER, markdown
from fpn_det.weights.checkpoint import read_checkpoint


def test_one_command_trains_the_rows_and_its_table_has_their_figures(arguments, tmp_path):
    # With the 30 proposals of the other tests, most rows would find nothing, and so could not differ.
    command = ["ablate", *arguments(tmp_path, "train.max_steps=2", "seed=3,4", *MEASURING)]
    assert main(command) == 0
    results = json.loads((tmp_path / "ablations.json").read_text())
    assert {row: len(runs) for row, runs in results.items()} == dict.fromkeys(PAPER, 1) | {"fpn": 2, "c4": 2}
    for row in PAPER:
        saved = read_checkpoint(tmp_path / f"{row}-seed3" / "last.pt")
        assert saved.model_settings.neck.kind == row
        assert results[row][0]["AR1000"] == saved.training["state"]["metrics"]["proposals"]["AR1000"]
    assert len({runs[0]["AR1000"] for runs in results.values()}) == 6
    again = fpn_det.evaluate(tmp_path / "c4-seed4" / "last.pt", [f"output={tmp_path / 'eval'}", "eval.report=false"])
    assert results["c4"][1]["AR100"] == again["proposals"]["AR100"] != again["AR100"]
    assert (tmp_path / "ablations.png").read_bytes().startswith(b"\x89PNG")


def test_the_table_has_the_mean_the_spread_and_the_papers_figure():
    def run(value):
        return dict.fromkeys(["AR100", "AR1000", "AR1000m", "AR1000l", "AP50", "AP", "APm", "APl"], value) | {
            "AR1000s": None,
            "APs": None,
        }

    page = markdown({"fpn": [run(0.2), run(0.21), run(0.25)], "c5": [run(0.1)]}, "plot.png")
    assert "| (c) FPN | 3 | 22.0±2.5 (56.9) | 22.0±2.5 (33.9) | n/a (17.8) |" in page
    assert "| (b) C5 alone | 1 | 10.0 (36.3) | 10.0 (44.9) |" in page


@pytest.mark.parametrize("row", PAPER)
def test_a_model_group_makes_a_row_small_and_leaves_it_that_row(row):
    model = compose(f"paper/{row}", Overrides.read(["model=small"])).model
    assert (model.neck.kind, model.neck.channels, model.roi.head) == (row, 128, "conv5" if row == "c4" else "fc")
