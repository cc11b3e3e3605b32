"""What a detector must stand in another's program, whatever runs it."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def pictures(count):
    """Each of its own size and content."""
    rng = np.random.default_rng(0)
    images = [np.full((60 + n, 90 - n, 3), 110, np.uint8) for n in range(count)]
    for number, image in enumerate(images):
        x, y = rng.integers(30, size=2)
        image[y : y + 24, x : x + 24] = (0, 255, 0) if number % 2 else (255, 0, 0)
    return images


def assert_each_caller_gets_its_own(detector, calls):
    images = pictures(16)
    wanted = [detector(image)[0].boxes for image in images]
    assert len({boxes.tobytes() for boxes in wanted}) == len(images)
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda n: detector(images[n % len(images)])[0].boxes, range(calls)))
    assert all(np.array_equal(boxes, wanted[n % len(images)]) for n, boxes in enumerate(found))


def assert_survives_pickling(detector):
    [image] = pictures(1)
    [before], [after] = detector(image), pickle.loads(pickle.dumps(detector))(image)
    assert len(before) and np.array_equal(before.boxes, after.boxes) and before.names == after.names


FORKING = """
import multiprocessing, sys, numpy as np, fpn_det
path, runtime = sys.argv[1], sys.argv[2] or None
image = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
detector = fpn_det.load(path, "cpu", runtime=runtime)
wanted = detector(image)[0].scores
def inherited(_): return detector(image)[0].scores
def loaded(_): return fpn_det.load(path, "cpu", runtime=runtime)(image)[0].scores
def sent(own): return own(image)[0].scores
for work, given in (inherited, None), (loaded, None), (sent, detector):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            print(np.allclose(pool.apply_async(work, [given]).get(60), wanted, atol=1e-4))
        except fpn_det.UserError as error:
            print(error)
"""


def in_forked_pools(path, runtime=""):
    """What comes of a detector that a forked worker inherits, loads, and is sent."""
    command = [sys.executable, "-c", FORKING, path, runtime]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


GROWING = """
import sys, numpy as np, fpn_det
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
detector, rng = fpn_det.load(sys.argv[1], "cpu", runtime=sys.argv[2] or None), np.random.default_rng(0)
for number, size in enumerate(rng.choice(500 * 500, 3000, replace=False)):
    detector(rng.integers(256, size=(100 + size // 500, 100 + size % 500, 3), dtype=np.uint8))
    if number in (299, 2999):
        print(resident())
"""


def growth_over_many_sizes(path, runtime=""):
    """Megabytes, from the 300th size of image to the 3,000th."""
    done = subprocess.run([sys.executable, "-c", GROWING, path, runtime], capture_output=True, text=True, check=True)
    early, late = map(int, done.stdout.split())
    return late - early
