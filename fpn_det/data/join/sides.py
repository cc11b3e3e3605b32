"""Make a validation split for each set that has none. An image that sets share gets the same split in all."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.join.roots import Member
from fpn_det.data.read.draft import Draft
from fpn_det.data.split.appearance import find_copies
from fpn_det.data.split.groups import connect, equal_links, name_groups, same_files, thumbnails_of, versions
from fpn_det.data.split.history import History, Mask, Pictures
from fpn_det.data.split.holdout import hold_out
from fpn_det.data.split.splits import divide
from fpn_det.data.verify.problems import Findings
from fpn_det.schema.data import SPLITS, DataSettings

Part = tuple[Member, str, Draft]  # a set's split


def make_vals(
    members: Sequence[Member],
    settings: DataSettings,
    held_out: Sequence[str] | None,
    history: History | None,
    findings: Findings,
) -> None:
    """Split each set separately, so that other sets affect only the images that they share with it."""
    if not any(member.needs_val for member in members):
        return
    parts = [(member, split, draft) for member in members for split, draft in member.drafts.items() if split in SPLITS]
    chosen = _choose(parts, settings, held_out, history)
    has_own = any(split == "val" for _, split, _ in parts)
    if (history or held_out) and not has_own and not any(map(np.any, chosen.values())):
        what = "the model was trained on every group of these images, and so on the validation split too"
        findings.add(
            "warning",
            "validation_split_seen",
            "data.root",
            what,
            "The validation metrics will look better than they are.",
        )
        chosen = _choose(parts, settings, None, None)
    how = f"chosen by their content, with related images kept together (data.val_fraction={settings.val_fraction:g})"
    for member in members:
        if member.needs_val:
            member.drafts |= divide(member.drafts["train"], chosen[member.name], how, findings)


def _choose(
    parts: Sequence[Part], settings: DataSettings, held_out: Sequence[str] | None, history: History | None
) -> dict[str, Mask]:
    """The validation images of each set that needs some. The sets' own splits come first, and then earlier roots."""
    user_groups = [name_groups(draft, settings.group_by, Findings()) for _, _, draft in parts]
    twins = _twins(parts, user_groups)
    is_first = list(_first_appearances(parts))
    in_train = np.zeros(sum(map(len, twins)), np.bool_)
    in_val = np.zeros_like(in_train)
    for index, (member, split, _) in enumerate(parts):
        if not (member.needs_val and split == "train"):
            (in_train if split == "train" else in_val)[twins[index][is_first[index]]] = True

    chosen = {}
    earlier = _earlier_sides(parts, is_first, held_out or (), history)
    for index, (member, split, pool) in enumerate(parts):
        if member.needs_val and split == "train":
            own = twins[index]
            was_trained, was_held_out = earlier[index]
            trained = in_train[own] | (was_trained & ~in_val[own])
            held = (in_val[own] | was_held_out) & ~trained
            val = hold_out(pool, settings.val_fraction, user_groups[index], trained, held) | held
            in_train[own[is_first[index] & ~val]] = True
            in_val[own[is_first[index] & val]] = True
            chosen[member.name] = val
    return chosen


def _by_part(values: NDArray[Any], parts: Sequence[Part]) -> list[NDArray[Any]]:
    return np.split(values, list(accumulate(len(draft.entries) for _, _, draft in parts))[:-1])


def _twins(parts: Sequence[Part], user_groups: Sequence[Sequence[str]]) -> list[NDArray[np.int64]]:
    """A number for each image, which it shares with its copies and versions and with its group, in any set."""
    entries = [entry for _, _, draft in parts for entry in draft.entries]
    thumbnails = thumbnails_of(entries)
    groups = equal_links(name for names in user_groups for name in names)
    links = groups, same_files(entries), versions(entries), find_copies(thumbnails, thumbnails)
    return _by_part(connect(len(entries), *links), parts)


def _first_appearances(parts: Sequence[Part]) -> Iterator[Mask]:
    """Flag the images that no earlier root has. The others keep the split that they have there."""
    homes: dict[str, Member] = {}
    for member, _, draft in parts:
        yield np.array([homes.setdefault(digest, member) is member for digest in draft.digests], np.bool_)


def _earlier_sides(
    parts: Sequence[Part], is_first: Sequence[Mask], held_out: Sequence[str], history: History | None
) -> list[tuple[Mask, Mask]]:
    """Which images a checkpoint's run trained on, and which it held out."""
    pictures = Pictures.of(*(draft for _, _, draft in parts))
    held = pictures.among([*held_out, *(history.held_out if history else ())])
    if history and history.seen:
        trained, copies = history.seen.recognise(pictures)
        return list(zip(_by_part(trained & ~held, parts), _by_part(held | copies, parts), strict=True))
    # Then only an image that it held out shows that a set was the run's own.
    return [(~own & own[first].any(), own) for own, first in zip(_by_part(held, parts), is_first, strict=True)]
