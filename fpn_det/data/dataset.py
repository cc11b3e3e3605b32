"""Opening a data set: files → drafts → checks → splits, with every problem collected on the way."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fpn_det.data.checks import check_boxes, check_images
from fpn_det.data.classes import align_labels, choose_classes, number_categories, rename_categories
from fpn_det.data.draft import Draft
from fpn_det.data.duplicates import report_duplicates
from fpn_det.data.folders import plain_split
from fpn_det.data.generated import generate
from fpn_det.data.holdout import hold_out
from fpn_det.data.layout import STANDARD_SPLITS, Layout, find_layout
from fpn_det.data.parsing import Unreadable
from fpn_det.data.problems import Findings, Problem, describe_problems
from fpn_det.errors import UserError
from fpn_det.records import Classes, Split
from fpn_det.schema.data import DataSettings

ERRORS_SHOWN = 200  # of each kind


@dataclass(frozen=True)
class Dataset:
    format: str
    name: str
    classes: Classes
    splits: dict[str, Split]
    problems: list[Problem]
    held_out: tuple[str, ...]  # where the validation split was made: the digests of its images
    image_digests: dict[str, str]  # one for all the images of each split

    def raise_if_unusable(self) -> None:
        if errors := [problem for problem in self.problems if problem.severity == "error"]:
            raise UserError(f"The data in {self.name} cannot be used yet.\n{describe_problems(errors, ERRORS_SHOWN)}")

    def summary(self, examples: int | None = 3) -> str:
        counts = (f"{name}: {len(s):,} images, {s.usable.sum():,} boxes" for name, s in self.splits.items())
        head = "; ".join([f"{self.name} ({self.format.upper()}), {len(self.classes):,} classes", *counts])
        return f"{head}\n{describe_problems(self.problems, examples)}".rstrip()

    def fingerprint(self) -> str:
        """Changes with the images' content, the labels and the classes, but not when the folder is moved."""
        digest = hashlib.sha256(ascii((self.classes.names, self.image_digests)).encode())
        for split in self.splits.values():
            for column in (split.starts, split.ignore_exif, *vars(split.objects).values()):
                digest.update(column.tobytes())
        return digest.hexdigest()[:24]


def open_dataset(
    settings: DataSettings,
    seed: int,
    splits: Sequence[str] | None = None,
    *,
    classes: Classes | None = None,
    need_images: bool = True,
    held_out: Sequence[str] | None = None,
) -> Dataset:
    """Read and check `splits` (by default all). Only a layout that cannot be read raises; the rest is in `problems`.

    `classes` and `held_out` come from a checkpoint: labels are matched to the first by name, and the second picks the
    validation images that its run made. Without `need_images`, images are opened only where the boxes depend on them.
    """
    if settings.generated:
        settings = replace(settings, root=str(generate()), format=None)
    need_images = need_images or settings.rescale_boxes or settings.skip_bad_images
    required = {
        name: plain_split(name) or name for name in splits or ["train", plain_split(settings.split) or settings.split]
    }
    asked = required if splits else {name: name for name in STANDARD_SPLITS} | required
    findings = Findings()
    layout = find_layout(settings, set(asked.values()), need_images, findings)
    sources = _choose_sources(layout, asked, required, findings)
    drafts = _read(layout, set(sources.values()), settings, need_images, findings)

    rename_categories(list(drafts.values()), settings, "train" in asked.values() and not classes, findings)
    first = next(iter(drafts), None)
    names = (
        classes.names if classes else choose_classes(drafts[first], settings, findings.within(first)) if first else ()
    )
    own_classes = {
        source: align_labels(draft, names, settings, findings.within(source)) for source, draft in drafts.items()
    }

    made: tuple[str, ...] = ()
    if "val" in asked.values() and "val" not in layout.readers and "train" in drafts:
        drafts["train"], drafts["val"], made = _make_val(
            drafts["train"], settings, seed, held_out, need_images, findings
        )
        own_classes["val"] = own_classes["train"]
        sources |= {name: "val" for name, split in asked.items() if split == "val"}
    drafts = {source: draft for source, draft in drafts.items() if source in sources.values()}
    for source, draft in drafts.items():
        check_boxes(draft, findings.within(source))
    report_duplicates(drafts if need_images else {}, findings)

    built = {source: _build(source, draft, own_classes[source]) for source, draft in drafts.items()}
    for source, split in built.items():
        _check_counts(split, drafts[source], findings.within(source))
    spare = set(sources.values()) - {sources[name] for name in required}  # faults there stop nothing
    found = {name: source for name, source in sources.items() if source in built}
    return Dataset(
        layout.format,
        layout.name,
        own_classes[first] if first else Classes((), ()),
        {name: replace(built[source], name=name) for name, source in found.items()},
        [
            replace(p, severity="warning") if p.split in spare and p.severity == "error" else p
            for p in dict.fromkeys(findings.problems)
        ],
        made,
        {
            name: hashlib.sha256("".join(_digests(drafts[source])).encode()).hexdigest()
            for name, source in found.items()
        },
    )


