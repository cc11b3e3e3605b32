"""A folder to hand to a labelling tool: copies of some images, and their labels in one of `predict`'s formats."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

from fpn_det.inference.instances import Instances
from fpn_det.inference.sources import MediaFrame
from fpn_det.inference.writers import choose_writers
from fpn_det.outputs import OutputFolder
from fpn_det.records import Classes
from fpn_det.schema.prediction import PredictSettings

PAGE = "report.html"
PICTURE_SIDE = 480
MOST_PICTURES = 300  # on the page, which has to open in a browser


class Drafts:
    def __init__(self, classes: Classes, settings: PredictSettings) -> None:
        # Pictures with boxes on them are only on the page, where no tool can take them for the images.
        self._writers = choose_writers(classes, [], replace(settings, pictures=False), copies=True)
        # These include the folder of images, so no job writes twice where people may have begun to correct.
        self.names = [PAGE, *(name for writer in self._writers for name in writer.names)]

    def write(self, folder: OutputFolder, labelled: Iterable[tuple[MediaFrame, Instances]]) -> None:
        with ExitStack() as files:
            adders = [files.enter_context(writer.open(folder)) for writer in self._writers]
            for frame, labels in labelled:
                for add in adders:
                    add(frame, labels)
