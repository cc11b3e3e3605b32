"""For LVIS and joined sets: an unmatched detection is a false positive only where its class is fully labelled."""

from dataclasses import replace

import hotcoco
import numpy as np
from numpy.typing import NDArray

from fpn_det.geometry.pairs import places
from fpn_det.inference.instances import SplitInstances
from fpn_det.masks.rle import NO_MASK, encode, invert
from fpn_det.records import Objects, Rles, Split

EVERYWHERE = [-(2.0**24), -(2.0**24), 2.0**24, 2.0**24]


def is_unverified(split: Split, found: SplitInstances) -> NDArray[np.bool_]:
    """The detections of classes that may have unlabelled objects in their images."""
    if split.federated is None:
        return np.zeros(len(found.scores), np.bool_)
    lists = split.federated.lists_of(split.ids)[found.images]
    classes = len(split.classes)
    return (lists >= 0) & ~np.isin(lists * classes + found.labels, split.federated.exhaustive @ [classes, 1])


def is_among_best(found: SplitInstances, cap: int) -> NDArray[np.bool_]:
    """Flag the detections within LVIS's limit, which is per image over all classes. COCO's is per class."""
    order = (-found.scores).argsort(kind="stable")
    best = np.empty(len(order), np.bool_)
    best[order] = places(found.images[order]) < cap
    return best


def as_coco(split: Split, found: SplitInstances, cap: int, masks: bool) -> tuple[Split, SplitInstances]:
    """Labels and detections on which COCO's rules give LVIS's metrics, for the boxes or for the `masks`.

    A class that is labelled in part gets a crowd over the whole image, so that unmatched detections are ignored.
    """
    if split.is_lvis:
        found = found[is_among_best(found, cap)]
    classes = len(split.classes)
    unverified = is_unverified(split, found)
    groups = found.images * classes + found.labels
    # No crowd is needed where there is nothing to find, and none can excuse a detection that covers nothing.
    may_hit = unverified & np.isin(groups, split.owners * classes + split.objects.labels)
    may_hit[may_hit] = _covers_something(split, found[may_hit], masks)
    owners, labels = np.divmod(np.unique(groups[may_hit]), classes)
    return _with_crowds(split, owners, labels, masks), found[~unverified | may_hit]


def _covers_something(split: Split, found: SplitInstances, masks: bool) -> NDArray[np.bool_]:
    if not masks:
        return np.asarray((found.boxes[:, 2:] > found.boxes[:, :2]).all(1))
    sized = zip(split.sizes[found.images].tolist(), found.rles or (), strict=True)
    return np.array([hotcoco.mask.area({"size": size, "counts": rle}) > 0 for size, rle in sized], np.bool_)


def _with_crowds(split: Split, owners: NDArray[np.int64], labels: NDArray[np.int64], masks: bool) -> Split:
    objects = split.objects
    count = len(owners)
    filled = (invert(encode(NO_MASK, *size), *size) for size in split.sizes[owners].tolist())
    joined = Objects(
        np.vstack([objects.boxes, np.tile(EVERYWHERE, (count, 1))]),
        np.append(objects.labels, labels),
        np.append(objects.areas, np.ones(count)),
        np.append(objects.crowd, np.ones(count, np.bool_)),
        np.append(objects.difficult, np.zeros(count, np.bool_)),
        Rles.of([*(objects.masks or ()), *filled]) if masks else None,
    )
    owners = np.append(split.owners, owners)
    starts = np.append(0, np.bincount(owners, minlength=len(split)).cumsum())
    return replace(split, starts=starts, objects=joined[owners.argsort(kind="stable")])