def _choose_sources(
    layout: Layout, asked: dict[str, str], required: dict[str, str], findings: Findings
) -> dict[str, str]:
    """The reader behind each name asked for. Where there is no val it is train's, and is divided later."""
    readers = layout.readers
    if "trainval" in readers:
        readers.setdefault("train", readers["trainval"])
    sources = {}
    for name, split in asked.items():
        reader = readers.get(split) or (readers.get("train") if split == "val" else None)
        if reader:  # two names for one reader, as in VOC 07+12, are one split
            sources[name] = next(source for source in (*STANDARD_SPLITS, split) if readers.get(source) is reader)
        elif name in required:
            cure = (
                "Give it with data.train.annotations=PATH." if split == "train" else "Choose one with data.split=NAME."
            )
            raise UserError(f"{layout.name} has no split called {name}; it has {', '.join(readers) or 'none'}. {cure}")
    for split in readers.keys() - {*STANDARD_SPLITS, "trainval", *sources.values()}:
        findings.add(
            "note", "unused_annotations", split, "its name says no split", "Not read, unless data.split names it."
        )
    return sources


def _read(
    layout: Layout, sources: set[str], settings: DataSettings, need_images: bool, findings: Findings
) -> dict[str, Draft]:
    def read(source: str, findings: Findings) -> Draft | None:
        try:
            return layout.readers[source](findings)
        except Unreadable as error:
            findings.add("error", "unreadable_file", error.path, error.reason, error.cure)
            return None

    ordered = [source for source in dict.fromkeys([*STANDARD_SPLITS, *sorted(sources)]) if source in sources]
    drafts = {source: draft for source in ordered if (draft := read(source, findings.within(source)))}
    if "train" in drafts and layout.readers["train"] is layout.readers.get("trainval") and "val" in layout.readers:
        val = drafts.get("val") or read("val", Findings())
        taken = {entry.path or entry.name for entry in val.entries} if val else set()
        drafts["train"] = drafts["train"].select(
            np.array([(e.path or e.name) not in taken for e in drafts["train"].entries], np.bool_)
        )
    if unnumbered := [draft for draft in drafts.values() if any(category.id is None for category in draft.categories)]:
        train = drafts.get("train") or ("train" in layout.readers and read("train", Findings()))
        for draft in unnumbered:
            number_categories(draft, train or draft)
    return {
        source: check_images(draft, settings, findings.within(source)) if need_images or draft.relative else draft
        for source, draft in drafts.items()
    }


def _digests(draft: Draft) -> list[str]:
    return [entry.facts.digest if entry.facts else "" for entry in draft.entries]


def _make_val(
    draft: Draft,
    settings: DataSettings,
    seed: int,
    held_out: Sequence[str] | None,
    need_images: bool,
    findings: Findings,
) -> tuple[Draft, Draft, tuple[str, ...]]:
    if held_out is None and need_images:
        chosen = hold_out(draft, settings.val_fraction, seed)
        how = f"chosen by seed {seed} (data.val_fraction={settings.val_fraction:g})"
    else:
        known = set(held_out or ())
        chosen = np.array([digest in known for digest in _digests(draft)], np.bool_)
        how = f"of the {len(known):,} that the checkpoint's run held out"
        if not chosen.any():
            what = f"there is no validation split, so all {len(chosen):,} images are scored"
            action = "If the model was trained on some of them, the scores flatter it."
            findings.within("val").add("warning", "no_validation_split", draft.source, what, action)
            return draft, draft.select(~chosen), ()
    what = f"there is no validation split, so one is made of {chosen.sum():,} images {how}"
    action = f"The other {(~chosen).sum():,} are for training."
    findings.within("val").add("note", "validation_split_made", draft.source, what, action)
    val = draft.select(chosen)
    val.removed.clear()
    return draft.select(~chosen), val, tuple(_digests(val))


def _build(name: str, draft: Draft, classes: Classes) -> Split:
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
    )


def _check_counts(split: Split, draft: Draft, findings: Findings) -> None:
    usable, crowd = split.usable, split.objects.crowd
    labels = split.objects.labels[usable & ~crowd]
    if not len(labels):
        removed = {**draft.removed, "without area in their images": (~usable).sum(), "crowds": (usable & crowd).sum()}
        tally = ", ".join(f"{count:,} {reason}" for reason, count in removed.items() if count)
        what = f"{split.name} has {len(split):,} images and no usable box" + (f"; left out: {tally}" if tally else "")
        # A split of true negatives can still be scored, if only as n/a.
        fatal = split.name == "train" or tally or not len(split)
        findings.add("error" if fatal else "warning", "nothing_left", draft.source, what, "Add labels, or mend these.")
    elif split.name == "train":
        absent = np.flatnonzero(np.bincount(labels, minlength=len(split.classes)) == 0)
        for label in absent.tolist():
            what = f"{split.classes.names[label]!r} has no boxes in train"
            findings.add("warning", "class_without_boxes", draft.source, what, "Kept, but it cannot be learnt.")
