"""From the categories that are fully labelled in each image to the classes that are."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fpn_det.data.read.draft import Entry
from fpn_det.records import Federated


def federate(entries: Sequence[Entry], category_labels: dict[str, int]) -> Federated | None:
    """A class that was merged from several categories is fully labelled only where all of them are."""
    listed = {str(entry.id): entry.exhaustive for entry in entries if entry.exhaustive is not None}
    if not listed:
        return None
    ids = sorted(listed)
    members = Counter(category_labels.values())
    pairs = [
        (place, label)
        for place, id in enumerate(ids)
        for label, count in Counter(category_labels.get(category, -1) for category in listed[id]).items()
        if label >= 0 and count == members[label]
    ]
    return Federated(np.array(ids), np.array(pairs, np.int64).reshape(-1, 2))
