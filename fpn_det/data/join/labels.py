"""The labels of several sets as one draft for each split.

A picture that several roots have stays where the first has it. A later root replaces the classes that it declares.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.join.roots import Member
from fpn_det.data.read.classes import class_names
from fpn_det.data.read.draft import Category, Draft, Entry, make_objects
from fpn_det.data.read.join import NOT_LABELLED, some_names
from fpn_det.data.verify.problems import Findings
from fpn_det.records import Objects

Names = frozenset[str]


class Labelling(NamedTuple):
    """The labels that one data set gives to one image."""

    member: str
    split: str
    entry: Entry
    rows: NDArray[np.int64]  # among the objects of all sets
    declared: Names
    complete: Names  # the classes that are fully labelled, which in LVIS are fewer than it declares


@dataclass
class Joined:
    drafts: dict[str, Draft]
    sets: dict[str, dict[str, NDArray[np.int64]]]  # for each split: the images of each set
    held_out: tuple[str, ...]  # if any set was divided: the digests of all validation images


def join_members(members: Sequence[Member], splits: Collection[str], source: str, findings: Findings) -> Joined:
    """The members' boxes must have been checked, their masks drawn and their classes renamed."""
    parts = [(member, split, draft) for member in members for split, draft in member.drafts.items()]
    in_train = [name for _, split, draft in parts if split == "train" for name in class_names(draft)]
    names = list(dict.fromkeys([*in_train, *(name for _, _, draft in parts for name in class_names(draft))]))
    declared = {member.name: _declared(member, Names(names), findings) for member in members}
    objects = _all_objects([draft for _, _, draft in parts], names)

    pictures: list[Labelling] = []
    homes: dict[str, list[int]] = defaultdict(list)  # by a file's digest: its places in the first root that has it
    start = 0
    for member, split, draft in parts:
        labellings = _labellings(member.name, split, draft, declared[member.name], start)
        for digest, labelling in zip(draft.digests, labellings, strict=True):
            places = homes[digest]
            if not places or pictures[places[0]].member == member.name:
                places.append(len(pictures))
                pictures.append(labelling)
                continue
            for place in places:
                pictures[place] = _relabel(pictures[place], labelling, objects.labels, names, findings)
        start += len(draft.objects)

    is_divided = any(member.needs_val for member in members)
    held_out = (digest for digest, places in homes.items() if any(pictures[p].split == "val" for p in places))
    joined = Joined({}, {}, tuple(held_out) if is_divided else ())
    for split in dict.fromkeys(["train", "val", "test", *sorted(splits)]):
        drafts = [draft for _, own, draft in parts if own == split]
        if split in splits and drafts:
            chosen = [picture for picture in pictures if picture.split == split]
            listed = {*in_train, *(name for draft in drafts for name in class_names(draft))}
            joined.drafts[split] = _as_draft(source, chosen, objects, names, listed)
            joined.drafts[split].removed = sum((draft.removed for draft in drafts), Counter())
            joined.sets[split] = _images_by_set(chosen)
    return joined


def _images_by_set(pictures: Sequence[Labelling]) -> dict[str, NDArray[np.int64]]:
    images = defaultdict(list)
    for index, picture in enumerate(pictures):
        images[picture.member].append(index)
    return {name: np.array(indices, np.int64) for name, indices in images.items()}


def _declared(member: Member, everything: Names, findings: Findings) -> Names:
    """The classes that a set lists or has boxes of, in any split. A set with none is background for all classes."""
    names = Names(name for draft in member.drafts.values() for name in class_names(draft)) or everything
    if absent := everything - names:
        what = f"it does not label {some_names(absent)}"
        findings.add("note", "class_not_in_set", member.root, what, NOT_LABELLED)
    return names


def _all_objects(drafts: Sequence[Draft], names: Sequence[str]) -> Objects:
    label_of = {name: label for label, name in enumerate(names)}
    parts = [make_objects([], [])]
    for draft in drafts:
        labels = np.array([label_of.get(category.name, -1) for category in draft.categories], np.int64)
        parts.append(replace(draft.objects, labels=labels[draft.objects.labels]))
    return Objects.concatenate(parts)


def _labellings(member: str, split: str, draft: Draft, declared: Names, start: int) -> Iterable[Labelling]:
    """`start` is the row of the draft's first object among those of all sets."""
    rows = start + draft.owners.argsort(kind="stable")
    ends = np.bincount(draft.owners, minlength=len(draft.entries)).cumsum()
    name_of = {str(category.id): category.name for category in draft.categories}
    totals = Counter(name_of.values())
    for entry, own in zip(draft.entries, np.split(rows, ends)[:-1], strict=True):
        complete = listed = entry.declared or declared
        if entry.exhaustive is not None:
            counts = Counter(name_of[id] for id in entry.exhaustive if id in name_of)
            complete = Names(name for name, count in counts.items() if count == totals[name])
        yield Labelling(member, split, entry, own, listed, complete)


def _relabel(
    earlier: Labelling, later: Labelling, labels: NDArray[np.int64], names: Sequence[str], findings: Findings
) -> Labelling:
    stays = np.array([names[label] not in later.declared for label in labels[earlier.rows].tolist()], np.bool_)
    entry = earlier.entry
    complete = earlier.complete - later.declared | later.complete
    if entry.ignore_exif != later.entry.ignore_exif:  # the two were drawn on different rotations, and cannot be mixed
        stays[:] = False
        entry = replace(later.entry, id=entry.id)
        complete = later.complete
    what = (
        f"it is the same as the {earlier.split} image {earlier.entry.path}: "
        f"{len(later.rows):,} boxes replace {(~stays).sum():,}, and {stays.sum():,} of other classes stay"
    )
    action = (
        "The labels of the later data set are used for the classes that it declares. "
        "The image stays in its earlier split."
    )
    findings.within(earlier.split).add("note", "relabelled_image", later.entry.path, what, action)
    return earlier._replace(entry=entry, rows=np.append(earlier.rows[stays], later.rows), complete=complete)


def _as_draft(
    source: str, pictures: Sequence[Labelling], objects: Objects, names: Sequence[str], listed: Collection[str]
) -> Draft:
    """Build the joined draft. A class has the same id in all splits, and an image's id includes its set's name."""
    objects = objects[np.concatenate([np.zeros(0, np.int64), *(picture.rows for picture in pictures)])]
    kept = np.array([name in listed for name in names], np.bool_)
    kept[objects.labels] = True
    entries = [
        replace(picture.entry, id=f"{picture.member}:{picture.entry.id}", exhaustive=None, declared=picture.complete)
        for picture in pictures
    ]
    return Draft(
        source,
        entries,
        [Category(names[label], label + 1) for label in np.flatnonzero(kept).tolist()],
        replace(objects, labels=(kept.cumsum() - 1)[objects.labels]),
        np.repeat(np.arange(len(pictures)), np.array([len(picture.rows) for picture in pictures], np.int64)),
        np.arange(len(objects)),
        "object",
    )
