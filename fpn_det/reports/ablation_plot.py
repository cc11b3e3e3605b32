"""The ablations as bars, by object size."""

import io
from statistics import fmean

from matplotlib.figure import Figure

from fpn_det.reports.ablation_table import PAPER, Results, measured, published

SIZES = {"": "all", "s": "small", "m": "medium", "l": "large"}


def plot(results: Results) -> bytes:
    """A PNG with a panel for each measure and size."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    places = range(len(results))
    for panels, measure in zip(
        figure.subplots(2, len(SIZES), sharex="row", sharey=True), ("AR1000", "AP"), strict=True
    ):
        for panel, (suffix, size) in zip(panels, SIZES.items(), strict=True):
            key = measure + suffix
            values = [measured(results, row, key) for row in results]
            colours = ["#2a6fb0" if row == "fpn" else "#9dbfdf" for row in results]
            bars = panel.barh(places, [fmean(seeds or [0]) for seeds in values], color=colours)
            repeats = [(value, place) for place, seeds in enumerate(values) for value in seeds if len(seeds) > 1]
            [ticks] = panel.plot([value for value, _ in repeats], [place for _, place in repeats], "k|")
            [marks] = panel.plot([published(row, key) for row in results], places, "D", color="#d9822b", markersize=5)
            panel.set_title(f"{measure}, {size} objects" + ("" if any(values) else " (none)"), fontsize=10)
            panel.spines[["top", "right"]].set_visible(False)
    panel.set_yticks(places, [PAPER[row].name for row in results])
    panel.invert_yaxis()
    labels = ["measured", "each of several seeds", "the paper, ResNet-50 on COCO"]
    figure.legend([bars[0], ticks, marks], labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png.getvalue()
