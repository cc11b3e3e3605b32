"""The forms in which `predict` writes. Each takes one image's detections at a time, and keeps none in memory."""

import csv
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import count, zip_longest
from typing import Any, NamedTuple
from xml.etree import ElementTree

import msgspec
import numpy as np
import yaml
from numpy.typing import NDArray

from fpn_det.data.formats.voc import CORNERS
from fpn_det.data.images import IMAGE_SUFFIXES
from fpn_det.drawing import colour, to_jpeg
from fpn_det.geometry.boxes import to_xywh
from fpn_det.inference.instances import Instances, Labels
from fpn_det.inference.media.listing import as_text
from fpn_det.inference.media.video import VideoWriter
from fpn_det.inference.sources import Media, MediaFrame
from fpn_det.masks.outlines import as_one, outlines
from fpn_det.masks.rle import Patch, as_coco
from fpn_det.outputs import OutputFolder
from fpn_det.records import Classes
from fpn_det.schema.prediction import PredictSettings

LARGEST_PICTURE = 4096  # pixels a side
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Add = Callable[[MediaFrame, Instances], None]


class Writer(NamedTuple):
    open: Callable[[OutputFolder], AbstractContextManager[Add]]
    names: list[str]  # the files and folders that must be free. No folder of labels is ever written into twice


def choose_writers(
    classes: Classes, media: Sequence[Media], settings: PredictSettings, copies: bool = False
) -> list[Writer]:
    """With `copies` the folder stands alone: in any format it holds the images themselves, and names those."""
    coco_names = ["predictions.json", "images"] if copies else ["predictions.json"]
    coco = Writer(partial(_coco, classes=classes, settings=settings, copies=copies), coco_names)
    voc = partial(_voc, classes=classes, copies=copies)
    yolo = partial(_yolo, classes=classes, copies=copies)
    writers = {
        "coco": [coco],
        "csv": [coco, Writer(partial(_csv, copies=copies), ["predictions.csv"])],
        "voc": [Writer(voc, ["Annotations", "JPEGImages", "ImageSets", "labelmap.txt"])],
        "yolo": [Writer(yolo, ["labels", "images", "data.yaml", "classes.txt"])],
    }[settings.format]
    if settings.pictures:
        writers.append(Writer(_pictures, list(map(_picture_name, media))))
    return writers


@contextmanager
def _coco(folder: OutputFolder, classes: Classes, settings: PredictSettings, copies: bool) -> Iterator[Add]:
    """The two lists grow side by side, so the second waits in a file of its own."""
    image_ids, ids = count(1), count(1)

    def add(frame: MediaFrame, found: Instances) -> None:
        image_id = next(image_ids)
        height, width, _ = frame.pixels.shape
        image: dict[str, Any] = {"id": image_id, "file_name": frame.name, "width": width, "height": height}
        if frame.number is None:
            image["path"] = as_text(frame.media.path)
        else:
            image |= {"video": frame.media.name, "frame": frame.number, "seconds": round(frame.seconds or 0, 3)}
        if copies or (settings.save_frames and frame.number is not None):
            image["file_name"] = _place_image(folder, "images", frame, copies)
        file.write(_list_item(image, is_first=image_id == 1))
        boxes = to_xywh(found.boxes.astype(float)).tolist()  # not rounded, so they score as they did in `eval`
        crowds = found.crowd.tolist() if isinstance(found, Labels) else ()
        for box, label, score, patch, crowd in zip_longest(
            boxes, found.labels.tolist(), found.scores.tolist(), found.patches(), crowds
        ):
            row = {"id": next(ids), "image_id": image_id, "category_id": classes.ids[label], "bbox": box}
            row |= {"area": box[2] * box[3], "iscrowd": 1 if crowd else 0, "segmentation": [], "score": score}
            if patch and (area := int(np.count_nonzero(patch.pixels))):
                row |= {"area": area, "segmentation": _segmentation(patch, height, width, settings.masks)}
            annotations.write(_list_item(row, is_first=row["id"] == 1))

    categories = [{"id": own, "name": name} for own, name in zip(classes.ids, classes.names, strict=True)]
    with (
        folder.making("predictions.json") as path,
        path.open("wb") as file,
        tempfile.TemporaryFile(dir=folder.path) as annotations,
    ):
        file.write(b'{"info":{},"licenses":[],\n"categories":%s,\n"images":[' % msgspec.json.encode(categories))
        yield add
        file.write(b'\n],\n"annotations":[')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write(b"\n]}\n")


def _list_item(item: dict[str, Any], is_first: bool) -> bytes:
    return (b"\n" if is_first else b",\n") + msgspec.json.encode(item)


def _segmentation(patch: Patch, height: int, width: int, form: str) -> object:
    if form == "rle":
        return as_coco(patch, height, width)
    return [polygon.ravel().tolist() for polygon in outlines(patch)]


@contextmanager
def _csv(folder: OutputFolder, copies: bool) -> Iterator[Add]:
    """The columns of TensorFlow's object detection CSV, and then our own."""

    def add(frame: MediaFrame, found: Instances) -> None:
        height, width, _ = frame.pixels.shape
        name = _cell(image_name(frame) if copies else frame.media.name)
        time = ["", ""] if frame.number is None else [frame.number, f"{frame.seconds:.3f}"]
        for box, label, score in zip(found.boxes.tolist(), found.names, found.scores.tolist(), strict=True):
            table.writerow([name, width, height, _cell(label), *(f"{x:.2f}" for x in box), f"{score:.4f}", *time])

    # Without the byte order mark, Excel garbles every name that is not ASCII.
    with folder.making("predictions.csv") as path, path.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file)
        table.writerow(["filename", "width", "height", "class", *CORNERS, "score", "frame", "seconds"])
        yield add


