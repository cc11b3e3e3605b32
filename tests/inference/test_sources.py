"""What a detector can be called on."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from fpn_det.errors import UserError
from tests.inference.blobs import blob_detector, paint

FRAMES = [paint(48, 64, [[x, 10, x + 10, 30]]) for x in range(3)]


def film(path, frames):
    """Without loss, whatever the suffix, so that the colours are exact."""
    writer = cv2.VideoWriter("film.avi", cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"FFV1"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return Path("film.avi").rename(path)


def lefts(results):
    return [found.boxes[0, 0] for found in results]


def test_one_image_or_a_batch_in_any_form():
    detector, batch = blob_detector(), torch.from_numpy(np.stack(FRAMES)).permute(0, 3, 1, 2)
    Image.fromarray(FRAMES[2]).save("a.png")
    for several in batch, batch / 255, list(batch), iter(FRAMES):
        assert lefts(detector(several)) == [0, 1, 2]
    for one in batch[2], batch[2, :1], FRAMES[2][..., 0], Path("a.png").read_bytes(), "a.png":
        assert lefts(detector(one)) == lefts(detector.stream(one)) == [2]


def test_a_videos_results_tell_their_frames():
    video = film("clip.avi", FRAMES)
    results = list(blob_detector().stream("clip.avi", keep_images=True))
    assert lefts(results) == [found.frame for found in results] == [0, 1, 2]
    assert [found.seconds for found in results] == pytest.approx([0, 0.1, 0.2])
    assert {found.source for found in results} == {video.absolute()}
    np.testing.assert_array_equal([found.image for found in results], FRAMES)
    video.write_bytes(b"broken")
    for wrong in video, "absent.mp4":
        with pytest.raises(UserError, match=str(wrong)):
            blob_detector()(wrong)


def test_a_folder_is_searched_and_a_broken_file_is_named(caplog):
    Path("in/day").mkdir(parents=True)
    Image.fromarray(FRAMES[2]).save("in/day/b.png")
    Path("in/a.jpg").write_bytes(b"broken")
    film("in/clip.avi", FRAMES[:2])
    results = blob_detector()("in")
    assert [(found.source.name, found.frame) for found in results] == [
        ("b.png", None),
        ("clip.avi", 0),
        ("clip.avi", 1),
    ]
    assert lefts(results) == [2, 0, 1]
    assert "a.jpg" in caplog.text
    Path("empty").mkdir()
    with pytest.raises(UserError, match="no images"):
        blob_detector()("empty")


class Camera:
    """Stands in for OpenCV's capture. Only number 0 exists."""

    def __init__(self):
        self.taken, self.is_held = 0, False

    def __call__(self, number):
        self.is_held = number == 0
        return self

    def isOpened(self):
        return self.is_held

    def set(self, *_):
        return False

    def read(self):
        self.taken += 1
        return (True, FRAMES[self.taken - 1][..., ::-1].copy()) if self.taken <= len(FRAMES) else (False, None)

    def release(self):
        self.is_held = False


@pytest.fixture
def camera(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", camera := Camera())
    return camera


def test_a_cameras_frames_do_not_wait_for_a_batch_and_leaving_frees_it(camera, detector):
    for found in detector.stream(0, keep_images=True):
        assert (found.source, found.frame + 1, camera.is_held) == (0, camera.taken, True)
        np.testing.assert_array_equal(found.image, FRAMES[found.frame])
        if found.frame == 1:
            break
    assert (camera.taken, camera.is_held) == (2, False)


def test_a_camera_that_fails_is_named(camera):
    with pytest.raises(UserError, match="Camera 1 cannot be opened"):
        next(blob_detector().stream(1))
    with pytest.raises(UserError, match="after 3 frames"):
        list(blob_detector().stream(0))
    assert not camera.is_held
    with pytest.raises(UserError, match=r"stream\(0\)"):
        blob_detector()(0)
