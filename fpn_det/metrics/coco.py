"""The COCO protocol. A library does the matching; this file keeps it clear of its traps."""

import contextlib
import io
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

from fpn_det.metrics.boxes import to_xywh
from fpn_det.records import Predictions, Split
from fpn_det.schema.evaluation import Scorer

# Larger than any size range. Such an object is neither missed nor found, and unlike a crowd it is matched by IoU.
IGNORED_AREA = 1e11


def coco_figures(split: Split, predictions: Predictions, cap: int, scorer: Scorer) -> dict[str, NDArray[np.float64]]:
    """The 12 figures, each [classes], with NaN where there is no ground truth."""
    # Ids start at 1, because 0 means "unmatched" to the scorers. Their order, which breaks ties in score, is kept.
    image_ids = split.ids.argsort().argsort() + 1
    objects = split.objects
    truth = {
        "image_id": image_ids[split.owners],
        "category_id": objects.labels + 1,
        "bbox": to_xywh(objects.boxes),
        "area": np.where(objects.difficult, IGNORED_AREA, objects.areas),
        "iscrowd": objects.crowd,
    }
    found = [image_ids[predictions.images], to_xywh(predictions.boxes), predictions.scores, predictions.labels + 1]
    images = [{"id": number + 1, "height": 1, "width": 1} for number in range(len(split))]
    categories = [{"id": number, "name": name} for number, name in enumerate(split.classes.names, 1)]

    evaluator = (_hotcoco if scorer == "hotcoco" else _pycocotools)(images, categories, truth, np.column_stack(found))
    evaluator.params.maxDets = [1, 10, cap]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator.evaluate()
        evaluator.accumulate()

    # The scorers' own summary looks for a cap of exactly 100, so read their arrays: [IoU, class, size, cap].
    arrays = evaluator.eval
    ap, ar = (np.where(x < 0, np.nan, x) for x in (arrays["precision"].mean(1), arrays["recall"]))
    figures = {"AP": ap[..., 0, -1].mean(0), "AP50": ap[0, :, 0, -1], "AP75": ap[5, :, 0, -1]}
    figures |= {f"AP{size}": ap[..., index, -1].mean(0) for index, size in enumerate("sml", 1)}
    figures |= {f"AR{limit}": ar[..., 0, index].mean(0) for index, limit in enumerate((1, 10, 100))}
    figures |= {f"AR{size}": ar[..., index, -1].mean(0) for index, size in enumerate("sml", 1)}
    return figures


Rows = list[dict[str, Any]]


def _hotcoco(images: Rows, categories: Rows, truth: dict[str, NDArray[Any]], found: NDArray[np.float64]) -> Any:
    columns = truth["image_id"], truth["category_id"], truth["bbox"]
    labelled = hotcoco.COCO.from_arrays(images, categories, *columns, area=truth["area"], iscrowd=truth["iscrowd"])
    return hotcoco.COCOeval(labelled, labelled.load_res(found), "bbox")


def _pycocotools(images: Rows, categories: Rows, truth: dict[str, NDArray[Any]], found: NDArray[np.float64]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    rows = zip(*(column.tolist() for column in truth.values()), strict=True)
    annotations = [dict(zip(truth, row, strict=True), id=number) for number, row in enumerate(rows, 1)]
    with contextlib.redirect_stdout(io.StringIO()):
        labelled = COCO()
        labelled.dataset = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
        labelled.createIndex()
        return COCOeval(labelled, labelled.loadRes(found) if len(found) else COCO(), "bbox")
