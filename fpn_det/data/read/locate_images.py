"""Finding the images of a split that was opened without them, for those few that a report shows."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fpn_det.data.read.folders import canonical
from fpn_det.data.read.layout import find_layout
from fpn_det.data.read.parsing import Unreadable
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError
from fpn_det.records import Split
from fpn_det.schema.data import DataSettings


def locate_images(split: Split, settings: DataSettings) -> Split:
    """For COCO data; the other formats find their images anyway. No image is opened or checked."""
    paths, name = {}, canonical(split.name)
    # An annotation file alone says nothing of images, and the folders around it may be vast.
    if (settings.root and Path(settings.root).is_dir()) or getattr(getattr(settings, name, None), "images", None):
        with suppress(UserError, Unreadable):
            readers = find_layout(settings, {name}, True, Findings()).readers
            paths = {str(e.id): e.path for e in (readers.get(name) or readers["train"])(Findings()).entries if e.path}
    located = [
        os.fsencode(paths[own]) if (own := str(id)) in paths else path
        for id, path in zip(split.ids.tolist(), split.paths, strict=True)
    ]
    return replace(split, paths=np.array(located, np.bytes_))
