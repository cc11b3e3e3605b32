"""The same picture twice: the same bytes, or a copy that was resized or saved again."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.draft import Draft, Entry
from fpn_det.data.inspection import THUMBNAIL_SIDE
from fpn_det.data.problems import Findings

# Two thumbnails show one picture if no cell differs by more than this many grey levels, nor by more than this share
# of their contrast: flat pictures are told apart by small details.
TOLERANCE, SHARE_OF_CONTRAST = 6, 1 / 8
NEIGHBOURS = 4

Links = NDArray[np.int64]  # [2, N] pairs of indices


def equal_links(keys: Iterable[Hashable]) -> Links:
    """Link each item to the first with its key."""
    first: dict[Hashable, int] = {}
    targets = np.array([first.setdefault(key, index) for index, key in enumerate(keys)], np.int64)
    return np.stack([np.arange(len(targets)), targets])


def copy_links(entries: Sequence[Entry]) -> Links:
    return equal_links(entry.facts.digest if entry.facts else index for index, entry in enumerate(entries))


def lookalike_links(entries: Sequence[Entry]) -> Links:
    from scipy.spatial import KDTree  # slow to import, and scoring a results file does without

    data = b"".join(entry.facts.thumbnail if entry.facts else bytes(THUMBNAIL_SIDE**2) for entry in entries)
    thumbnails = np.frombuffer(data, np.uint8).reshape(len(entries), THUMBNAIL_SIDE**2)
    ranked = np.sort(thumbnails, axis=1, kind="stable")
    tolerances = np.minimum((ranked[:, -THUMBNAIL_SIDE] - ranked[:, THUMBNAIL_SIDE]) * SHARE_OF_CONTRAST, TOLERANCE)
    lively = np.flatnonzero(tolerances >= 2)
    # A tree over 4×4 means finds the candidates without comparing all pairs.
    cell = THUMBNAIL_SIDE // 4
    coarse = thumbnails[lively].reshape(-1, 4, cell, 4, cell).mean((2, 4)).reshape(-1, 16)
    _, nearest = KDTree(coarse).query(coarse, NEIGHBOURS, p=np.inf, distance_upper_bound=TOLERANCE / 3)
    rows, ranks = np.nonzero((nearest < len(lively)) & (nearest != np.arange(len(lively))[:, None]))
    links = np.stack([lively[rows], lively[nearest[rows, ranks]]])
    difference = thumbnails[links[0]].astype(np.int16) - thumbnails[links[1]]
    return links[:, abs(difference).max(1) <= tolerances[links[0]]]


def group(count: int, *links: Links) -> NDArray[np.int64]:
    """A number for each item, shared by all that a chain of links joins."""
    from scipy.sparse import coo_array, csgraph

    rows, columns = np.hstack(links)
    graph = coo_array((np.ones(len(rows), np.bool_), (rows, columns)), (count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], np.int64)


def report_duplicates(drafts: dict[str, Draft], findings: Findings) -> None:
    entries = [entry for draft in drafts.values() for entry in draft.entries]
    splits = [split for split, draft in drafts.items() for _ in draft.entries]
    if not entries:
        return
    copies = copy_links(entries)
    _, firsts = equal_links(group(len(entries), copies, lookalike_links(entries)).tolist())
    for index in np.flatnonzero(firsts != np.arange(len(entries))).tolist():
        first, split, path = firsts[index], splits[index], entries[index].path
        if splits[first] != split:
            likeness = "is" if copies[1, index] == copies[1, first] else "looks"
            what = f"this {split} image {likeness} the same as the {splits[first]} image {entries[first].path}"
            action = "Both are kept, which flatters the scores. Remove one."
            findings.within(split).add("warning", "duplicate_across_splits", path, what, action)
        elif entries[copies[1, index]].path != path:
            what = f"it is the same as {entries[copies[1, index]].path}"
            findings.within(split).add("note", "duplicate_image", path, what, "Both are kept.")
