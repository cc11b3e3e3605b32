"""The COCO metrics. A library does the matching, and this file prepares its input to avoid its pitfalls."""

import contextlib
import io
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

from fpn_det.evaluation.metrics.federated import as_coco
from fpn_det.geometry.boxes import to_xywh
from fpn_det.inference.instances import SplitInstances
from fpn_det.records import Rles, Split
from fpn_det.schema.evaluation import Scorer

# Larger than any size range. Such an object is neither missed nor found, and unlike a crowd it is matched by IoU.
IGNORED_AREA = 1e11

Rows = list[dict[str, Any]]
PerClassMetrics = dict[str, NDArray[np.float64]]
Columns = dict[str, NDArray[Any]]


def coco_metrics(
    split: Split, predictions: SplitInstances, cap: int, scorer: Scorer, masks: bool = False
) -> PerClassMetrics:
    """The 12 metrics of the boxes or of the `masks`, each [classes], with NaN where there is no ground truth."""
    if split.federated:
        split, predictions = as_coco(split, predictions, cap, masks)
    # Ids start at 1, because 0 means "unmatched" to the scorers. Their order, which breaks ties in score, is kept.
    image_ids = split.ids.argsort().argsort() + 1
    objects = split.objects
    images = _rows({"id": image_ids, "height": split.sizes[:, 0], "width": split.sizes[:, 1]})
    categories = [{"id": number, "name": name} for number, name in enumerate(split.classes.names, 1)]
    truth: Columns = {
        "id": np.arange(len(objects)) + 1,
        "image_id": image_ids[split.owners],
        "category_id": objects.labels + 1,
        "area": np.where(objects.difficult, IGNORED_AREA, objects.areas),
        "iscrowd": objects.crowd,
    }
    found: Columns = {
        "image_id": image_ids[predictions.images],
        "category_id": predictions.labels + 1,
        "score": predictions.scores,
    }
    if masks:  # without a bbox, a detection's size is its mask's area
        truth["segmentation"] = _segmentations(objects.masks, split.sizes[split.owners])
        found["segmentation"] = _segmentations(predictions.rles, split.sizes[predictions.images])
    else:
        truth["bbox"] = to_xywh(objects.boxes)
        found["bbox"] = to_xywh(predictions.boxes)

    evaluator = _evaluator(scorer, images, categories, truth, found)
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


def _evaluator(scorer: Scorer, images: Rows, categories: Rows, truth: Columns, found: Columns) -> Any:
    if scorer == "hotcoco" and "bbox" in truth:  # straight from the arrays, which is several times faster
        columns = truth["image_id"], truth["category_id"], truth["bbox"]
        boxes = hotcoco.COCO.from_arrays(images, categories, *columns, area=truth["area"], iscrowd=truth["iscrowd"])
        results = np.column_stack([found[key] for key in ("image_id", "bbox", "score", "category_id")])
        return hotcoco.COCOeval(boxes, boxes.load_res(results), "bbox")

    dataset = {"info": {}, "images": images, "categories": categories, "annotations": _rows(truth)}
    if scorer == "hotcoco":
        masks = hotcoco.COCO(dataset)
        return hotcoco.COCOeval(masks, masks.load_res(_rows(found)), "segm")

    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        labelled = COCO()
        labelled.dataset = dataset
        labelled.createIndex()
        detected = labelled.loadRes(_rows(found)) if len(found["score"]) else COCO()
        return COCOeval(labelled, detected, "bbox" if "bbox" in truth else "segm")


def _rows(columns: Columns) -> Rows:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _segmentations(masks: Rles | None, sizes: NDArray[np.int64]) -> NDArray[np.object_]:
    return np.array([{"size": size, "counts": rle} for size, rle in zip(sizes.tolist(), masks or (), strict=True)])