def _cell(text: str) -> str:
    """A spreadsheet would run `=1+1`, but not after an apostrophe."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


@contextmanager
def _voc(folder: OutputFolder, classes: Classes, copies: bool) -> Iterator[Add]:
    def add(frame: MediaFrame, found: Instances) -> None:
        height, width, depth = frame.pixels.shape
        file_name = _place_image(folder, "JPEGImages", frame, copies)
        root = _element("annotation", {"folder": "JPEGImages", "filename": file_name})
        root.append(_element("size", {"width": width, "height": height, "depth": depth}))
        corners = found.boxes.astype(float) + np.array([1, 1, 0, 0])  # VOC counts from 1, and includes both ends
        flags = found.difficult.astype(int).tolist() if isinstance(found, Labels) else [0] * len(found)
        rows = zip(corners.round(3).tolist(), found.names, found.scores.tolist(), flags, strict=True)
        for box, name, score, difficult in rows:
            item = _element("object", {"name": name, "truncated": 0, "difficult": difficult, "score": f"{score:.4f}"})
            item.append(_element("bndbox", dict(zip(CORNERS, box, strict=True))))
            root.append(item)
        ElementTree.indent(root)
        folder.write(f"Annotations/{frame.stem}.xml", ElementTree.tostring(root, "utf-8") + b"\n")
        stems.write(f"{frame.stem}\n")

    lines = [f"{name}:{','.join(map(str, colour(label)))}::\n" for label, name in enumerate(classes.names)]
    folder.write("labelmap.txt", "".join(lines).encode())
    with folder.making("ImageSets/Main/default.txt") as path, path.open("w", encoding="utf-8") as stems:
        yield add


def _element(tag: str, children: dict[str, object]) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    for name, value in children.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element


@contextmanager
def _yolo(folder: OutputFolder, classes: Classes, copies: bool) -> Iterator[Add]:
    """Rows of boxes, or from a model with masks rows of polygons, in `train` folders as CVAT and Ultralytics want.

    Label Studio looks only directly in `images` and `labels`, and takes only boxes, with their scores.
    """

    def add(frame: MediaFrame, found: Instances) -> None:
        starts = found.boxes[:, :2].astype(float)
        ends = found.boxes[:, 2:]
        boxes = _yolo_rows(found, np.stack([(starts + ends) / 2, ends - starts], 1))
        rows = _yolo_rows(found, map(_one_polygon, found.patches(), found.boxes)) if found.has_masks else boxes
        _place_image(folder, "images/train", frame, copies)
        folder.write(f"labels/train/{frame.stem}.txt", "".join(f"{row}\n" for row in rows).encode())
        _place_image(folder, "images", frame, copies)
        if scored := [f"{row} {score:.4f}\n" for row, score in zip(boxes, found.scores.tolist(), strict=True)]:
            folder.write(f"labels/{frame.stem}.txt", "".join(scored).encode())

    # Ultralytics wants a `val`. CVAT takes every other key for a split, `nc` too.
    description = {"train": "images/train", "val": "images/train", "names": dict(enumerate(classes.names))}
    folder.write("data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False, encoding="utf-8"))
    names = "".join(f"{name}\n" for name in classes.names).encode()
    folder.write("classes.txt", names)
    folder.write("labels/train/classes.txt", names)  # for labelImg
    yield add


def _yolo_rows(found: Instances, shapes: Iterable[NDArray[Any]]) -> list[str]:
    """Each shape is [N, 2] in pixels."""
    shares = (" ".join(f"{x:.8f}" for x in (shape / found.size[::-1]).ravel().tolist()) for shape in shapes)
    return [f"{label} {numbers}" for label, numbers in zip(found.labels.tolist(), shares, strict=True)]


def _one_polygon(patch: Patch, box: NDArray[np.float32]) -> NDArray[Any]:
    """A row has room for one, and a file cannot mix them with boxes. So an empty mask becomes its box's outline."""
    parts = outlines(patch)
    return as_one(parts) if parts else box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)


def image_name(frame: MediaFrame) -> str:
    """Of the image's link or copy beside its labels."""
    suffix = frame.media.path.suffix
    return frame.stem + (suffix if suffix.lower() in IMAGE_SUFFIXES else ".jpg")


def _place_image(folder: OutputFolder, inner: str, frame: MediaFrame, copy: bool) -> str:
    """Put the image, without boxes, where its label file expects it. Returns its name there."""
    source = frame.media.path
    name = image_name(frame)
    with folder.making(f"{inner}/{name}") as path:
        if frame.number is not None:
            path.write_bytes(to_jpeg(frame.pixels))
        elif copy:
            shutil.copyfile(source, path)
        else:
            try:
                path.symlink_to(source)
            except OSError:  # Windows and FAT disks allow no links
                shutil.copyfile(source, path)
    return name


@contextmanager
def _pictures(folder: OutputFolder) -> Iterator[Add]:
    video: VideoWriter | None = None

    def add(frame: MediaFrame, found: Instances) -> None:
        nonlocal video
        too_large = max(frame.pixels.shape) > LARGEST_PICTURE
        picture = found.draw(frame.pixels, LARGEST_PICTURE if too_large else None)
        if frame.number is None:
            folder.write(_picture_name(frame.media), to_jpeg(picture))
            return
        if video is None or frame.number == 0:
            current.close()
            path = current.enter_context(folder.making(_picture_name(frame.media)))
            video = VideoWriter(path, frame.fps, *picture.shape[:2])
            current.callback(video.close)
        video.add(picture)

    with ExitStack() as current:
        yield add


def _picture_name(media: Media) -> str:
    """Never the image's own name: no reader may take a picture with boxes on it for the image."""
    return f"pictures/{media.stem}.detections.{'mp4' if media.is_video else 'jpg'}"
