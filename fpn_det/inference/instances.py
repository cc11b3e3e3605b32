"""The detections in one image, from the network to the user. `structures.Detections` is the model's batched form.

A field declares whether it has a row for each detection, and how it follows a move of the image. Selecting, joining
and moving go by those declarations, so a new kind of output, such as keypoints, is one more field.
"""

import base64
import html
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fpn_det.data.images import UNSET, ImageLike, Pixels, to_pixels
from fpn_det.drawing import draw_boxes, from_jpeg, to_jpeg
from fpn_det.errors import UserError
from fpn_det.masks.paste import Maps, paste
from fpn_det.masks.rle import Patch, as_coco, decode, encode
from fpn_det.records import Rles
from fpn_det.schema.input import InputSettings

if TYPE_CHECKING:
    import supervision


NO_BOXES = np.zeros((0, 4), np.float32)
MOST_SHOWN = 24  # pictures for one list in a notebook


class Move(NamedTuple):
    points: Callable[[NDArray[Any]], NDArray[Any]]  # [..., 2] x and y, to their new places
    mirrors: bool = False  # left and right change sides


def _move_boxes(boxes: NDArray[Any], move: Move) -> NDArray[Any]:
    moved = move.points(boxes.reshape(-1, 2, 2)).reshape(-1, 4)
    return moved[:, [2, 1, 0, 3]] if move.mirrors else moved


def _move_maps(maps: Maps, move: Move) -> Maps:
    return [cells[:, ::-1] for cells in maps] if move.mirrors else maps


