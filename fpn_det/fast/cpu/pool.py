"""Memory for the kernels' large tensors, kept from one step to the next.

The C allocator either hands large blocks back to the system, which then faults them in again page by page, or, told to
keep them, leaves a third of its heap in holes. A step frees nearly all that it takes, so best fit packs it well.
"""

import bisect
import math
import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

SMALLEST = 2**18  # bytes; the C allocator does well below this
LARGE = 2**25  # such blocks come from the far end of a hole, so that small ones that outlive them do not split it
REGION = 2**30  # asked of the system at once; only the pages that are used take memory
GRAIN = 4096 + 256  # not whole pages, or all tensors would start in the same sets of the cache
ROOM = 2**27  # bytes in use, below which it is better to keep a result than to make it again
DTYPES = {torch.float32: np.float32, torch.float64: np.float64}

Block = tuple[int, int, int]  # region, start, end
Owner = weakref.ref[np.ndarray]


class Pool:
    def __init__(self) -> None:
        self.regions: list[mmap.mmap] = []
        self.free: list[Block] = []  # in order, and no two touch
        self.lent: dict[int, tuple[Owner, Block]] = {}  # by the id of the reference
        self.returned: deque[Owner] = deque()  # a tensor can die at any moment, also while the lock is held
        self.used = 0
        self.lock = threading.Lock()

    def empty(self, like: Tensor, *shape: int, channels_last: bool = False) -> Tensor:
        """As `like.new_empty(shape)`. Never a view, because autograd adds gradients in place only to other tensors."""
        size = math.prod(shape) * like.element_size()
        if size < SMALLEST:
            layout = torch.channels_last if channels_last else torch.contiguous_format
            return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
        block = self._take(math.ceil(size / GRAIN) * GRAIN)
        stored = (shape[0], *shape[2:], shape[1]) if channels_last else shape
        array: np.ndarray = np.ndarray(stored, DTYPES[like.dtype], self.regions[block[0]], block[1])
        owner = weakref.ref(array, self.returned.append)
        self.lent[id(owner)] = owner, block
        return torch.from_numpy(array.transpose(0, 3, 1, 2) if channels_last else array)

    def has_room(self) -> bool:
        """Whether so little was in use, when memory was last taken, that some more is of no concern."""
        return self.used < ROOM

    def trim(self) -> None:
        """Hand the pages that no tensor uses back to the system."""
        with self.lock:
            self._collect()
            for region, start, end in self.free:
                first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
                if first < last:
                    self.regions[region].madvise(mmap.MADV_DONTNEED, first, last - first)

    def _collect(self) -> None:
        while self.returned:
            self._release(*self.lent.pop(id(self.returned.popleft()))[1])

    def _take(self, size: int) -> Block:
        with self.lock:
            self._collect()
            self.used += size
            holes = [(end - start, i) for i, (_, start, end) in enumerate(self.free) if end - start >= size]
            fits = min(holes)[1] if holes else len(self.free)
            if not holes:
                self.regions.append(_new_region(max(size, REGION)))
                self.free.append((len(self.regions) - 1, 0, len(self.regions[-1])))
            region, start, end = self.free[fits]
            if size >= LARGE and end < len(self.regions[region]):
                taken, left = (region, end - size, end), (region, start, end - size)
            else:
                taken, left = (region, start, start + size), (region, start + size, end)
            self.free[fits : fits + 1] = [left] if size < end - start else []
            return taken

    def _release(self, region: int, start: int, end: int) -> None:
        self.used -= end - start
        first = last = bisect.bisect(self.free, (region, start, end))
        if last < len(self.free) and self.free[last][:2] == (region, end):
            end = self.free[last][2]
            last = last + 1
        if first and self.free[first - 1][::2] == (region, start):
            start = self.free[first - 1][1]
            first = first - 1
        self.free[first:last] = [(region, start, end)]


def _new_region(size: int) -> mmap.mmap:
    region = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build of it
        region.madvise(mmap.MADV_HUGEPAGE)  # one page fault for each 2 MB, not 512
    return region


_pool = Pool()
empty, has_room, trim = _pool.empty, _pool.has_room, _pool.trim


def empty_planes(like: Tensor, *shape: int) -> Tensor:
    return empty(like, *shape, channels_last=True)
