"""Reading cameras, and reading and writing videos through the FFmpeg that OpenCV brings."""

import os
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import cv2
import numpy as np
from cv2.typing import MatLike

from fpn_det.data.images import Pixels
from fpn_det.errors import UserError
from fpn_det.inference.media.containers import read_container

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".avi", ".mkv", ".webm", ".wmv", ".asf"}
VIDEO_SUFFIXES |= {".mpg", ".mpeg", ".m2v", ".vob", ".mts", ".m2ts", ".ogv", ".mxf", ".dv", ".y4m", ".mjpg", ".mjpeg"}
VIDEO_SUFFIXES |= {".flv", ".h264", ".264", ".h265", ".265", ".hevc"}
USUAL_FPS, HIGHEST_FPS = 25, 600  # where a file states no rate, or a higher one than cameras have
WHOLE = 0.9  # of the stated length, which in some containers is an estimate, or that of the sound


class VideoReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._capture = _open(path)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self.length = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)  # 0: not stated
        self._stated_fps = self._capture.get(cv2.CAP_PROP_FPS)
        self.fps = self._stated_fps if 0 < self._stated_fps <= HIGHEST_FPS else USUAL_FPS
        self._container = read_container(path)
        if self._container.shown_seconds:
            self.length = min(self.length, round(self._container.shown_seconds * self._stated_fps))

    def frames(self, step: int = 1) -> Iterator[tuple[int, float, Pixels]]:
        """Every `step`th frame, upright, after its number and its time in seconds. A broken end raises."""
        capture = self._capture
        seconds = 0.0
        for number in count():
            if not capture.grab():
                break
            seconds = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if number % step == 0:
                decoded, frame = capture.retrieve()
                if not decoded:
                    break
                yield number, seconds, _to_rgb(frame)
        if not number:
            raise UserError(f"{self.path}: no frame can be read. Replace the file, or convert it to H.264 in MP4.")
        if self._broke_off(number, seconds):
            raise UserError(
                f"{self.path}: the video ends after only {number:,} of its {self.length:,} frames. "
                "The results for those frames were kept. Copy the file again."
            )

    def _broke_off(self, frames: int, seconds: float) -> bool:
        if self._container.cut_short and frames != self.length:
            return True
        if max(frames, seconds * self._stated_fps + 1) >= WHOLE * self.length:
            return False
        return not self._container.whole or frames < WHOLE * self._count_packets()

    def _count_packets(self) -> int:
        """The frames that the file holds, whether or not they can be decoded."""
        undecoded = _open(self.path, cv2.CAP_PROP_FORMAT, -1)
        return sum(1 for _ in iter(undecoded.grab, False))


def camera_frames(camera: int) -> Iterator[tuple[int, float, Pixels]]:
    """Frames without end, each after its number and the seconds since the first. Closing this frees the camera."""
    capture = cv2.VideoCapture(camera)
    try:
        if not capture.isOpened():
            raise UserError(f"Camera {camera} cannot be opened. Check its number, and that no other program uses it.")
        capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)  # or a slow model would be given old frames
        for number in count():
            decoded, frame = capture.read()
            if not decoded:
                raise UserError(f"Camera {camera} gives no picture after {number:,} frames. Check its connection.")
            now = time.monotonic()
            if not number:
                start = now
            yield number, now - start, _to_rgb(frame)
    finally:
        capture.release()


def _to_rgb(frame: MatLike) -> Pixels:
    return np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), np.uint8)


def _open(path: Path, *properties: int) -> cv2.VideoCapture:
    # As bytes and absolute, so that no name is taken for a protocol or trips over its encoding.
    return cv2.VideoCapture(os.fsencode(path.absolute()), cv2.CAP_FFMPEG, properties)  # type: ignore[call-overload]


class VideoWriter:
    """VP9, without sound. Browsers play it, and OpenCV's wheels cannot write H.264."""

    def __init__(self, path: Path, fps: float, height: int, width: int) -> None:
        self.path = path
        self.written = 0
        codec = cv2.VideoWriter.fourcc(*"vp09")
        rate = max(round(fps, 2), 0.01)
        name = os.fsencode(path.absolute())
        self._writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, codec, rate, (width, height))  # type: ignore[call-overload]

    def add(self, frame: Pixels) -> None:
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        self.written += 1

    def close(self) -> None:
        self._writer.release()
        if VideoReader(self.path).length != self.written:  # OpenCV reports no failure to write
            raise OSError("the video was not written completely")
