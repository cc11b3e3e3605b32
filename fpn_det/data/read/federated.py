"""From the categories that are fully labelled in each image to the classes that are."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fpn_det.data.read.draft import Entry
from fpn_det.records import Federated


def federate(entries: Sequence[Entry], category_labels: dict[str, int], names: Sequence[str] = ()) -> Federated | None:
    """A class that was merged from several of LVIS's categories is fully labelled only where all of them are.

    `names` are those of the classes, by which an image's file or set declares them.
    """
    members = Counter(category_labels.values())
    known = {names[label]: label for label in members if 0 <= label < len(names)}
    everything = frozenset(known)
    partial = {
        str(entry.id): (entry.exhaustive, entry.declared)
        for entry in entries
        if entry.exhaustive is not None or (entry.declared is not None and not everything <= entry.declared)
    }
    if not partial:
        return None
    ids = sorted(partial)
    rows = {listing: row for row, listing in enumerate(dict.fromkeys(partial[id] for id in ids))}
    pairs = []
    for row, (exhaustive, declared) in enumerate(rows):
        if exhaustive is None:
            labels = [known[name] for name in everything.intersection(declared or ())]
        else:
            counts = Counter(category_labels.get(category, -1) for category in exhaustive)
            labels = [label for label, count in counts.items() if label >= 0 and count == members[label]]
        pairs += [(row, label) for label in sorted(labels)]
    return Federated(
        np.array(ids),
        np.array([rows[partial[id]] for id in ids], np.int64),
        np.asfortranarray(np.array(pairs, np.int64).reshape(-1, 2)),  # its first column is searched
        is_lvis=any(exhaustive is not None for exhaustive, _ in rows),
    )
