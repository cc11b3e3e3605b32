"""Open a data set: parse its files into drafts, check those, and build the splits. All problems are collected."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fpn_det.data.generated import generate
from fpn_det.data.join.reading import read_joined
from fpn_det.data.join.roots import JoinedLayout, find_layouts
from fpn_det.data.read.classes import (
    Naming,
    align_labels,
    choose_classes,
    keep_numbers,
    merge_into_one,
)
from fpn_det.data.read.draft import ONE_CLASS, Draft
from fpn_det.data.read.federated import federate
from fpn_det.data.read.join import NOT_LABELLED
from fpn_det.data.read.layout import Layout, find_layout
from fpn_det.data.read.split_names import canonical
from fpn_det.data.split.groups import name_groups
from fpn_det.data.split.history import History, Mask, Pictures, Seen
from fpn_det.data.split.splits import make_val, read_splits
from fpn_det.data.verify.checks import check_counts, check_crowds, check_validated
from fpn_det.data.verify.depth import check_bands, gather_bands
from fpn_det.data.verify.duplicates import report_duplicates
from fpn_det.data.verify.image_check import short_digest
from fpn_det.data.verify.objects import check_objects
from fpn_det.data.verify.problems import Findings, Problem, describe_problems
from fpn_det.errors import UserError
from fpn_det.records import Classes, Split
from fpn_det.schema.data import SPLITS, DataSettings
from fpn_det.schema.input import InputSettings

if TYPE_CHECKING:
    from fpn_det.data.torch_datasets.sets import ItemSets

ERRORS_SHOWN = 200  # of each kind


@dataclass(frozen=True)
class Dataset:
    format: str
    name: str
    classes: Classes
    splits: dict[str, Split]
    problems: list[Problem]
    held_out: tuple[str, ...]  # where the validation split was made: the digests of its images
    image_digest: str  # of all the images
    # For each split, if the images were opened:
    pictures: dict[str, Pictures] = field(default_factory=dict)
    twins: dict[str, Mask] = field(default_factory=dict)  # which have a duplicate in train, if that was read too
    pool: Pictures | None = None  # where the validation split was made: the images of both sides
    sets: dict[str, tuple[str, str]] = field(default_factory=dict)  # of joined data, by name: the root and its format

    @property
    def seen(self) -> Seen:
        """The images that a run on this data is trained on or holds out."""
        train = self.pictures["train"]
        made = self.pictures.get("val") if self.held_out else None
        return Seen(train, made or train[np.zeros(len(train), np.bool_)])

    def trained_on(self, history: History, split: str) -> Mask:
        """Which images of a split a model was trained on, themselves or as copies, according to its checkpoint."""
        pictures = self.pictures[split]
        if history.seen:
            return history.seen.recognise(pictures)[0]
        pool = self.pool or pictures[np.zeros(len(pictures), np.bool_)]
        return pictures.among(pool[history.recognise(pool)[0]].digests)

    def read_as(self, settings: InputSettings) -> "Dataset":
        """The data set with the problems added that these bands and this pixel range cause."""
        found = [problem for split in self.splits.values() for problem in check_bands(split, settings)]
        return replace(self, problems=[*self.problems, *found])

    def raise_if_unusable(self) -> None:
        if errors := [problem for problem in self.problems if problem.severity == "error"]:
            raise UserError(f"The data in {self.name} cannot be used yet.\n{describe_problems(errors, ERRORS_SHOWN)}")

    def headline(self) -> str:
        counts = []
        for name, split in self.splits.items():
            masks = f", {split.mask_count:,} masks" if split.mask_count else ""
            counts.append(f"{name}: {len(split):,} images, {split.usable.sum():,} boxes{masks}")
        return "; ".join([f"{self.name} ({self.format.upper()}), {len(self.classes):,} classes", *counts])

    def summary(self, examples: int | None = 3) -> str:
        return f"{self.headline()}\n{describe_problems(self.problems, examples)}".rstrip()

    def fingerprint(self) -> str:
        """A digest that changes with the images' content, the labels and the classes, but not when the folder moves."""
        if any(split.source and not split.source.repeats for split in self.splits.values()):
            # Such data looks different each time, and its run must still be able to continue.
            return short_digest(ascii((self.classes.names, list(map(len, self.splits.values())))).encode())
        digest = hashlib.sha256(ascii((self.classes.names, self.image_digest)).encode())
        for split in self.splits.values():
            for column in (split.starts, split.ignore_exif, *vars(split.objects).values()):
                digest.update(b"" if column is None else column.tobytes())
            if split.federated and not split.is_lvis:  # a run of 0.1.0 on LVIS must keep its fingerprint
                digest.update(split.federated.exhaustive.tobytes() + split.federated.lists_of(split.ids).tobytes())
        return digest.hexdigest()[:24]


