"""Report duplicate images, within a split and across splits."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from fpn_det.data.read.draft import Draft
from fpn_det.data.split.appearance import find_copies
from fpn_det.data.split.groups import equal_links, same_files, thumbnails_of, versions
from fpn_det.data.split.history import Mask
from fpn_det.data.verify.problems import Findings


def report_duplicates(
    drafts: dict[str, Draft], user_groups: Mapping[str, Sequence[str]], findings: Findings
) -> dict[str, Mask]:
    """Return, for each split, which images have a duplicate in train."""
    entries = [entry for draft in drafts.values() for entry in draft.entries]
    if not entries:
        return {}
    sizes = [len(draft.entries) for draft in drafts.values()]
    names = list(drafts)
    splits = np.repeat(np.arange(len(drafts)), sizes)
    starts = [0, *accumulate(sizes)]
    thumbnails = thumbnails_of(entries)
    # Compare split against split. Otherwise an image's versions in its own split would hide its duplicate.
    copies = [
        find_copies(thumbnails[starts[later] : starts[later + 1]], thumbnails[starts[earlier] : starts[earlier + 1]])
        + np.array([[starts[later]], [starts[earlier]]])
        for later in range(len(drafts))
        for earlier in range(later)
    ]
    identical = same_files(entries)
    ties = [
        ("is the same as", identical),
        *(("looks the same as", links) for links in copies),
        ("has a name that marks it as a version of", versions(entries)),
        ("is in the same group as", equal_links(group for name in drafts for group in user_groups[name])),
    ]
    twins: dict[int, tuple[int, str]] = {}
    for how, links in ties:
        for index, twin in links[:, splits[links[1]] < splits[links[0]]].T.tolist():
            if index not in twins or splits[twin] < splits[twins[index][0]]:
                twins[index] = twin, how

    in_train = np.zeros(len(entries), np.bool_)
    for index, entry in enumerate(entries):
        split = names[splits[index]]
        first = entries[identical[1, index]]
        if index in twins:
            twin, how = twins[index]
            in_train[index] = names[splits[twin]] == "train"
            what = f"this {split} image {how} the {names[splits[twin]]} image {entries[twin].path}"
            action = "Both are kept, so the metrics will look better than they are (data leakage). Remove one."
            findings.within(split).add("warning", "duplicate_across_splits", entry.path, what, action)
        elif first.path != entry.path:
            what = f"it is the same as {first.path}"
            findings.within(split).add("note", "duplicate_image", entry.path, what, "Both are kept.")
    return dict(zip(names, np.split(in_train, starts[1:-1]), strict=True))
