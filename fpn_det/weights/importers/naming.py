"""What the rows of an imported classifier stand for."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from fpn_det.data.read.draft import clean_name
from fpn_det.errors import UserError
from fpn_det.records import Classes

log = logging.getLogger(__name__)

UNUSED = "N/A"  # torchvision's name for an id that COCO skips
LAST_COCO_ID = 90


@cache
def coco_ids() -> dict[str, int]:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights  # slow, and `train` seldom needs it

    slots = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    return {name: id for id, name in enumerate(slots, 1) if name != UNUSED}


def name_rows(count: int, first_id: int, given: Sequence[str] | None, stored: Any, source: str) -> list[str]:
    """A name for each of `count` rows, background aside: from `convert.classes`, the file, COCO, or else its id."""
    if given is not None:
        if not (names := _fit(given, count, first_id)):
            raise UserError(
                f"convert.classes has {len(given)} names, but {source} has {count} classes besides background. "
                "Give one name for each, in order, and no name twice."
            )
        return names
    if isinstance(stored, list | tuple) and all(isinstance(name, str) for name in stored):
        if names := _fit(stored, count, first_id):
            spaced = [name.replace("_", " ") for name in names]
            return spaced if spaced == list(coco_ids()) else names
        log.warning(f"The {len(stored)} class names in {source} do not fit its {count} classes, and are not used.")
    elif names := _fit(list(coco_ids()), count, first_id):
        log.info(
            f"{source} has no class names, but has as many classes as COCO. "
            "If they are not COCO's, set convert.classes=[...]."
        )
        return names
    log.warning(f"The classes of {source} are numbered from {first_id}. To name them, set convert.classes=[cat,dog].")
    return [str(id) for id in range(first_id, first_id + count)]


def name_retinanet_rows(count: int, given: Sequence[str] | None, source: str) -> list[str]:
    """torchvision's has no background. Many leave label 0 unused as if it had, and the file does not show who did."""
    if count == LAST_COCO_ID + 1 and (given is None or len(given) == len(coco_ids())):
        return [UNUSED, *name_rows(LAST_COCO_ID, 1, given, None, source)]
    if given is None:
        return name_rows(count, 0, None, None, source)
    if len(given) != count:
        raise UserError(
            f"convert.classes has {len(given)} names, but the RetinaNet in {source} has {count} outputs. Give a name "
            f"for each label from 0 to {count - 1}, and {UNUSED} for one that training never used: "
            f"convert.classes=[{UNUSED},cat,dog] if your labels began at 1."
        )
    names = [UNUSED if name.strip("_ ").lower() == "background" else name for name in given]
    return name_rows(count, 0, names, None, source)


def _fit(listed: Sequence[str], count: int, first_id: int) -> list[str] | None:
    names = [clean_name(name) for name in listed]
    if len(names) == count + 1 and "background" in names[0].lower():
        names = names[1:]
    if first_id and (len(names), count) == (len(coco_ids()), LAST_COCO_ID):
        by_id = dict(zip(coco_ids().values(), names, strict=True))
        names = [by_id.get(id, UNUSED) for id in range(1, LAST_COCO_ID + 1)]
    uses = Counter(name for name in names if name != UNUSED)
    return names if len(names) == count and set(uses.values()) == {1} and "" not in uses else None


def classes_of(rows: Sequence[str], first_id: int) -> Classes:
    """Those of the rows that are in use, with COCO's ids for COCO's classes and else the library's labels."""
    ids = {name: id for id, name in enumerate(rows, first_id) if name != UNUSED}
    ids = coco_ids() if list(ids) == list(coco_ids()) else ids
    return Classes(tuple(ids), tuple(ids.values()))