def open_dataset(
    settings: DataSettings,
    splits: Sequence[str] | None = None,
    *,
    classes: Classes | None = None,
    need_images: bool = True,
    held_out: Sequence[str] | None = None,
    history: History | None = None,
    masks: bool = False,
    training: bool = False,
    sets: "ItemSets | None" = None,
) -> Dataset:
    """Read and check `splits` (by default all). Only a layout that cannot be read raises; the rest is in `problems`.

    `classes` and `held_out` come from a checkpoint: labels are matched to the first by name, and the second picks the
    validation images that its run made. Without `need_images`, images are opened only where the boxes depend on them.
    `masks` are read only on request. A split may lack them, unless it is the one for `training`.
    With the `history` of a checkpoint, its images stay on their side and its classes keep their numbers.
    `sets` are torch-style data sets, to be read in place of the files that `settings` name.
    """
    if sets and not training:
        held_out = None  # a data set that is given for scoring is scored whole
    if settings.generated:
        settings = replace(settings, root=str(generate()), format=None)
    findings = Findings()
    required = {canonical(name) for name in splits or ["train", settings.split]}
    names = splits or list(dict.fromkeys([*SPLITS, canonical(settings.split)]))
    need_images = need_images or settings.rescale_boxes or settings.skip_bad_images
    layout: Layout | ItemSets
    if len(settings.roots) > 1 and not sets:
        need_images = True  # only the images show which of them the sets share
        layout = find_layouts(settings, set(map(canonical, names)), findings, masks)
    else:
        layout = sets or find_layout(settings, set(map(canonical, names)), need_images, findings, masks)
    layout.require(required)
    sources = {name: layout.aliases.get(canonical(name), canonical(name)) for name in names}
    wanted = set(sources.values())
    naming = Naming(classes, history, keep_apart=classes is not None or held_out is not None)
    # Errors in these splits do not stop the command.
    spare = wanted - {layout.aliases.get(name, name) for name in required}

    if isinstance(layout, JoinedLayout):
        joined, settings = read_joined(layout, wanted, settings, naming, held_out, masks, training, findings)
        drafts = joined.drafts
        made = joined.held_out
        pool = None
        built = _build_all(drafts, settings, classes, history, None, findings)
        built = {name: replace(split, sets=joined.sets[name]) for name, split in built.items()}
    else:
        drafts, made, pool = _read_one(layout, wanted, settings, need_images, held_out, history, findings)
        settings = naming.apply(list(drafts.values()), settings, findings)
        check = partial(check_objects, settings=settings, masks=masks, needs_masks=training)
        built = _build_all(drafts, settings, classes, history, check, findings)
    if made and held_out is None and built.keys() >= {"train", "val"}:
        check_validated(built["train"], built["val"], drafts["val"], findings.within("val"))
    twins, pictures = {}, {}
    if need_images:
        groups = {
            name: name_groups(draft, settings.group_by, findings.within(name) if classes is None else Findings())
            for name, draft in drafts.items()
        }
        twins = report_duplicates(drafts, groups, findings)
        pictures = {name: Pictures.of(draft) for name, draft in drafts.items()}
    if settings.fully_labelled:
        findings.problems[:] = [problem for problem in findings.problems if problem.action != NOT_LABELLED]
    problems = [
        replace(problem, severity="warning") if problem.split in spare and problem.severity == "error" else problem
        for problem in dict.fromkeys(findings.problems)
    ]
    found = {name: replace(built[source], name=name) for name, source in sources.items() if source in built}
    if sets:
        found = {name: sets.attach(split) for name, split in found.items()}
    pixels = hashlib.sha256("".join(digest for draft in drafts.values() for digest in draft.digests).encode())
    own_classes = next((split.classes for split in built.values()), Classes((), ()))
    if history and not layout.has_class_ids and settings.classes is None:  # its ids are our own count of the classes
        own_classes = replace(own_classes, ids=tuple(sorted(own_classes.ids)))
    pictures = {name: pictures[source] for name, source in sources.items() if source in pictures}
    twins = {name: twins[source] for name, source in sources.items() if source in twins}
    members = layout.members if isinstance(layout, JoinedLayout) else {}
    roots = {name: (root, own.format) for name, (root, own) in members.items()}
    return Dataset(
        layout.format, layout.name, own_classes, found, problems, made, pixels.hexdigest(), pictures, twins, pool, roots
    )


