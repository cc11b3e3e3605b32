import json
import multiprocessing
import os
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

from fpn_det.data.load.loader import TrainingData
from fpn_det.errors import UserError
from fpn_det.fast.memory import keep_freed_memory
from fpn_det.records import Classes, Objects, Split
from fpn_det.schema import Settings

CPU = torch.device("cpu")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or /dev/shm")


def make_split(paths, sizes, boxes, counts):
    rows = len(boxes)
    flags = np.zeros(rows, bool)
    objects = Objects(np.array(boxes, float), np.ones(rows, np.int64), np.ones(rows), flags, flags)
    return Split(
        "train",
        Classes(("a", "b"), (1, 2)),
        np.arange(len(paths)),
        np.array([os.fsencode(path) for path in paths]),
        np.array(sizes),
        np.zeros(len(paths), bool),
        np.cumsum([0, *counts]),
        objects,
    )


@pytest.fixture
def split(tmp_path):
    """Four images with a white box each, and one with none."""
    sizes = [(90, 120), (120, 90), (100, 100), (80, 240), (90, 120)]
    for number, size in enumerate(sizes):
        image = np.zeros((*size, 3), np.uint8)
        image[20:50, 10:40] = 255 * (number < 4)
        cv2.imwrite(str(tmp_path / f"{number}.png"), image)
    return make_split([tmp_path / f"{n}.png" for n in range(5)], sizes, [[10, 20, 40, 50]] * 4, [1, 1, 1, 1, 0])


def settings(workers=0, **train):
    made = Settings()
    made.data.workers, made.input.short_sides, made.input.max_side = workers, [48, 64, 72], 128
    return replace(made, train=replace(made.train, **train))


def steps(split, settings, count, first=0):
    with closing(TrainingData(split, settings, CPU).stream(first)) as stream:
        return list(islice(stream, count))


def test_batches_are_bytes_with_boxes_on_their_objects(split):
    sides = set()
    for [batch] in steps(split, settings(), 15):
        assert batch.images.pixels.dtype == torch.uint8
        assert [side % 32 for side in batch.images.pixels.shape[1:3]] == [0, 0]
        sides |= set(batch.images.sizes.min(1).values.tolist())
        for pixels, boxes, labels, valid in zip(batch.images.pixels, *batch.targets[:3], strict=True):
            rows, columns = (pixels[..., 0] > 127).nonzero().T
            assert valid.sum() == (len(rows) > 0)
            if valid.any():
                found = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert (boxes[0] - found).abs().max() <= 0.51
                assert labels[0] == 1
    assert sides == {42, 48, 64, 72}  # the widest image is held to its long side


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_and_the_starting_step_do_not_change_the_batches(split):
    alone = steps(split, settings(workers=0), 9)
    torch.testing.assert_close(steps(split, settings(workers=4), 7, first=2), alone[2:], rtol=0, atol=0)
    assert not multiprocessing.active_children()


def test_augmentation_and_sampling_differ_between_epochs_and_repeats(split):
    one = make_split([split[0].path], [(90, 120)], [[10, 20, 40, 50]], [1])
    jitter = settings(batch_size=3, augment=[{"name": "Affine", "translate_percent": [-0.05, 0.05], "p": 1}])
    batches = [batch for [batch] in steps(one, jitter, 3)]
    assert len({seed for batch in batches for seed in batch.seeds.tolist()}) == 9
    assert len({tuple(boxes[0].tolist()) for batch in batches for boxes in batch.targets.boxes}) >= 7


def test_the_passes_of_a_step_are_parts_of_its_whole_batch(split):
    [[whole]] = steps(split, settings(batch_size=5, size_per_image=True), 1)
    [parts] = steps(split, settings(batch_size=5, size_per_image=True, micro_batch=2), 1)
    assert [len(part.seeds) for part in parts] == [2, 2, 1]
    assert torch.equal(torch.cat([part.images.pixels for part in parts]), whole.images.pixels)
    assert torch.equal(torch.cat([part.seeds for part in parts]), whole.seeds)


def test_an_image_lost_in_a_worker_is_named_without_a_traceback(split):
    split[2].path.unlink()
    with pytest.raises(UserError, match=r"2\.png") as error:
        steps(split, settings(workers=1), 3)
    assert "Traceback" not in str(error.value)


@linux
def test_a_shortage_of_shared_memory_is_named_and_survived(split):
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=100_000)),
        mock.patch("fpn_det.data.load.loader.log") as log,
    ):
        short = steps(split, settings(workers=2), 3)
    assert re.search("/dev/shm.*0 of 2.*--shm-size", log.warning.call_args.args[0])
    torch.testing.assert_close(short, steps(split, settings(), 3))


@linux
@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.long)])
def test_workers_do_not_copy_annotations_the_size_of_coco(split, count):
    # In a new process, as a run is. After other tests the figure depends on the heap that they leave.
    program = f"from tests.data.test_loader import *; print(workers_megabytes({str(split[0].path)!r}, {count}))"
    megabytes = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2]))
    print(megabytes)
    assert len(megabytes) == 2
    assert max(megabytes) < 50  # the annotations alone take more


def workers_megabytes(path, count, images=118_000):
    keep_freed_memory()
    boxes = np.tile([10, 20, 40, 50], (images * 8, 1))
    coco = make_split([Path(path)] * images, [(90, 120)] * images, boxes, [8] * images)
    with closing(TrainingData(coco, settings(workers=2, batch_size=4), CPU).stream()) as stream:
        for _ in range(count):
            next(stream)
        return [private_megabytes(worker.pid) for worker in multiprocessing.active_children()]


def private_megabytes(pid):
    return sum(map(int, re.findall(r"Private_Dirty: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()))) / 1024
