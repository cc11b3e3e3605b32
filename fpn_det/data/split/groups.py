"""Which images belong together: the user's groups, versions and copies of a picture, and the frames of a clip."""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.read.draft import Draft, Entry
from fpn_det.data.read.split_names import ROLES
from fpn_det.data.split.appearance import THUMBNAIL_SIDE, Links, Thumbnails, find_copies, find_scenes, resemblance
from fpn_det.data.verify.problems import Findings

NEXT_FRAME = 4.5  # the resemblance at which pictures with consecutive names are taken for frames
STRETCH = 20  # frames that stay together where a single clip has to be divided

_LAST_NUMBER = re.compile(r"(.*?)(\d{1,18})(\D*)", re.DOTALL)
_VIDEO_WORD = re.compile(r"(?<![a-z])(frame|clip|vid|video|seq|sequence|mp4|mov|avi|mkv|webm)(?![a-z])")
_SUFFIX_IN_NAME = re.compile(r"[_.](jpe?g|png|bmp|webp|tiff?)$")


class Relation(NamedTuple):
    """One way in which images belong together."""

    links: Links
    names: Sequence[str] = ()  # of each image's group, or "", where such groups have names
    is_guess: bool = True

    def name_of(self, members: Iterable[int]) -> str:
        return min(filter(None, (self.names[index] for index in members)), default="") if self.names else ""


class Numbered(NamedTuple):
    series: str  # the name without its last number
    number: int


def split_number(name: str) -> Numbered | None:
    match = _LAST_NUMBER.fullmatch(name)
    return Numbered(match[1] + match[3], int(match[2])) if match else None


def name_groups(draft: Draft, pattern: str | None, findings: Findings) -> list[str]:
    """What `data.group_by` finds in each image's path. The last match counts, since folders above the data vary."""
    if not pattern:
        return [""] * len(draft.entries)
    names = []
    for entry in draft.entries:
        matches = list(re.finditer(pattern, Path(entry.path or entry.name).as_posix()))
        names.append("/".join(filter(None, matches[-1].groups() or [matches[-1][0]])) if matches else "")
        if not names[-1]:
            what = f"data.group_by='{pattern}' matches nothing in this path"
            findings.add("error", "no_group", entry.path or entry.name, what, "Make the pattern match every image.")
    return names


def thumbnails_of(entries: Sequence[Entry]) -> Thumbnails:
    data = b"".join(entry.facts.thumbnail if entry.facts else bytes(THUMBNAIL_SIDE**2) for entry in entries)
    return np.frombuffer(data, np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def source_name(entry: Entry) -> str:
    """The name of the picture that a file was made from. Roboflow calls the versions of x.jpg `x_jpg.rf.<hash>.jpg`."""
    return _SUFFIX_IN_NAME.sub("", Path(entry.path or entry.name).stem.casefold().partition(".rf.")[0])


def is_version(entry: Entry) -> bool:
    return ".rf." in Path(entry.path or entry.name).name


def version_names(entries: Sequence[Entry]) -> list[str]:
    """The source of each image that is a version, and "" for the others."""
    return [source_name(entry) if is_version(entry) else "" for entry in entries]


def equal_links(keys: Iterable[Hashable]) -> Links:
    """Link each item to the first with its key. An empty key links nothing."""
    first: dict[Hashable, int] = {}
    targets = np.array([first.setdefault(key, index) if key else index for index, key in enumerate(keys)], np.int64)
    return np.stack([np.arange(len(targets)), targets])


def same_files(entries: Sequence[Entry]) -> Links:
    return equal_links(entry.facts and entry.facts.digest for entry in entries)


def versions(entries: Sequence[Entry]) -> Links:
    """Versions of one picture, and that picture itself."""
    known = set(version_names(entries))
    return equal_links(name if name in known else "" for name in map(source_name, entries))


def relate(entries: Sequence[Entry], user_groups: Sequence[str]) -> list[Relation]:
    """The relations between images, from the most certain to the least."""
    thumbnails = thumbnails_of(entries)
    frames = list(map(_frame, entries))
    clips = [frame.series if frame and _VIDEO_WORD.search(frame.series) else "" for frame in frames]
    stretches = [
        f"{clip} {frame.number // STRETCH}" if clip and frame else "" for clip, frame in zip(clips, frames, strict=True)
    ]
    return [
        Relation(equal_links(user_groups), user_groups, is_guess=False),
        Relation(same_files(entries), is_guess=False),
        Relation(versions(entries), is_guess=False),
        Relation(find_copies(thumbnails, thumbnails)),
        Relation(equal_links(stretches), stretches),
        Relation(np.hstack([find_scenes(thumbnails), _runs(frames, thumbnails)])),
        Relation(equal_links(clips), clips),
    ]


def _frame(entry: Entry) -> Numbered | None:
    """An image's series and its number there. For a name like `7` or `frame_7`, the folder is the series."""
    if not (frame := split_number(source_name(entry))):
        return None
    if re.fullmatch(r"[\W_]*(frame|image|img)?[\W_]*", frame.series):
        folders = (folder.name.casefold() for folder in Path(entry.path or entry.name).parents)
        folder = next((name for name in folders if not ROLES.fullmatch(name) and name not in ("frames", "img1")), "")
        return Numbered(f"{folder}/{frame.series}", frame.number)
    return frame


def _runs(frames: Sequence[Numbered | None], thumbnails: Thumbnails) -> Links:
    """Link neighbours in a series that look alike, three or more in a row: two may do so by chance."""
    firsts = {frame: index for index, frame in reversed(list(enumerate(frames))) if frame}
    neighbours = [(firsts[a], firsts[b]) for a, b in pairwise(sorted(firsts)) if a.series == b.series]
    pairs = np.array(neighbours, np.int64).reshape(-1, 2).T
    pairs = pairs[:, resemblance(thumbnails, pairs) >= NEXT_FRAME]
    return pairs[:, np.isin(pairs[0], pairs[1]) | np.isin(pairs[1], pairs[0])]


def connect(count: int, *links: Links) -> NDArray[np.int64]:
    """A number for each item, shared by all that a chain of links joins."""
    from scipy.sparse import coo_array, csgraph

    rows, columns = np.hstack(links)
    graph = coo_array((np.ones(len(rows), np.bool_), (rows, columns)), (count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], np.int64)
