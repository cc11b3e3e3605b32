"""The measured rows beside the paper's (Lin et al., 2017, tables 1 to 3: ResNet-50 on COCO)."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from rich.table import Column, Table

Results = dict[str, list[dict[str, float | None]]]  # each row's metrics, from 0 to 1, for each seed

TABLES = {
    "Recall of proposals": ("AR100", "AR1000", "AR1000s", "AR1000m", "AR1000l"),
    "Precision of detections": ("AP50", "AP", "APs", "APm", "APl"),
}
COLUMNS = [key for keys in TABLES.values() for key in keys]
NOTE = (
    "Values are in points (0 to 100), from each run's last step: the mean over seeds ± half their range. "
    "In brackets is the paper's result for ResNet-50 on COCO. "
    "The paper's AP in rows (d) to (f) uses the proposals of row (c), but here each row uses its own."
)


class Row(NamedTuple):
    name: str
    figures: tuple[float, ...]  # in the order of COLUMNS


# AR is from table 1. AP is from table 3 for the rows that it has, and else from table 2.
PAPER = {
    "c4": Row("(a) C4 alone", (36.1, 48.3, 32.0, 58.7, 62.2, 53.1, 31.6, 13.2, 35.6, 47.1)),
    "c5": Row("(b) C5 alone", (36.3, 44.9, 25.3, 55.5, 64.2, 51.7, 28.0, 9.6, 31.9, 43.1)),
    "fpn": Row("(c) FPN", (44.0, 56.3, 44.9, 63.4, 66.2, 56.9, 33.9, 17.8, 37.7, 45.8)),
    "no_top_down": Row("(d) no top-down", (37.4, 49.5, 30.5, 59.9, 68.0, 44.9, 24.9, 10.9, 24.4, 38.5)),
    "no_lateral": Row("(e) no laterals", (34.5, 46.1, 26.5, 57.4, 64.7, 54.0, 31.3, 13.3, 35.2, 45.3)),
    "finest": Row("(f) finest level", (38.4, 51.3, 35.1, 59.7, 67.6, 56.3, 33.4, 17.3, 37.3, 45.6)),
}


def published(row: str, key: str) -> float:
    return PAPER[row].figures[COLUMNS.index(key)]


def measured(results: Results, row: str, key: str) -> list[float]:
    """A metric in points, for each seed. The list is empty if the data has no object of that size."""
    return [100 * value for run in results[row] if (value := run[key]) is not None]


def markdown(results: Results, picture: str) -> str:
    lines = ["# The paper's ablations", "", NOTE, "", f"![A bar chart of the metrics below]({picture})"]
    for title, keys in TABLES.items():
        rows = [["Row", "Seeds", *keys], ["---"] * (len(keys) + 2), *_cells(results, keys, " ")]
        lines += ["", f"## {title}", "", *(f"| {' | '.join(cells)} |" for cells in rows)]
    return "\n".join(lines) + "\n"


def terminal_tables(results: Results) -> Iterator[Table | str]:
    for title, keys in TABLES.items():
        columns = (Column(key, justify="right") for key in ("seeds", *keys))
        table = Table("", *columns, title=title, title_justify="left", box=None, pad_edge=False)
        for cells in _cells(results, keys, "\n"):
            table.add_row(*cells)
        yield table
    yield NOTE


def _cells(results: Results, keys: tuple[str, ...], gap: str) -> Iterator[list[str]]:
    for row, runs in results.items():
        cells = [f"{_summary(measured(results, row, key))}{gap}({published(row, key):.1f})" for key in keys]
        yield [PAPER[row].name, str(len(runs)), *cells]


def _summary(values: list[float]) -> str:
    if not values:
        return "n/a"
    return f"{fmean(values):.1f}" + (f"±{(max(values) - min(values)) / 2:.1f}" if len(values) > 1 else "")
