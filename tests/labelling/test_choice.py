from pathlib import Path

import cv2
import numpy as np
import pytest

from fpn_det.data.split.history import Pictures
from fpn_det.inference.instances import Instances
from fpn_det.inference.sources import Media, MediaFrame
from fpn_det.labelling.choice import choose, find_labelled
from fpn_det.labelling.pool import gather_pool

NOTHING = Pictures.known_by((), (), {})
CLIP = Media(Path("clip.mp4"), "clip.mp4", "clip", is_video=True)


def scene(seed):
    cells = np.random.default_rng(seed).integers(30, 220, (8, 8, 1), np.uint8).repeat(3, 2)
    return cv2.resize(cells, (64, 64), interpolation=cv2.INTER_LINEAR)


def pool_of(*frames):
    """Each frame is its pixels, and then a (label, score) for each detection."""

    def results():
        for number, (pixels, *rows) in enumerate(frames):
            labels, scores = np.reshape(rows, (-1, 2)).T
            found = Instances(np.zeros((len(rows), 4)), scores, labels.astype(np.int64))
            yield MediaFrame(np.ascontiguousarray(pixels), CLIP.path, number, media=CLIP), found

    return gather_pool(results())


def chosen(pool, count, labelled=NOTHING):
    return [choice.image for choice in choose(pool, count, labelled, find_labelled(pool, labelled))]


def test_an_unsure_detection_beats_sure_and_faint_ones():
    pool = pool_of((scene(0), (0, 0.99), (0, 0.98)), (scene(1), (0, 0.06)), (scene(2), (0, 0.5)), (scene(3),))
    assert chosen(pool, 1) == [2]


def test_a_common_class_does_not_take_every_choice():
    pool = pool_of(*[(scene(seed), (0, 0.5), (0, 0.5)) for seed in range(9)], (scene(9), (1, 0.5)))
    choices = choose(pool, 2, NOTHING, np.zeros(10, bool))
    assert [choice.label for choice in choices] == [0, 1]
    assert choices[1].nearest == 0


@pytest.mark.parametrize("detections", [[], [(0, 0.5)]])
def test_of_equal_doubts_the_image_least_like_the_labelled_ones_is_first(detections):
    labelled = pool_of((scene(0),)).pictures
    pool = pool_of((scene(0) + 15, *detections), (scene(1), *detections))
    assert not find_labelled(pool, labelled).any()
    assert chosen(pool, 2, labelled) == [1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_each_unlabelled_scene_is_chosen_once_however_many_copies_it_has(seed):
    random = np.random.default_rng(seed)
    scenes = random.integers(0, 6, 400)

    def copy(number):
        turned = np.rot90(scene(number), random.integers(4))
        return (turned + random.integers(-3, 4, turned.shape)).astype(np.uint8)

    pool = pool_of(*[(copy(number), (random.integers(3), random.random())) for number in scenes])
    assert sorted(scenes[chosen(pool, 50, pool_of((scene(0),)).pictures)]) == [1, 2, 3, 4, 5]


def test_blank_frames_are_copies_too():
    assert chosen(pool_of(*[(np.zeros((8, 8, 3), np.uint8),)] * 5), 3) == [0]
