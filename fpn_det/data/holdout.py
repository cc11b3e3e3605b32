"""Making a validation split for data that has none."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.draft import Draft
from fpn_det.data.duplicates import copy_links, equal_links, group, lookalike_links

MAX_IMAGES = 5000


def hold_out(draft: Draft, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Choose images by their content and the seed, with copies on one side and every class on both where possible."""
    count = len(draft.entries)
    if count < 2:
        return np.zeros(count, np.bool_)
    target = min(max(round(count * fraction), 1), count - 1, MAX_IMAGES)
    copies = copy_links(draft.entries)
    # Roboflow names the augmented versions of a picture `<picture>.rf.<hash>`.
    versions = equal_links(str(entry.path).partition(".rf.")[0] for entry in draft.entries)
    groups = group(count, copies, versions, lookalike_links(draft.entries))
    if np.bincount(groups).max() > count - target:  # a fixed camera makes everything look alike
        groups = copies[1] if copies[1].any() else np.arange(count)

    sizes = Counter(groups.tolist())
    lots: dict[int, bytes] = {}
    for entry, number in zip(draft.entries, groups.tolist(), strict=True):
        lot = hashlib.sha256(f"{seed} {entry.facts and entry.facts.digest}".encode()).digest()
        lots[number] = min(lot, lots.get(number, lot))
    order = sorted(lots, key=lots.__getitem__)
    classes = defaultdict(set)
    for number, label in zip(groups[draft.owners].tolist(), draft.objects.labels.tolist(), strict=True):
        classes[number].add(label)
    holders = defaultdict(list)
    for number in order:
        for label in classes[number]:
            holders[label].append(number)

    chosen: set[int] = set()
    in_training = {label: len(numbers) for label, numbers in holders.items()}
    held = 0

    def take(numbers: Iterable[int], room: int, just_one: bool = False) -> None:
        nonlocal held
        for number in numbers:
            if (
                number not in chosen
                and held + sizes[number] <= room
                and all(in_training[c] > 1 for c in classes[number])
            ):
                chosen.add(number)
                held += sizes[number]
                for label in classes[number]:
                    in_training[label] -= 1
                if just_one:
                    return

    for label in sorted(holders, key=lambda label: (len(holders[label]), label)):
        if in_training[label] == len(holders[label]):
            take(holders[label], max(target, count // 2), just_one=True)
    take(order, target)
    return np.isin(groups, list(chosen) or [min(order, key=sizes.__getitem__)])
