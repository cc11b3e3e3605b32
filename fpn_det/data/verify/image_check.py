"""Decode every image once, in parallel, and cache the result for files that have not changed."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import cv2
import msgspec
import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from fpn_det.data.decoding.jpeg import CutShort
from fpn_det.data.decoding.raster import Unsuited
from fpn_det.data.images import decode, read_raster, to_grey
from fpn_det.data.read.tree import common_folder
from fpn_det.data.split.appearance import summarise
from fpn_det.errors import UserError
from fpn_det.files import atomic_write, cache_folder
from fpn_det.progress import track

log = logging.getLogger(__name__)

MAX_THREADS = 16
CHUNK = 1024  # images handed to the threads at a time, which bounds memory and the wait after Ctrl-C


class Facts(msgspec.Struct, array_like=True, gc=False):
    fault: str = ""  # why the image cannot be read, if so
    height: int = 0
    width: int = 0
    digest: str = ""  # of the file's bytes
    thumbnail: bytes = b""  # grey
    stamp: tuple[int, int, int] | None = None
    key: float | None = None  # from 0 to 1, derived from the image's content
    cut: bool = False  # a JPEG that decodes, with grey or blur where its data is missing
    pages: int = 1
    bands: int = 3
    levels: tuple[tuple[float, float], ...] = ()  # of a deep image: each band's lowest and highest value
    white: float = 0  # of a deep image, for a model without a range; 0 where there is none
    cure: str = ""  # how to fix the fault, if not by replacing the file


def inspect_images(paths: Sequence[str], description: str, ignore_exif: bool = False) -> list[Facts]:
    if not paths:
        return []
    keys = [os.fsencode(path) for path in paths]
    name = short_digest(ascii((common_folder(paths), ignore_exif, cv2.__version__, Facts.__struct_fields__)).encode())
    cache = cache_folder() / "images" / name
    with _one_at_a_time(cache):
        known = _load(cache)
        stale = list(dict.fromkeys(key for key in keys if key not in known or _has_changed(key, known[key])))
        if stale:
            try:
                for key, facts in track(_inspect_all(stale, ignore_exif), description, len(stale)):
                    known[key] = facts
            finally:  # an interrupted check keeps what it has done
                with suppress(UserError), atomic_write(cache) as file:
                    file.write(msgspec.msgpack.encode(known))
    return [known[key] for key in keys]


@contextmanager
def _one_at_a_time(cache: Path) -> Iterator[None]:
    """Of the processes of one run, the first decodes and the others read its cache. Without a cache, all decode."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(cache.with_suffix(".lock"))
            try:
                stack.enter_context(lock.acquire(timeout=2))
            except Timeout:
                log.info("Waiting for another process that is checking the same images.")
                stack.enter_context(lock.acquire())
        yield


def _load(cache: Path) -> dict[bytes, Facts]:
    try:
        return msgspec.msgpack.decode(cache.read_bytes(), type=dict[bytes, Facts])
    except (OSError, ValueError, msgspec.DecodeError):
        return {}


def _stamp(path: bytes) -> tuple[int, int, int]:
    status = os.stat(path)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # a copy can keep its mtime, but not its ctime


def _has_changed(path: bytes, facts: Facts) -> bool:
    try:
        return facts.stamp != _stamp(path)
    except OSError:
        return True


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _inspect_all(paths: list[bytes], ignore_exif: bool) -> Iterator[tuple[bytes, Facts]]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as threads:  # decoding releases the GIL
        for start in range(0, len(paths), CHUNK):
            chunk = paths[start : start + CHUNK]
            yield from zip(chunk, threads.map(lambda path: _inspect(path, ignore_exif), chunk), strict=True)


def _decode_grey(data: bytes, ignore_exif: bool) -> tuple[NDArray[np.uint8], bool]:
    try:
        return decode(data, cv2.IMREAD_GRAYSCALE, ignore_exif, checked=False), False
    except CutShort as error:
        if error.pixels is None:
            raise
        return error.pixels, True


def _inspect(path: bytes, ignore_exif: bool) -> Facts:
    """Inspect one file. A faulty one gets no stamp, so that it is inspected again next time."""
    try:
        stamp = _stamp(path)
        data = Path(os.fsdecode(path)).read_bytes()
        raster = read_raster(data, ignore_exif)
        levels = raster.levels() if raster and raster.is_deep else None
        grey, cut = (to_grey(raster, levels), False) if raster else _decode_grey(data, ignore_exif)
    except OSError as error:
        return Facts(error.strerror or str(error))
    except Unsuited as error:
        return Facts(error.what, cure=error.cure)
    except (ValueError, MemoryError) as error:
        return Facts(str(error) or "the image does not fit in memory")
    thumbnail, key = summarise(grey)
    facts = Facts("", grey.shape[0], grey.shape[1], short_digest(data), thumbnail, stamp, key, cut)
    if raster:
        facts.pages = raster.pages
        facts.bands = raster.values.shape[2]
    if raster and levels is not None:
        facts.levels = tuple((low, high) for low, high in levels.tolist())
        with suppress(Unsuited):
            facts.white = raster.nominal_range(levels)[1]
    return facts
