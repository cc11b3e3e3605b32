"""What a detector finds in one image."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fpn_det.drawing import Picture, draw_boxes, from_jpeg, to_jpeg
from fpn_det.inference.sources import Source, read_pixels
from fpn_det.masks.paste import Maps, paste
from fpn_det.masks.rle import Patch
from fpn_det.schema.model import InputSettings

if TYPE_CHECKING:
    from fpn_det.evaluation.analysis.tracing import Trace


@dataclass(frozen=True, eq=False)
class Found:
    """The detections in one image, best first. Masks are kept as the model gave them, and pasted when asked for."""

    boxes: NDArray[np.float32]  # [N, 4] x1 y1 x2 y2 in the image's own pixels
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]  # indices into the detector's class names
    names: list[str]  # each detection's class name
    size: tuple[int, int]  # the image's height and width
    proposals: NDArray[np.float32] = field(repr=False)  # [P, 4] the boxes from which the detections came
    maps: Maps | None = field(repr=False)  # from a model with masks: probabilities that span each box
    paste_rule: str = field(repr=False)
    trace: "Trace | None" = field(repr=False)  # what each stage held, where the network was asked for it
    preview: bytes | None = field(repr=False)  # for a notebook to show: a small JPEG of the image
    reading: InputSettings = field(default_factory=InputSettings, repr=False)  # the bands and range, for `draw`

    def __len__(self) -> int:
        return len(self.scores)

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """[N, H, W] in the image's own pixels, or None from a model without masks. For large images see `patches`."""
        if self.maps is None:
            return None
        masks = np.zeros((len(self), *self.size), np.bool_)
        for mask, patch in zip(masks, self.patches(), strict=True):
            x1, y1, x2, y2 = patch.window
            mask[y1:y2, x1:x2] = patch.pixels.view(np.bool_)
        return masks

    def patches(self) -> Iterator[Patch]:
        """Each mask in turn, no larger than its box: `pixels` of 0 and 1, whose corner is at `left` and `top`."""
        return self._pasted(self.boxes, *self.size)

    def draw(self, image: Source, side: int | None = None) -> Picture:
        """The image that these were found in, with the boxes and masks on it. `side` scales its long side."""
        return self._draw(read_pixels(image, self.reading), 1, side)

    def _repr_jpeg_(self) -> bytes | None:
        if not self.preview:
            return None
        pixels = from_jpeg(self.preview)
        return to_jpeg(self._draw(pixels, max(pixels.shape[:2]) / max(self.size)))

    def _draw(self, pixels: Picture, scale: float, side: int | None = None) -> Picture:
        names, boxes = dict(zip(self.labels.tolist(), self.names, strict=True)), self.boxes * scale
        return draw_boxes(pixels, boxes, self.labels, names, self.scores, side, self._pasted(boxes, *pixels.shape[:2]))

    def _pasted(self, boxes: NDArray[np.float32], height: int, width: int) -> Iterator[Patch]:
        if self.maps is not None:
            for cells, box in zip(self.maps, boxes, strict=True):
                yield paste(cells, box, height, width, self.paste_rule)
