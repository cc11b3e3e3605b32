"""Large images kept decoded on the disk while a run lasts, so that a tile costs only its own pixels."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fpn_det.data.images import UNSET, read_image
from fpn_det.data.verify.image_check import short_digest
from fpn_det.errors import UserError
from fpn_det.files import atomic_write, cache_folder
from fpn_det.records import Record, Split
from fpn_det.schema.input import InputSettings

log = logging.getLogger(__name__)

FEWEST_PIXELS = 2**21  # a smaller image is decoded in a fraction of a step
DISK_RESERVE = 5 * 2**30  # bytes that stay free, for the checkpoints


class DecodedImages:
    """Workers and processes share the files. Any of them may go at any time, which costs only a decoding."""

    def __init__(self, split: Split, settings: InputSettings = UNSET) -> None:
        # Named after the data, so that what a killed run left is used and removed by the next.
        self.folder = cache_folder() / "decoded" / short_digest(split.paths.tobytes())
        self.settings = settings
        self.warned = False

    def read(self, record: Record) -> NDArray[np.uint8]:
        if record.height * record.width >= FEWEST_PIXELS:
            with suppress(OSError, ValueError, EOFError, NotImplementedError, UserError):
                return np.load(self._store(record), mmap_mode="r")
        return self._decode(record)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _decode(self, record: Record) -> NDArray[np.uint8]:
        return read_image(record.path, record.ignore_exif, True, self.settings)

    def _store(self, record: Record) -> Path:
        status = record.path.stat()
        identity = record.path, record.ignore_exif, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        reading = self.settings.bands, self.settings.pixel_range
        path = self.folder / f"{short_digest(ascii((identity, reading)).encode())}.npy"
        if not path.exists() and self._has_room(3 * record.height * record.width):
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    with atomic_write(path) as file:
                        np.save(file, self._decode(record))
        return path

    def _has_room(self, size: int) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        room = shutil.disk_usage(self.folder).free > size + DISK_RESERVE
        if not (room or self.warned):
            self.warned = True
            log.warning(
                f"The disk of {self.folder} has no room for more decoded images, so the rest are decoded again for "
                "each tile, which is slow. Free some space, or move the cache with XDG_CACHE_HOME."
            )
        return room