@dataclass(frozen=True, eq=False)
class Instances:
    """The detections in one image, sorted by confidence, highest first.

    `len(found)` is the number of detections. Index with an integer, a slice, a list of indices or a boolean mask to
    select some, as in `found[found.scores > 0.5]`. Iterating gives one detection at a time, each as an `Instances`.

    Attributes:
        boxes: The bounding boxes, an `[N, 4]` NumPy array of x1, y1, x2, y2 in pixels of the original image.
        scores: The confidence of each detection, an `[N]` array of values from 0 to 1.
        labels: The class of each detection, an `[N]` array of indices into `class_names`, from 0.
        class_names: The names of all the model's classes.
        size: The height and width of the image.
        source: The `pathlib.Path` of the image or video, or the camera's number. None for an image given in memory.
        frame: The frame's number in the video or camera stream, from 0. It is None for a still image.
        seconds: The time since the first frame. It is None for a still image.
        image: The image as an RGB array, if the detector was called with `keep_images=True`.
    """

    boxes: NDArray[Any] = field(metadata={"column": True, "move": _move_boxes})  # [N, 4] x1 y1 x2 y2 in pixels
    scores: NDArray[Any] = field(metadata={"column": True})
    labels: NDArray[np.int64] = field(metadata={"column": True})  # indices into `class_names`
    # From a model with masks: probabilities that span each box. They are pasted only when asked for.
    maps: Maps | None = field(default=None, repr=False, metadata={"column": True, "move": _move_maps})

    size: tuple[int, int] = (0, 0)  # the image's height and width
    source: Path | int | None = None  # its file, its video or its camera's number
    frame: int | None = None  # in that video or from that camera, from 0
    seconds: float | None = None  # since the first frame
    image: Pixels | None = field(default=None, repr=False)  # only with `keep_images`
    preview: bytes | None = field(default=None, repr=False)  # a small JPEG of the image, for a notebook to show

    # [P, 4] the boxes from which the detections came. An exported file gives none.
    proposals: NDArray[Any] = field(default_factory=lambda: NO_BOXES, repr=False, metadata={"move": _move_boxes})
    observation: Any = field(default=None, repr=False)  # what the network's observer saw, where there was one pass
    class_names: Sequence[str] = field(default=(), repr=False)
    paste_rule: str = field(default="exact", repr=False)
    input_settings: InputSettings = field(default_factory=lambda: UNSET, repr=False)  # the bands and range, for `draw`

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[Any]) -> Self:
        if not isinstance(index, slice | list):
            index = np.asarray(index)  # NumPy would take a tensor of one flag for an integer
        rows = np.arange(len(self))[index].reshape(-1)
        return replace(self, **{name: _take(column, rows) for name, column in self._columns().items()})

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    @staticmethod
    def concatenate[Kind: Instances](parts: Sequence[Kind]) -> Kind:
        """Join the detections of several results in order. The image's size and source come from the first."""
        joined: dict[str, Any] = {name: _join([getattr(part, name) for part in parts]) for name in parts[0]._columns()}
        return replace(parts[0], **joined)

    def resized(self, height: int, width: int) -> Self:
        """Return the detections scaled to an image of this height and width."""
        # Multiplying first keeps a box on the image's edge exactly on it.
        old, new = np.array(self.size[::-1]), np.array([width, height])
        return self._moved(Move(lambda points: (points * new / old).astype(points.dtype)), size=(height, width))

    def shifted(self, x: int, y: int) -> Self:
        """Return the detections moved right by `x` and down by `y` pixels, in float64 so that boxes keep their size."""
        return self._moved(Move(lambda points: points + np.array([x, y], np.float64)))

    def mirrored(self) -> Self:
        """Return the detections as they would be in the horizontally flipped image."""
        signs = np.array([-1, 1], np.float32)
        origin = np.array([self.size[1], 0], np.float32)
        return self._moved(Move(lambda points: origin + signs * points, mirrors=True))

    def _columns(self) -> dict[str, Any]:
        return {name: column for name in _declared(self, "column") if (column := getattr(self, name)) is not None}

    def _moved(self, move: Move, **changes: Any) -> Self:
        for name, follow in _declared(self, "move").items():
            if (values := getattr(self, name)) is not None:
                changes[name] = follow(values, move)
        return replace(self, **changes)

    @property
    def has_masks(self) -> bool:
        """Whether the detections have instance segmentation masks."""
        return self.maps is not None

    @cached_property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[label] for label in self.labels.tolist()]

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """The instance segmentation masks, as an `[N, H, W]` boolean array at the image's size.

        It is None if the model has no masks. For large images, `patches` needs much less memory.
        """
        if self.maps is None:
            return None
        masks = np.zeros((len(self), *self.size), np.bool_)
        for mask, patch in zip(masks, self.patches(), strict=True):
            x1, y1, x2, y2 = patch.window
            mask[y1:y2, x1:x2] = patch.pixels.view(np.bool_)
        return masks

    def patches(self) -> Iterator[Patch]:
        """Iterate over the masks, each cropped to its bounding box.

        Yields:
            A patch with `pixels`, an array of 0 and 1, and `left` and `top`, the position of its corner in the image.
        """
        if self.maps is not None:
            for cells, box in zip(self.maps, self.boxes, strict=True):
                yield paste(cells, box, *self.size, self.paste_rule)

    def to_dict(self) -> dict[str, Any]:
        """Convert the detections to plain Python values, ready for `json.dumps`.

        Returns:
            A dict with `boxes`, `scores`, `labels`, `names`, `height`, `width`, `source`, `frame` and `seconds`. If the
            model has masks, it also has `masks`, in COCO's compressed run-length encoding (RLE).
        """
        height, width = self.size
        source = str(self.source) if isinstance(self.source, Path) else self.source
        plain: dict[str, Any] = {"source": source, "frame": self.frame, "seconds": self.seconds}
        plain |= {"height": height, "width": width, "names": list(self.names)}
        plain |= {name: column.tolist() for name, column in self._columns().items() if name != "maps"}
        if self.maps is not None:
            plain["masks"] = [as_coco(patch, height, width) for patch in self.patches()]
        return plain

    def to_supervision(self) -> "supervision.Detections":
        """Convert the detections for the annotators, counters and trackers of the `supervision` library.

        Returns:
            A copy of the detections as `supervision.Detections`. That library must be installed.
        """
        try:
            import supervision
        except ImportError as error:
            raise UserError(
                f"to_supervision needs the supervision library ({error}). Run: pip install supervision"
            ) from error
        copy = self[:]  # its tools write into the arrays
        return supervision.Detections(
            xyxy=copy.boxes,
            mask=copy.masks,
            confidence=copy.scores,
            class_id=copy.labels,
            data={"class_name": np.array(copy.names, str)},
        )

    def draw(self, image: ImageLike | None = None, side: int | None = None) -> Pixels:
        """Draw the bounding boxes, class names, scores and masks on a copy of the image.

        Args:
            image: The image in which these objects were detected, in any form that the detector takes. You can leave it
                out if the detector was called with `keep_images=True`.
            side: The length in pixels to scale the picture's long side to. By default it is not scaled.

        Returns:
            The picture, as an `[H, W, 3]` uint8 RGB array.
        """
        image = self.image if image is None else image
        if image is None:
            raise UserError("This result does not hold its image. Pass the image, or detect with keep_images=True.")
        pixels = to_pixels(image, self.input_settings)
        return draw_boxes(pixels, self.boxes, self.labels, self.class_names, self.scores, side, self.patches())

    def _repr_jpeg_(self) -> bytes | None:
        if not self.preview:
            return None
        pixels = from_jpeg(self.preview)
        return to_jpeg(self.resized(*pixels.shape[:2]).draw(pixels))


