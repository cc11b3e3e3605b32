"""A model's record of its training images, which recognises them even after they are renamed or saved again."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.split.appearance import THUMBNAIL_SIDE, Thumbnails, find_copies
from fpn_det.files import atomic_write
from fpn_det.records import Classes

if TYPE_CHECKING:
    from fpn_det.data.read.draft import Draft

Mask = NDArray[np.bool_]

THUMBNAILS = "thumbnails.npz"  # in a run's folder, beside its checkpoints


@dataclass(frozen=True, eq=False)
class Pictures:
    digests: tuple[str, ...]  # of the files
    sources: tuple[str, ...]  # a digest of the name of the picture that each is a version of, or ""
    thumbnails: Thumbnails

    @staticmethod
    def of(*drafts: "Draft") -> "Pictures":
        # Loading a checkpoint imports this file, and need not wait for the readers of data.
        from fpn_det.data.split.groups import thumbnails_of, version_names
        from fpn_det.data.verify.image_check import short_digest

        entries = [entry for draft in drafts for entry in draft.entries]
        digests = (digest for draft in drafts for digest in draft.digests)
        sources = (name and short_digest(ascii(name).encode()) for name in version_names(entries))
        return Pictures(tuple(digests), tuple(sources), thumbnails_of(entries))

    @staticmethod
    def known_by(digests: tuple[str, ...], sources: tuple[str, ...], thumbnails: dict[str, Thumbnails]) -> "Pictures":
        """Build from digests. An image whose thumbnail is not available gets a blank one, which matches nothing."""
        blank = np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
        found = np.array([thumbnails.get(digest, blank) for digest in digests], np.uint8)
        return Pictures(digests, sources, found.reshape(-1, *blank.shape))

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, rows: Mask) -> "Pictures":
        return Pictures(tuple(compress(self.digests, rows)), tuple(compress(self.sources, rows)), self.thumbnails[rows])

    def __add__(self, other: "Pictures") -> "Pictures":
        thumbnails = np.concatenate([self.thumbnails, other.thumbnails])
        return Pictures(self.digests + other.digests, self.sources + other.sources, thumbnails)

    def among(self, digests: Sequence[str]) -> Mask:
        known = set(digests)
        return np.array([digest in known for digest in self.digests], np.bool_)


@dataclass(frozen=True, eq=False)
class Seen:
    """The images of a run, and of the runs that its initial weights came from."""

    trained: Pictures
    held_out: Pictures  # empty where the data came with its own validation split

    def recognise(self, pictures: Pictures) -> tuple[Mask, Mask]:
        """Which of these were trained on, and which held out: as the same file, else as a copy, else as a version."""
        known = self.trained + self.held_out
        rows = _first_rows(pictures.digests, known.digests)
        unknown = np.flatnonzero(rows < 0)
        links = find_copies(pictures.thumbnails[unknown], known.thumbnails)
        found, closest = np.unique(links[0], return_index=True)
        rows[unknown[found]] = links[1, closest]
        rows = np.where(rows < 0, _first_rows(pictures.sources, known.sources), rows)
        return (rows >= 0) & (rows < len(self.trained)), rows >= len(self.trained)

    def after(self, earlier: "Seen | None") -> "Seen":
        """Add the images that the initial weights had seen, including those that are no longer in the data."""
        if not earlier:
            return self
        trained = self.trained + earlier.trained[~earlier.trained.among(self.trained.digests)]
        return Seen(trained, self.held_out)


def write_thumbnails(seen: Seen, folder: Path) -> None:
    pictures = seen.trained + seen.held_out
    with atomic_write(folder / THUMBNAILS) as file:
        np.savez(file, digests=np.array(pictures.digests, np.str_), thumbnails=pictures.thumbnails)


def read_thumbnails(folder: Path) -> dict[str, Thumbnails]:
    """Read the thumbnails, keyed by their files' digests. A checkpoint outside its run's folder has none."""
    try:
        with np.load(folder / THUMBNAILS) as stored:
            return dict(zip(stored["digests"].tolist(), stored["thumbnails"], strict=True))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return {}


def _first_rows(keys: Sequence[str], known: Sequence[str]) -> NDArray[np.int64]:
    rows = {key: row for row, key in reversed(list(enumerate(known))) if key}
    return np.array([rows.get(key, -1) for key in keys], np.int64)


@dataclass(frozen=True)
class History:
    """What a checkpoint says about its data."""

    classes: Classes
    held_out: tuple[str, ...] = ()
    seen: Seen | None = None  # release 0.1.0 did not store it, and imported weights have none
    is_run: bool = True  # and not imported

    def numbers(self, names: Sequence[str]) -> bool:
        """Whether the checkpoint decides the order of these classes.

        Sharing `person` with COCO's weights is not enough.
        """
        return self.is_run or set(self.classes.names) <= set(names)

    def recognise(self, pictures: Pictures) -> tuple[Mask, Mask]:
        """Which images of a data set's pool were trained on, and which held out.

        Without `seen`, data that has most of the held-out images is the run's own, and the rest may be trained on.
        """
        if self.seen:
            return self.seen.recognise(pictures)
        held_out = pictures.among(self.held_out)
        own_data = 2 * held_out.sum() > len(self.held_out)
        return ~held_out & own_data, held_out
