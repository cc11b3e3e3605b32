"""Reading the splits that are asked for, and making the validation split where there is none."""

from collections.abc import Collection, Sequence

import numpy as np

from fpn_det.data.read.classes import complete_categories
from fpn_det.data.read.draft import Draft
from fpn_det.data.read.layout import Layout
from fpn_det.data.read.parsing import Unreadable
from fpn_det.data.split.groups import name_groups
from fpn_det.data.split.history import History, Mask, Pictures
from fpn_det.data.split.holdout import hold_out
from fpn_det.data.verify.checks import MANY, check_convention, check_images
from fpn_det.data.verify.problems import Findings
from fpn_det.schema.data import SPLITS, DataSettings


def read_splits(
    layout: Layout, wanted: Collection[str], settings: DataSettings, need_images: bool, findings: Findings
) -> dict[str, Draft]:
    """The drafts of those of `wanted` that exist and can be read, train first."""
    drafts: dict[str, Draft | None] = {}

    def read(split: str) -> Draft | None:
        if split not in drafts and split in layout.readers:
            # Problems do not matter in a split that is read only for comparison.
            report = findings.within(split) if split in wanted else Findings()
            try:
                drafts[split] = layout.readers[split](report)
            except Unreadable as error:
                report.add("error", "unreadable_file", error.path, error.reason, error.cure)
                drafts[split] = None
        return drafts.get(split)

    checked = {}
    for split in dict.fromkeys([*SPLITS, *sorted(wanted)]):
        if split not in wanted or not (draft := read(split)):
            continue
        if not draft.lists_categories:
            complete_categories(draft, read("train") or draft)
        if split == "train" and layout.train_overlaps_val and (val := read("val")):
            taken = {entry.path or entry.name for entry in val.entries}
            rest = np.array([(entry.path or entry.name) not in taken for entry in draft.entries], np.bool_)
            draft = draft.select(rest) if rest.any() else draft
        if need_images or draft.relative:
            checked[split] = check_images(draft, settings, findings.within(split))
        else:
            checked[split] = _labelled(draft, findings.within(split))
    return checked


def _labelled(draft: Draft, findings: Findings) -> Draft:
    """Drop the images whose label files are missing, so that they are not evaluated as background."""
    missing = [entry for entry in draft.entries if entry.only_listed]
    for entry in missing:
        findings.add(
            "warning", "unlabelled_image", entry.file, "it has no XML file", "These images are left out.", entry.name
        )
    return draft.select(np.array([not entry.only_listed for entry in draft.entries])) if missing else draft


def make_val(
    pool: Draft, settings: DataSettings, held_out: Sequence[str] | None, history: History | None, findings: Findings
) -> dict[str, Draft]:
    """Divide `pool`, or take exactly what a run `held_out`. Data that this run never divided is all to be scored."""
    if len(pool.objects) < 2 * MANY:
        check_convention(pool, findings.within("train"))
    if held_out is None:
        chosen = _choose(pool, settings, history, findings)
        how = (
            f"chosen by their content, with related images kept together (data.val_fraction={settings.val_fraction:g})"
        )
    else:
        pictures = Pictures.of(pool)
        chosen = pictures.among(held_out)
        if history and not set(held_out) <= set(pictures.digests):  # some may have been saved again
            chosen |= history.recognise(pictures)[1]
        how = f"that the checkpoint's run held out (it held out {len(held_out):,})"
        if not chosen.any():
            what = f"there is no validation split, so all {len(chosen):,} images are evaluated"
            action = "To evaluate only the images that a run held out, evaluate its checkpoint on its own data."
            findings.add("warning", "no_validation_split", pool.source, what, action)
            return {"train": pool, "val": pool.select(~chosen)}
    return divide(pool, chosen, how, findings)


def divide(pool: Draft, chosen: Mask, how: str, findings: Findings) -> dict[str, Draft]:
    what = f"there is no validation split, so one is made of {chosen.sum():,} images {how}"
    findings.add("note", "validation_split_made", pool.source, what, f"The other {(~chosen).sum():,} are for training.")
    return {"train": pool.select(~chosen), "val": pool.select(chosen)}


def _choose(pool: Draft, settings: DataSettings, history: History | None, findings: Findings) -> Mask:
    groups = name_groups(pool, settings.group_by, Findings())  # its problems are reported split by split
    if settings.group_by and len(set(groups)) == 1 and groups[0]:
        what = f"data.group_by='{settings.group_by}' puts every image in the one group {groups[0]!r}"
        findings.add(
            "error", "one_group", pool.source, what, "Splitting needs at least two groups. Correct the pattern."
        )
    unknown = np.zeros(len(pool.entries), np.bool_)
    if not history:
        return hold_out(pool, settings.val_fraction, groups, unknown, unknown)
    trained, held_out = history.recognise(Pictures.of(pool))
    if history.held_out and not (history.seen or held_out.any()):
        what = (
            "none of the files that were held out for the initial weights is here, and their checkpoint has no other "
            "record of them"
        )
        action = (
            "If these are the same images saved again, the weights were already trained on most of the validation "
            "split."
        )
        findings.add("warning", "validation_split_seen", pool.source, what, action)
    if not history.seen:  # then only a class that the run lacked shows that an image is new
        names = (settings.rename.get(category.name, category.name) for category in pool.categories)
        new = np.array([name not in history.classes.names for name in names], np.bool_)
        if not settings.one_class:
            trained[pool.owners[new[pool.objects.labels]]] = False
    chosen = hold_out(pool, settings.val_fraction, groups, trained, held_out)
    if chosen.any() or not trained.any():
        return chosen
    what = "the initial weights were trained on every group of these images, and so on the validation split too"
    action = "The validation metrics will look better than they are. Add new images, or start from other weights."
    findings.add("warning", "validation_split_seen", pool.source, what, action)
    return hold_out(pool, settings.val_fraction, groups, unknown, unknown)
