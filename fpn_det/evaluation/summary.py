"""Format metrics as plain text."""

from collections.abc import Sequence

from rich.cells import cell_len

from fpn_det.evaluation.metrics.scoring import Metrics, metric_names, primary_metric
from fpn_det.progress import printable

PROTOCOLS = {"coco": "COCO protocol", "voc07": "VOC07 protocol (11 points)", "voc12": "VOC12 protocol (all points)"}
PRECISIONS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
RECALLS = ("AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def format_headline(metrics: Metrics) -> str:
    """One line with the main metrics and their protocol."""
    parts = ("", metrics), ("mask ", metrics.get("segm", {}))
    figures = (f"{kind}{key} {figure(part[key])}" for kind, part in parts for key in PRECISIONS[:2] if key in part)
    return "  ".join([*figures, f"({describe_protocol(metrics)})"])


def format_scores(metrics: Metrics) -> str:
    """The protocol, every overall metric, a row for each class, and the proposals' recall if it was measured."""
    title = f"{metrics['split']}, {metrics['images']:,} images: {describe_protocol(metrics)}"
    if segm := metrics.get("segm"):
        parts = [title, f"Boxes\n{_tables(metrics)}", f"Masks\n{_tables(segm)}"]
        if unmasked := segm["objects_without_masks"]:
            parts.append(f"Objects that have no mask, and are left out of the mask metrics: {unmasked:,}")
    else:
        parts = [title, _tables(metrics)]
    if "per_set" in metrics:
        parts.append(table(set_rows(metrics)))
    if metrics.get("partly_labelled"):
        parts.append("Each class is evaluated only on the images whose data set or file labels it.")
    if unseen := metrics.get("unseen"):
        learned = metrics["images"] - unseen["images"]
        key = primary_metric(metrics)
        parts.append(
            f"The model was trained on {learned:,} of these images, or on duplicates of them. "
            f"On the other {unseen['images']:,}, {key} is {figure(unseen[key])}."
        )
    if reason := metrics.get("segm_skipped"):
        parts.append(f"Masks are not scored: {printable(reason)}.")
    if absent := [printable(name) for name, row in metrics["per_class"].items() if not row["objects"]]:
        parts.append(f"These classes have no objects in this split, so their metrics are n/a: {', '.join(absent)}")
    if recall := metrics.get("proposals"):
        rows = [[key, *(figure(recall[key + size]) for size in ("", "s", "m", "l"))] for key in ("AR100", "AR1000")]
        corner = f"proposals (up to {recall['max_proposals']} per image)"
        parts.append(table([[corner, "all", "small", "medium", "large"], *rows]))
    return "\n\n".join(parts)


def set_rows(metrics: Metrics) -> list[list[str]]:
    """A heading, and a row for each of the joined sets."""
    keys = [key for key in (*PRECISIONS[:3], "AR100") if key in metrics]
    rows = [["set", "images", "objects", *keys, *(["mask AP"] if "segm" in metrics else [])]]
    for name, own in metrics["per_set"].items():
        objects = sum(row["objects"] for row in own["per_class"].values())
        rows.append([printable(name), f"{own['images']:,}", f"{objects:,}", *(figure(own[key]) for key in keys)])
        if "segm" in metrics:
            rows[-1].append(figure(own["segm"]["AP"]))
    return rows


def _tables(metrics: Metrics) -> str:
    groups = [[key for key in group if key in metrics] for group in (PRECISIONS, RECALLS)]
    others = [key for key in metric_names(metrics) if key not in PRECISIONS + RECALLS]
    overall = [[f"{key:<5} {figure(metrics[key]):>5}" for key in group] for group in groups if group]
    columns = [key for key in (*PRECISIONS, "AR100", *others) if key in metrics]
    by_class = [
        [printable(name), f"{row['objects']:,}", *(figure(row[key]) for key in columns)]
        for name, row in metrics["per_class"].items()
        if row["objects"]
    ]
    lines = [table(overall, gap=3), *(f"{key:<5} {figure(metrics[key]):>5}" for key in others)]
    return "\n".join(lines) + f"\n\n{table([['class', 'objects', *columns], *by_class])}"


def describe_protocol(metrics: Metrics) -> str:
    cap = metrics["max_detections"]
    rules = " with LVIS's rules" if metrics.get("federated") else ""
    return PROTOCOLS[metrics["protocol"]] + rules + (f", up to {cap} detections per image" if cap else "")


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def table(rows: Sequence[Sequence[str]], gap: int = 2) -> str:
    """Format a table, with the first column aligned left and the others right, by their width on a terminal."""
    first, *others = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name + " " * (first - cell_len(name)) + "".join(map(str.rjust, cells, (width + gap for width in others)))
        for name, *cells in rows
    )
