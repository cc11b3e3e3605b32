"""This process's share of every training step, made ahead by workers where there are cores to spare."""

import gc
import logging
import math
import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fpn_det.data.load.augment import Augmenter
from fpn_det.data.load.batches import Batcher
from fpn_det.data.load.image_cache import DecodedImages
from fpn_det.data.load.mixer import Mixer
from fpn_det.data.load.repeats import repeat_factors
from fpn_det.data.load.sampler import Draw, Sampler
from fpn_det.data.sizes import count_shapes, largest_input
from fpn_det.data.tiles import Tiles, in_tiles
from fpn_det.distributed import rank, world_size
from fpn_det.errors import UserError
from fpn_det.ops.resize import COARSEST_STRIDE
from fpn_det.records import Split
from fpn_det.schema import Settings
from fpn_det.signals import STOP_SIGNALS
from fpn_det.structures import Batch

log = logging.getLogger(__name__)

PREFETCH = 2  # steps that each worker keeps ready
# On a GPU each padded shape needs cuDNN's plans and a CUDA graph. Data that has many is padded more coarsely.
FEW_SHAPES, COARSE_MULTIPLE = 32, 64
LINUX = sys.platform == "linux"
START_METHOD = "fork" if LINUX else "spawn"  # forks share the annotations


class TrainingData(Dataset[list[Batch] | UserError]):
    def __init__(self, split: Split, settings: Settings, device: torch.device) -> None:
        train = settings.train
        sizes = settings.input
        if train.batch_size < world_size():
            raise UserError(
                f"train.batch_size={train.batch_size} counts the images of all {world_size()} processes, so some "
                f"would have none. Set it to {world_size()} or more."
            )
        self.on_gpu = device.type == "cuda"
        self.workers = settings.data.workers
        split = in_tiles(split, sizes)
        whole = split.whole if isinstance(split, Tiles) else split
        self.has_files = whole.source is None
        self.decoded = DecodedImages(whole, sizes) if self.has_files and whole is not split else None
        drawn = np.unique(split.owners[split.is_target]) if train.skip_empty_images else None
        repeats = repeat_factors(split, train.repeat_threshold) if train.repeat_threshold else None
        self.sampler = Sampler(split.sizes, train.batch_size, settings.seed, drawn, repeats)
        self.mix = train.mix
        mixes = self.mix.mosaic or self.mix.copy_paste
        multiple = COARSE_MULTIPLE if self.on_gpu and count_shapes(split, sizes) > FEW_SHAPES else COARSEST_STRIDE
        augment = Augmenter(train.augment, settings.model.has_masks)
        self.batcher = Batcher(
            split,
            augment,
            sizes.short_sides,
            sizes.max_side,
            settings.seed,
            train.size_per_image,
            multiple,
            self.decoded,
            reading=sizes,
            new_views=True,
            mixer=Mixer(self.mix, split, self.sampler, settings.model.has_masks) if mixes else None,
        )
        shares = np.array_split(np.arange(train.batch_size), world_size())
        share = shares[rank()]
        most, fewest = len(shares[0]), len(shares[-1])
        passes = min(math.ceil(most / (train.micro_batch or most)), fewest)  # alike everywhere, for SyncBatchNorm
        self.passes = [part.tolist() for part in np.array_split(share, passes)]
        depth = 5 if settings.model.has_masks else 3  # bytes a pixel; the masks' windows seldom cover an image twice
        self.step_bytes = len(share) * largest_input(split, sizes) * depth

    def __getitem__(self, draws: list[Draw]) -> list[Batch] | UserError:
        try:
            return self.batcher(draws, self.passes)
        except UserError as error:
            return error  # raised in a worker, it would arrive with a traceback in its message

    def stream(
        self, first_step: int = 0, progress: Callable[[int], float] = lambda _: 0.0
    ) -> Generator[list[Batch], None, None]:
        """The batches of each step from `first_step` on, without end. Close it to stop the workers.

        `progress` tells how much of the run will be done at a step. With workers, it is asked a few steps ahead.
        """
        workers = self._count_workers()
        opencv_threads = cv2.getNumThreads()
        start_method = START_METHOD if workers else None
        if start_method == "spawn":
            _require_main_guard()
        cv2.setNumThreads(0)  # its threads would take cores from the step, and they do not survive a fork
        readers = ThreadPoolExecutor(torch.get_num_threads())  # without workers, the step's cores are idle meanwhile
        self.batcher.spread = readers.map if self.has_files and not workers else map
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=self._draws(first_step, progress),
            num_workers=workers,
            prefetch_factor=PREFETCH if workers else None,
            pin_memory=self.on_gpu,
            worker_init_fn=_start_worker,
            multiprocessing_context=start_method,
            generator=torch.Generator(),
        )
        if self.on_gpu:
            gc.collect()  # a worker would die if it collected an earlier run's CUDA objects
        steps = iter(loader)
        try:
            for batches in steps:
                if isinstance(batches, UserError):
                    raise batches
                yield batches
        finally:
            readers.shutdown()
            cv2.setNumThreads(opencv_threads)
            if workers:
                steps._shutdown_workers()  # type: ignore[attr-defined]  # now, as they ignore the signal at exit
            if self.decoded:
                self.decoded.clear()

    def _draws(self, first_step: int, progress: Callable[[int], float]) -> Iterator[list[Draw]]:
        for step, draws in enumerate(self.sampler.steps(first_step), first_step):
            mixed = progress(step) < self.mix.until
            yield [draw._replace(mixed=mixed) for draw in draws]

    def _count_workers(self) -> int:
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        cores = (len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1) // neighbours
        # On a CPU, a worker that takes a core from one of the step's threads holds all of them up.
        spare = np.clip(cores - 1, 1, 8) if self.on_gpu else np.clip(cores - torch.get_num_threads(), 0, 2)
        wanted = int(spare) if self.workers is None else self.workers
        if not (wanted and LINUX):
            return wanted
        free = shutil.disk_usage("/dev/shm").free
        steps = free // neighbours // self.step_bytes - 2  # two more are in the trainer's hands
        fitting = max(steps // PREFETCH, 0)
        if fitting < wanted:
            log.warning(
                f"Shared memory (/dev/shm) has {free >> 20} MB free, which is enough for {fitting} of {wanted} loader "
                f"workers, so {fitting} are used. Give it more, in Docker with --shm-size=8g."
            )
        return min(wanted, fitting)


def _require_main_guard() -> None:
    """A spawned worker runs the user's script again. If that kills it, handing it the data would block for ever."""
    probe = multiprocessing.get_context("spawn").Process()
    probe.start()
    probe.join()
    if probe.exitcode:
        raise UserError(
            "The loader's workers cannot start, because each runs your script again. "
            'Put its work under `if __name__ == "__main__":`, or set data.workers=0.'
        )


def _start_worker(_: int) -> None:
    # Ctrl-C and schedulers signal every process. The trainer must outlive its workers' share of that, to save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # collecting would write to every inherited object, and so copy it
