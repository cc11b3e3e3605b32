"""How a detector declares its stages and caps, which is all that `check` and the report know of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fpn_det.schema.anchors import AnchorSettings


class Cap(NamedTuple):
    """A limit on the number of boxes, and the key that raises it."""

    key: str
    value: int


class LevelsBySize(NamedTuple):
    """A rule that gives each object a pyramid level by its size."""

    assign: Callable[[Tensor], Tensor]  # [N, 4] boxes -> [N], the k of each one's Pk
    bounds: Sequence[float]  # the sizes in pixels at which the second and the later levels begin
    verb: str = "assigned to"  # completes "Objects are ... P3"


@dataclass(frozen=True)
class DetectorSpec:
    """Every detector ends with NMS and the cap on detections. This is what comes before."""

    levels: tuple[int, ...]  # the k of each Pk among which the objects are shared
    by_size: LevelsBySize | None = None  # without it, an object belongs to the level of its best anchor
    anchors: AnchorSettings | None = None
    proposals: Cap | None = None  # of a first stage that passes proposals through an NMS of its own
    candidates: Cap | None = None  # of a first stage that is a `TopCandidates`
    training_proposals: Cap | None = None
    roi_samples: Cap | None = None  # the RoIs of an image in the loss
    positive_fraction: float = 1.0  # the most of those that may be objects

    def __post_init__(self) -> None:
        if not (self.by_size or self.anchors):
            raise ValueError("a DetectorSpec needs `by_size` or `anchors`, to tell which level an object belongs to")

    @property
    def caps(self) -> list[Cap]:
        """Those that an image with many objects can fill."""
        return [cap for cap in (self.proposals, self.training_proposals, self.candidates) if cap]
