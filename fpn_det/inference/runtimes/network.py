"""One pass over one image: all that a detector asks of a torch model or of an exported file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fpn_det.masks.paste import Maps

if TYPE_CHECKING:
    from fpn_det.evaluation.analysis.tracing import Trace


class NetworkInput(NamedTuple):
    """An image or a tile, perhaps mirrored."""

    pixels: NDArray[np.uint8]  # [H, W, 3] RGB, not always contiguous, and valid only until the next view is taken
    side: int  # the short side to resize it to


class Answer(NamedTuple):
    """Detections, best first. Boxes are x1 y1 x2 y2 in the pixels of what was shown."""

    boxes: NDArray[np.float32]  # [N, 4]
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]
    proposals: NDArray[np.float32]  # [P, 4]; an exported file gives none
    masks: Maps | None = None  # a map of probabilities that spans each box
    trace: "Trace | None" = None

    def only(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> "Answer":
        kept = self._replace(boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows])
        if self.masks is None:
            return kept
        # Copies, so that the few that are kept do not hold a whole batch's in memory.
        return kept._replace(masks=[self.masks[row].copy() for row in np.arange(len(self.scores))[rows]])


def concatenate(answers: Sequence[Answer]) -> Answer:
    """All their detections in turn, with the first one's proposals."""
    boxes, scores, labels, proposals, masks, _ = zip(*answers, strict=True)
    maps = None if masks[0] is None else list(chain(*masks))
    return Answer(np.concatenate(boxes), np.concatenate(scores), np.concatenate(labels), proposals[0], maps)


class Network(Protocol):
    reads_ahead: bool  # it runs on a device of its own, so the cores are free to decode meanwhile

    def run(self, views: Iterable[NetworkInput]) -> Iterator[Answer]:
        """An answer for each view, in order, taking only a bounded number of views ahead."""
