"""Join several annotation files into one split."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from fpn_det.data.read.classes import class_names
from fpn_det.data.read.draft import Category, Draft, Entry
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError
from fpn_det.records import Objects

NOT_LABELLED = (
    "In those images, such a class is neither trained as background nor evaluated. "
    "If you know that they do not contain it, add data.fully_labelled=true."
)


def join_drafts(drafts: Sequence[Draft], split: str, findings: Findings) -> Draft:
    """Join drafts. Categories are matched by name, and ids are kept unless they clash."""
    check_disjoint((entry for draft in drafts for entry in draft.entries), split)
    declared = {draft.source: class_names(draft) for draft in drafts}
    declare_classes([entry for draft in drafts for entry in draft.entries], declared, findings)
    categories = _joined_categories(drafts)
    label_of = {name: label for label, name in enumerate(categories)}
    ids_clash = _ids_clash(drafts)
    entries: list[Entry] = []
    labels = []
    owners = []
    for number, draft in enumerate(drafts, 1):
        own_labels = np.array([label_of[category.name] for category in draft.categories], np.int64)
        labels.append(own_labels[draft.objects.labels])
        owners.append(draft.owners + len(entries))
        new_ids = {str(category.id): str(categories[category.name].id) for category in draft.categories}
        for entry in draft.entries:
            exhaustive = entry.exhaustive and tuple(new_ids[id] for id in entry.exhaustive if id in new_ids)
            entries.append(replace(entry, id=f"{number}:{entry.id}" if ids_clash else entry.id, exhaustive=exhaustive))

    segmentations = [draft.segmentations for draft in drafts if draft.segmentations is not None]
    return replace(
        drafts[0],
        entries=entries,
        categories=list(categories.values()),
        objects=replace(Objects.concatenate([draft.objects for draft in drafts]), labels=np.concatenate(labels)),
        owners=np.concatenate(owners),
        marks=np.concatenate([draft.marks.astype(object) for draft in drafts]),
        removed=sum((draft.removed for draft in drafts[1:]), drafts[0].removed),
        segmentations=np.concatenate(segmentations) if segmentations else None,
    )


def check_disjoint(entries: Iterable[Entry], split: str) -> None:
    """Refuse files that label the same image: they are versions of a split, not parts of it."""
    files: dict[str, str] = {}
    for entry in entries:
        if (other := files.setdefault(entry.path or entry.name, entry.file)) != entry.file:
            raise UserError(
                f"The {split} split could be {other} or {entry.file}, which both label {entry.name}. "
                f"Choose with data.{split}.annotations=FILE."
            )


def declare_classes(entries: Iterable[Entry], declared: Mapping[str, Collection[str]], findings: Findings) -> None:
    """`declared` holds the classes that each file lists. It is empty for a format that lists none."""
    everything = {name for names in declared.values() for name in names}
    partial = {}
    for file, names in declared.items():
        what = f"it is one of {len(declared):,} annotation files of its split"
        findings.add("note", "joined_files", file, what, "They are read as one, and their classes are joined by name.")
        if names and (absent := everything.difference(names)):
            what = f"it does not list {some_names(absent)}, which another file of its split does"
            findings.add("note", "class_not_in_file", file, what, NOT_LABELLED)
            partial[file] = frozenset(names)
    for entry in entries:
        entry.declared = partial.get(entry.file)


def some_names(names: Collection[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(map(repr, sorted(names)[:5])) + more


def _joined_categories(drafts: Sequence[Draft]) -> dict[str, Category]:
    reserved = {str(category.id) for draft in drafts for category in draft.categories}
    unused = (number for number in count(1) if str(number) not in reserved)
    taken = set()
    joined: dict[str, Category] = {}
    for draft in drafts:
        for category in draft.categories:
            if category.name not in joined:
                joined[category.name] = category._replace(id=next(unused)) if str(category.id) in taken else category
                taken.add(str(category.id))
    return joined


def _ids_clash(drafts: Sequence[Draft]) -> bool:
    ids = [str(entry.id) for draft in drafts for entry in draft.entries]
    return len(set(ids)) < len(ids)