def _read_one(
    layout: "Layout | ItemSets",
    wanted: set[str],
    settings: DataSettings,
    need_images: bool,
    held_out: Sequence[str] | None,
    history: History | None,
    findings: Findings,
) -> tuple[dict[str, Draft], tuple[str, ...], Pictures | None]:
    """The drafts of one data set and, where its validation split is made, `Dataset.held_out` and `Dataset.pool`."""
    divide = "val" not in layout.readers and ("val" in wanted or bool(held_out))
    needed = wanted | {"train"} if divide else wanted
    if isinstance(layout, Layout):
        drafts = read_splits(layout, needed, settings, need_images, findings)
    else:
        drafts = layout.read(needed, findings)
    pool = None
    if divide and "train" in drafts:
        pool = Pictures.of(drafts["train"]) if need_images else None
        earlier = held_out if need_images else ()
        drafts = make_val(drafts.pop("train"), settings, earlier, history, findings.within("val")) | drafts
    made = tuple(drafts["val"].digests) if divide and "val" in drafts else ()
    return {name: draft for name, draft in drafts.items() if name in wanted}, made, pool


def _build_all(
    drafts: dict[str, Draft],
    settings: DataSettings,
    classes: Classes | None,
    history: History | None,
    check: Callable[[Draft, Findings], None] | None,
    findings: Findings,
) -> dict[str, Split]:
    """Give all drafts the same classes, which are the first one's unless given, and `check` their objects."""
    if settings.one_class:
        for draft in drafts.values():
            merge_into_one(draft, settings)
        settings = replace(settings, classes=[ONE_CLASS])
    names = classes.names if classes else None
    built = {}
    for name, draft in drafts.items():
        report = findings.within(name)
        if names is None:
            names = choose_classes(draft, settings, report)
            if history and settings.classes is None:
                names = keep_numbers(names, history)
        own_classes, category_labels = align_labels(draft, names, settings, report)
        if check:
            check(draft, report)
        if settings.fully_labelled:
            for entry in draft.entries:
                entry.declared = None
        built[name] = _build(name, draft, own_classes, category_labels)
        check_counts(built[name], draft, report)
        check_crowds(built[name], draft, report)
    return built


def _build(name: str, draft: Draft, classes: Classes, category_labels: dict[str, int]) -> Split:
    ids = [entry.id for entry in draft.entries]
    numeric = all(isinstance(id, int) and abs(id) < 2**63 for id in ids)
    return Split(
        name,
        classes,
        np.array(ids, np.int64) if numeric else np.array([str(id) for id in ids]),
        np.array([os.fsencode(entry.path or entry.name) for entry in draft.entries], np.bytes_),
        draft.sizes,
        np.array([entry.ignore_exif for entry in draft.entries], np.bool_),
        np.concatenate([[0], np.bincount(draft.owners, minlength=len(ids)).cumsum()]),
        draft.objects[np.argsort(draft.owners, kind="stable")],
        category_labels,
        federate(draft.entries, category_labels, classes.names),
        gather_bands([entry.facts for entry in draft.entries]),
    )
