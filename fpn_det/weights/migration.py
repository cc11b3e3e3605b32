"""Bring what an earlier format stored up to the present one."""

from typing import Any

FORMAT = 2


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    if content["format"] == 1:
        for model in content.get("architecture"), (content.get("settings") or {}).get("model"):
            if isinstance(model, dict) and isinstance(roi := model.get("roi"), dict):
                moved = "score_threshold", "nms_iou", "min_side", "max_detections"
                model["detect"] = {key: roi.pop(key) for key in moved if key in roi}
                model["kind"] = "rpn" if model.pop("proposals_only", False) else "faster_rcnn"
    return content
