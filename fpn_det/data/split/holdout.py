"""Making a validation split for data that has none.

Each group of related images has a key from 0 to 1, and is held out if that is below `data.val_fraction`.
A key comes from the group alone, so other images, the order of the files and the seed do not affect it.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.read.draft import Draft, Entry
from fpn_det.data.split.groups import connect, is_version, relate, source_name, split_number
from fpn_det.data.split.history import Mask

NEARLY_ALL = 0.8  # a group with more of the images leaves too little for the other side
MANY = 50  # a class with this many images should be validated, even if they form one group
GOLDEN_RATIO = (5**0.5 - 1) / 2


def hold_out(draft: Draft, fraction: float, user_groups: Sequence[str], trained: Mask, held_out: Mask) -> Mask:
    """Choose the validation images. Those that an earlier run `trained` on or `held_out` stay, with their groups."""
    count = len(draft.entries)
    if count < 2:
        return np.zeros(count, np.bool_)
    groups, keys = _keyed_groups(draft, user_groups)
    # A group with most of the images is needed for training.
    chosen = (keys < fraction) & (np.bincount(groups) <= max(0.5, fraction) * count)
    chosen[groups[held_out]] = True
    chosen[groups[trained]] = False
    free = np.ones(len(keys), np.bool_)
    free[groups[trained | held_out]] = False
    _fill_both_sides(chosen, [group for group in keys.argsort(kind="stable").tolist() if free[group]], groups, draft)
    # New images may join two old groups. That moves neither, unless the user says that they are one.
    learned = {name for name, known in zip(user_groups, trained, strict=True) if name and known}
    stays = held_out & np.array([name not in learned for name in user_groups])
    return np.asarray(chosen[groups] | stays)


def _keyed_groups(draft: Draft, user_groups: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Each image's group, and each group's key."""
    entries = draft.entries
    count = len(entries)
    tiers = relate(entries, user_groups)
    # One clip or a fixed camera links nearly everything. Such a group drops its weakest links until it splits.
    depths = np.full(count, len(tiers))
    for depth in range(len(tiers), 0, -1):
        links = [tier.links[:, depths[tier.links[0]] > rank] for rank, tier in enumerate(tiers)]
        groups = connect(count, *links)
        # Copies and versions of one image are separated only if there is no other image at all.
        crowded = _crowded(groups, draft) if tiers[depth - 1].is_guess else np.full(count, not groups.any())
        crowded &= depths == depth
        if depth == 1 or not crowded.any():
            break
        depths[crowded] = depth - 1

    members = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        members[group].append(index)
    keys = np.zeros(len(members))
    for group, indices in members.items():
        kept = tiers[: depths[indices[0]]]
        if name := next((name for tier in (tiers[0], *kept[::-1]) if (name := tier.name_of(indices))), ""):
            keys[group] = _name_key(name)
        else:
            by_looks = any(tier.is_guess for tier in kept)
            keys[group] = _picture_key(min((entries[index] for index in indices), key=_seniority), by_looks)
    return groups, keys


def _crowded(groups: NDArray[np.int64], draft: Draft) -> Mask:
    """The images of the groups that hold nearly all the data, or nearly all of a large class."""
    crowded = np.bincount(groups) > NEARLY_ALL * len(groups)
    labels, images = np.divmod(np.unique(draft.objects.labels * len(groups) + draft.owners), len(groups))
    pairs, counts = np.unique(labels * len(groups) + groups[images], return_counts=True)
    pair_labels, pair_groups = np.divmod(pairs, len(groups))
    crowded[pair_groups[(counts >= MANY) & (counts > NEARLY_ALL * np.bincount(labels)[pair_labels])]] = True
    return np.asarray(crowded[groups])


def _seniority(entry: Entry) -> tuple[bool, int, str, int, str]:
    """A sort key that puts the likely original first. Copies get longer names, and later frames higher numbers."""
    name = source_name(entry)
    path = entry.path or entry.name
    return is_version(entry), len(name), name, len(path), path


def _picture_key(entry: Entry, by_looks: bool) -> float:
    if is_version(entry):  # augmentation has changed its appearance
        return _name_key(source_name(entry))
    assert entry.facts
    return entry.facts.key if by_looks and entry.facts.key is not None else _hash(entry.facts.digest)


def _name_key(name: str) -> float:
    """A key from a name.

    Golden-ratio steps spread evenly, so about two of `clip1` to `clip10` are held out, never none.
    """
    numbered = split_number(name)
    if numbered and numbered.number < 1000:
        return float((_hash(numbered.series) + numbered.number * GOLDEN_RATIO) % 1)
    return _hash(name)


def _hash(text: str) -> float:
    return int.from_bytes(hashlib.sha256(ascii(text).encode()).digest()[:6], "big") / 2**48


def _fill_both_sides(chosen: Mask, free: list[int], groups: NDArray[np.int64], draft: Draft) -> None:
    """If a split lacks a class, move to it the `free` group whose key was closest. Training has priority."""
    anything = -1  # a class that every group has, so that no side is empty
    classes: dict[int, set[int]] = {group: {anything} for group in range(len(chosen))}
    for group, label in zip(groups[draft.owners].tolist(), draft.objects.labels.tolist(), strict=True):
        classes[group].add(label)
    totals = Counter(label for labels in classes.values() for label in labels)
    in_val = Counter(label for group in np.flatnonzero(chosen).tolist() for label in classes[group])
    names = [category.name for category in draft.categories]
    rarest_first = [*sorted(totals.keys() - {anything}, key=lambda label: (totals[label], names[label])), anything]
    holders = defaultdict(list)
    for group in free:
        for label in classes[group]:
            holders[label].append(group)

    for label in rarest_first:
        if in_val[label] == totals[label] and holders[label]:
            chosen[holders[label][-1]] = False
            in_val.subtract(classes[holders[label][-1]])
    sizes = np.bincount(groups)
    for label in rarest_first:
        if in_val[label]:
            continue
        spare = [group for group in holders[label] if all(totals[c] - in_val[c] > 1 for c in classes[group])]
        if label == anything:
            spare = spare or sorted(free, key=sizes.__getitem__)[: len(chosen) - 1]
        else:
            spare = [group for group in spare if 2 * (sizes[chosen].sum() + sizes[group]) <= len(groups)]
        if spare:
            group = min(spare, key=lambda group: 2 * sizes[group] > len(groups))
            chosen[group] = True
            in_val.update(classes[group])