@dataclass(frozen=True, eq=False, kw_only=True)
class SplitInstances(Instances):
    """The detections in all of a split's images, for scoring: in float64, and with labels of the split's classes."""

    images: NDArray[np.int64] = field(metadata={"column": True})  # indices into the split
    rles: Rles | None = field(default=None, repr=False, metadata={"column": True})  # the masks, pasted

    @staticmethod
    def from_image(found: Instances, index: int) -> "SplitInstances":
        """Convert the result for the split's image at `index`. Only the detections are kept."""
        columns = found._columns()
        has_masks = columns.pop("maps", None) is not None
        columns |= {name: column.astype(np.float64) for name, column in columns.items() if column.dtype.kind == "f"}
        rles = Rles.of(encode(patch, *found.size) for patch in found.patches()) if has_masks else None
        return SplitInstances(**columns, images=np.full(len(found), index, np.int64), rles=rles)


@dataclass(frozen=True, eq=False, kw_only=True)
class Labels(Instances):
    """An image's labels in the form of detections, so that the same writers take both."""

    crowd: NDArray[np.bool_] = field(metadata={"column": True})
    difficult: NDArray[np.bool_] = field(metadata={"column": True})
    rles: Rles | None = field(default=None, repr=False, metadata={"column": True})

    @property
    def has_masks(self) -> bool:
        return self.rles is not None

    def patches(self) -> Iterator[Patch]:
        return (decode(rle, self.size[0]) for rle in self.rles or ())


class Results(list[Instances]):
    """A list with one `Instances` for each image. A notebook displays it as pictures with the detections drawn."""

    def __getitem__(self, index: Any) -> Any:
        chosen = super().__getitem__(index)
        return Results(chosen) if isinstance(index, slice) else chosen

    def _repr_html_(self) -> str | None:
        figures = [_figure(found, jpeg) for found in self[:MOST_SHOWN] if (jpeg := found._repr_jpeg_())]
        if not figures:
            return None
        rest = f"<p>And {len(self) - MOST_SHOWN:,} more.</p>" if len(self) > MOST_SHOWN else ""
        return f'<div style="display:flex;flex-wrap:wrap;gap:8px">{"".join(figures)}</div>{rest}'


def _figure(found: Instances, jpeg: bytes) -> str:
    caption = [found.source.name] if isinstance(found.source, Path) else []
    if found.frame is not None:
        caption.append(f"frame {found.frame}")
    text = html.escape(", ".join([*caption, f"{len(found):,} found"]).encode(errors="replace").decode())
    picture = f'<img src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}" style="max-width:100%">'
    return f'<figure style="margin:0;max-width:420px">{picture}<figcaption>{text}</figcaption></figure>'


def _declared(found: Instances, key: str) -> dict[str, Any]:
    """What the fields' metadata holds under this key, by field."""
    return {each.name: each.metadata[key] for each in fields(found) if key in each.metadata}


def _take(column: Any, rows: NDArray[np.int64]) -> Any:
    if isinstance(column, list):  # copies, so that the few that are kept do not hold a whole batch's in memory
        return [column[row].copy() for row in rows.tolist()]
    return column[rows]


def _join(columns: Sequence[Any]) -> Any:
    if isinstance(columns[0], Rles):
        return Rles.of(rle for column in columns for rle in column)
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.concatenate(columns)
    return [row for column in columns for row in column]  # maps may differ in shape
