"""Writing small data sets in each format, and reading them back in a form that is easy to compare."""

import json
import zlib
from xml.sax.saxutils import escape

import cv2
import numpy as np

from fpn_det.data.dataset import open_dataset
from fpn_det.schema.data import DataSettings

WIDTH, HEIGHT = 64, 48
NAMES = ["cat", "dog"]
TRAIN = {"a": [("cat", 4, 6, 20, 30), ("dog", 30, 8, 60, 40)], "b": [("dog", 2, 2, 12, 12)], "c": []}
VAL = {"d": [("cat", 8, 8, 24, 24)], "e": [("dog", 10, 12, 50, 44)]}
BOTH = {"train": TRAIN, "val": VAL}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content, ensure_ascii=False)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def picture(key, width=WIDTH, height=HEIGHT):
    """Smooth blobs that depend on `key` alone."""
    blobs = np.random.default_rng(zlib.crc32(key.encode())).integers(0, 256, (4, 4, 3), np.uint8)
    return cv2.resize(blobs, (width, height), interpolation=cv2.INTER_LINEAR)


def write_image(path, pixels=None, suffix=None):
    pixels = picture("/".join(path.parts[-3:])) if pixels is None else pixels
    return write(path, cv2.imencode(suffix or path.suffix.lower(), pixels)[1].tobytes())


def write_images(folder, images, suffix=".jpg"):
    for stem in images:
        write_image(folder / f"{stem}{suffix}")


def coco(images, names=NAMES, ids=None, first_id=1, file_name="{}.jpg"):
    category = dict(zip(names, ids or range(1, len(names) + 1), strict=True))
    rows = [(number, *row) for number, objects in enumerate(images.values(), first_id) for row in objects]
    return {
        "images": [
            {"id": number, "file_name": file_name.format(stem), "width": WIDTH, "height": HEIGHT}
            for number, stem in enumerate(images, first_id)
        ],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for number, (image, name, x1, y1, x2, y2) in enumerate(rows, first_id)
        ],
        "categories": [{"id": id, "name": name} for name, id in category.items()],
    }


def voc(objects, filename="stale.jpg", size=(WIDTH, HEIGHT), extra=""):
    body = "".join(
        f"<object><name>{escape(name)}</name>{extra}<bndbox><xmin>{x1 + 1}</xmin><xmax>{x2}</xmax>"
        f"<ymin>{y1 + 1}</ymin><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in objects
    )
    head = f"<filename>{escape(filename)}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{head}\n{body}</annotation>\n"


def yolo(objects, names=NAMES):
    return "".join(
        f"{names.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
        f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
        for name, x1, y1, x2, y2 in objects
    )


def write_xmls(folder, images):
    for stem, objects in images.items():
        write(folder / f"{stem}.xml", voc(objects))


def write_txts(folder, images, names=NAMES):
    for stem, objects in images.items():
        write(folder / f"{stem}.txt", yolo(objects, names))


def write_coco(root, splits=BOTH, names=NAMES, edit=lambda split, content: None):
    for split, images in splits.items():
        content = coco(images, names)
        edit(split, content)
        write(root / "annotations" / f"instances_{split}.json", content)
        write_images(root / split, images)
    return root


def write_voc(root, splits=BOTH, names=None):
    for split, images in splits.items():
        write(root / "ImageSets" / "Main" / f"{split}.txt", "\n".join(images) + "\n")
        write_xmls(root / "Annotations", images)
        write_images(root / "JPEGImages", images)
    return root


def write_yolo(root, splits=BOTH, names=NAMES):
    for split, images in splits.items():
        write_txts(root / "labels" / split, images, names)
        write_images(root / "images" / split, images)
    paths = "".join(f"{split}: images/{split}\n" for split in splits)
    write(root / "data.yaml", f"{paths}names: {json.dumps(names, ensure_ascii=False)}\n")
    return root


WRITERS = {"coco": write_coco, "voc": write_voc, "yolo": write_yolo}


def load(root, splits=None, **settings):
    return open_dataset(DataSettings(root=root and str(root), **settings), splits)


def labels_of(split):
    """A split in the form of `TRAIN`."""
    return {
        record.path.stem: [
            (split.classes.names[label], *box)
            for label, box in zip(record.objects.labels, record.objects.boxes.round(6).tolist(), strict=True)
        ]
        for record in split
    }


def contents(dataset):
    dataset.raise_if_unusable()
    return {name: labels_of(split) for name, split in dataset.splits.items()}


def pooled(dataset):
    return {stem: objects for images in contents(dataset).values() for stem, objects in images.items()}


def problems(dataset, kind):
    return [problem for problem in dataset.problems if problem.kind == kind]
