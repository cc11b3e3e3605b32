"""The pool of unlabelled images, each reduced to the few values that choosing among them needs."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from fpn_det.data.read.draft import Draft, Entry, make_objects
from fpn_det.data.split.appearance import summarise
from fpn_det.data.split.history import Pictures
from fpn_det.data.verify.image_check import Facts, short_digest
from fpn_det.errors import UserError
from fpn_det.geometry.pairs import Rows
from fpn_det.inference.instances import Instances
from fpn_det.inference.sources import Media, MediaFrame


@dataclass(frozen=True)
class Doubts:
    """A row for each class that has detections in an image."""

    images: Rows  # rising
    labels: Rows
    amounts: NDArray[np.float64]


@dataclass(frozen=True)
class Pool:
    places: list[tuple[Media, int | None]]  # each image's file, and in a video its frame's number
    pictures: Pictures
    doubts: Doubts


def doubt(scores: NDArray[np.floating]) -> NDArray[np.floating]:
    """A detection's uncertainty: 1 if it is as likely wrong as right, and 0 if the model is certain."""
    return 4 * scores * (1 - scores)


def gather_pool(results: Iterable[tuple[MediaFrame, Instances]]) -> Pool:
    places: list[tuple[Media, int | None]] = []
    entries = []
    images = array("q")
    labels = array("q")
    amounts = array("d")
    for frame, found in results:
        by_class = np.bincount(found.labels, doubt(found.scores))
        present = np.flatnonzero(by_class)
        images.extend([len(places)] * len(present))
        labels.extend(present.tolist())
        amounts.extend(by_class[present].tolist())
        thumbnail, _ = summarise(np.asarray(cv2.cvtColor(frame.pixels, cv2.COLOR_RGB2GRAY), np.uint8))
        # A frame has no file of its own, and blank frames are too flat to be matched by their looks.
        digest = _digest(frame.media.path) if frame.number is None else short_digest(thumbnail)
        entries.append(Entry(0, frame.media.name, "", None, facts=Facts(digest=digest, thumbnail=thumbnail)))
        places.append((frame.media, frame.number))
    no_rows = np.zeros(0, np.int64)
    unlabelled = Draft("", entries, [], make_objects([], []), no_rows, no_rows, "object")
    doubts = Doubts(np.asarray(images), np.asarray(labels), np.asarray(amounts))
    return Pool(places, Pictures.of(unlabelled), doubts)


def _digest(path: Path) -> str:
    try:
        return short_digest(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Leave the images in place while the command runs.") from None
