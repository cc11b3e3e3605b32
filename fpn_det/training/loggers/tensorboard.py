"""TensorBoard's event file."""

import time
from collections.abc import Sequence

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from fpn_det.files import writing
from fpn_det.training.loggers.logger import Logger, MetricsRow, is_evaluation, scalars
from fpn_det.training.run.folder import RunFolder


class TensorBoardLogger(Logger):
    """The file is written anew from the checkpoint's rows, so that a resumed run has no forks.

    TensorBoard's public writer has a thread, which a full disk would kill unseen, and it takes no images. So this one
    writes the records itself, and setup.cfg caps the version.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.path = folder.tensorboard / f"events.out.tfevents.{time.time_ns()}.fpn_det"

    def start(self, rows: Sequence[MetricsRow]) -> None:
        with writing(self.folder.path):
            self.folder.tensorboard.mkdir(exist_ok=True)
            # A TensorBoard that is open stops for good if its file vanishes, so that one is only emptied.
            for old in self.folder.tensorboard.glob("*.fpn_det"):
                if old.stat().st_size:
                    old.write_bytes(b"")
                else:
                    old.unlink()
        forget = Event(step=0, session_log=SessionLog(status=SessionLog.START))  # what an open one has read
        self._append([Event(file_version="brain.Event:2"), forget, *map(self._event, rows)])

    def log(self, row: MetricsRow) -> None:
        self._append([self._event(row)])

    def _event(self, row: MetricsRow) -> Event:
        event = Event(step=row["step"], wall_time=time.time())
        for tag, value in scalars(row).items():
            event.summary.value.add(tag=tag, simple_value=value)
        if is_evaluation(row) and (picture := self.folder.picture(row["step"])).exists():
            with Image.open(picture) as header:
                image = {"width": header.width, "height": header.height, "encoded_image_string": picture.read_bytes()}
            event.summary.value.add(tag="val/detections", image=image)
        return event

    def _append(self, events: Sequence[Event]) -> None:
        with writing(self.path), self.path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
