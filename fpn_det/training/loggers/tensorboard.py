"""A run's record: metrics.jsonl and TensorBoard."""

import json
import time
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from fpn_det.files import atomic_write, writing
from fpn_det.training.run.folder import RunFolder

Row = dict[str, Any]

TENSORBOARD_GROUPS = {"loss": ("loss", "rpn", "roi", "mask", "retina"), "val": ("val", "AP", "AR", "segm")}


class Curves:
    """Both files are written anew from the checkpoint's rows, so a resumed run has no repeats and no forks.

    Writes are synchronous. TensorBoard's own writer has a thread, which a full disk would kill unseen.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.events = folder.tensorboard / f"events.out.tfevents.{time.time_ns()}.fpn_det"

    def rewrite(self, rows: Sequence[Row]) -> None:
        folder = self.folder
        with atomic_write(folder.metrics) as file:
            file.writelines(map(_line, rows))
        with writing(folder.path):
            kept = {folder.picture(row["step"]) for row in rows if "AP50" in row}
            for stale in {*folder.pictures.glob("step_*.jpg")} - kept:
                stale.unlink()
            folder.tensorboard.mkdir(exist_ok=True)
            # A TensorBoard that is open stops for good if its file vanishes, so that one is only emptied.
            for old in folder.tensorboard.glob("*.fpn_det"):
                old.write_bytes(b"") if old.stat().st_size else old.unlink()
        forget = Event(step=0, session_log=SessionLog(status=SessionLog.START))  # what an open one has read
        _append(self.events, _records([Event(file_version="brain.Event:2"), forget, *map(self._event, rows)]))

    def add(self, row: Row) -> None:
        _append(self.folder.metrics, _line(row))
        _append(self.events, _records([self._event(row)]))

    def _event(self, row: Row) -> Event:
        event = Event(step=row["step"], wall_time=time.time())
        for name, value in row.items():
            if name not in ("step", "seconds") and isinstance(value, int | float):
                group = next((key for key, starts in TENSORBOARD_GROUPS.items() if name.startswith(starts)), "train")
                event.summary.value.add(tag=f"{group}/{name}", simple_value=value)
        if "AP50" in row and (picture := self.folder.picture(row["step"])).exists():
            with Image.open(picture) as header:
                image = {"width": header.width, "height": header.height, "encoded_image_string": picture.read_bytes()}
            event.summary.value.add(tag="val/detections", image=image)
        return event


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _records(events: Sequence[Event]) -> bytes:
    buffer = BytesIO()
    for event in events:
        RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def _append(path: Path, content: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(content)
