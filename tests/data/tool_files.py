"""Writing small data sets as the labelling tools do. An object is a class and a box, a polygon or a bitmap."""

import base64
import csv
import io
from itertools import groupby
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from tests.data.exports import HEIGHT, WIDTH, write, write_images


def kind_of(drawn):
    return {tuple: "box", list: "polygon", np.ndarray: "bitmap"}[type(drawn)]


def box_of(drawn):
    if kind_of(drawn) == "box":
        return drawn
    if kind_of(drawn) == "polygon":
        return (*np.min(drawn, 0).tolist(), *np.max(drawn, 0).tolist())
    rows, columns = np.nonzero(drawn)
    return int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1


def as_drawn(images):
    """From the form of `exports.TRAIN`."""
    return {stem: [(name, tuple(box)) for name, *box in objects] for stem, objects in images.items()}


def png(values, palette=False):
    image = Image.fromarray(values)
    if palette:
        image.putpalette([(index * step) % 256 for index in range(256) for step in (7, 11, 13)])
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def labelme_shape(name, drawn, **fields):
    x1, y1, x2, y2 = box_of(drawn)
    if kind_of(drawn) == "box":
        shape = {"shape_type": "rectangle", "points": [[x2, y1], [x1, y2]]}
    elif kind_of(drawn) == "polygon":
        shape = {"shape_type": "polygon", "points": drawn}
    else:
        mask = base64.b64encode(png(drawn[y1:y2, x1:x2].astype(np.uint8))).decode()
        shape = {"shape_type": "mask", "points": [[x1, y1], [x2 - 1, y2 - 1]], "mask": mask}
    return {"label": name, "group_id": None, "flags": {}} | shape | fields


def labelme(stem, shapes, **fields):
    about = {"imagePath": f"..\\old\\{stem}.jpg", "imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
    return {"version": "5.5.0", "flags": {}, "shapes": shapes} | about | fields


def write_labelme(folder, images):
    write_images(folder, images)
    for stem, objects in images.items():
        write(folder / f"{stem}.json", labelme(stem, [labelme_shape(*item) for item in objects]))


def cvat_shape(drawn, attributes):
    x1, y1, x2, y2 = box_of(drawn)
    if kind_of(drawn) == "box":
        return f'<box {attributes} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
    if kind_of(drawn) == "polygon":
        return f'<polygon {attributes} points="{";".join(f"{x},{y}" for x, y in drawn)}"/>\n'
    pixels = drawn[y1:y2, x1:x2].ravel()
    runs = ([0] if pixels[0] else []) + [len(list(run)) for _, run in groupby(pixels)]
    return f'<mask {attributes} rle="{str(runs)[1:-1]}" left="{x1}" top="{y1}" width="{x2 - x1}" height="{y2 - y1}"/>\n'


def cvat_image(name, shapes, attributes=""):
    return f'<image name={quoteattr(name)} {attributes} width="{WIDTH}" height="{HEIGHT}">\n{shapes}</image>\n'


def cvat(body, names=(), meta=""):
    labels = "".join(f"<label><name>{escape(name)}</name><type>any</type></label>" for name in names)
    task = f"<task>{meta}<labels>{labels}</labels></task>"
    return f"<annotations>\n<version>1.1</version>\n<meta>{task}</meta>\n{body}</annotations>\n"


def cvat_images(images, attributes=""):
    return "".join(
        cvat_image(f"{stem}.jpg", "".join(cvat_shape(d, f"label={quoteattr(name)}") for name, d in objects), attributes)
        for stem, objects in images.items()
    )


def write_cvat(folder, images):
    write_images(folder / "images", images)
    write(folder / "annotations.xml", cvat(cvat_images(images)))


def write_cvat_tracks(folder, images):
    """The images must be called frame_000000 and so on."""
    write_images(folder / "images", images, ".PNG")
    tracks = ""
    for frame, objects in enumerate(images.values()):
        for name, drawn in objects:
            shapes = (cvat_shape(drawn, f'frame="{frame + later}" outside="{later}"') for later in (0, 1))
            tracks += f"<track label={quoteattr(name)}>{''.join(shapes)}</track>\n"
    size = f"<original_size><width>{WIDTH}</width><height>{HEIGHT}</height></original_size>"
    frames = f"<start_frame>0</start_frame><stop_frame>{len(images) - 1}</stop_frame>"
    write(folder / "annotations.xml", cvat(tracks, meta=frames + size))


def brush(bitmap):
    """Runs of under four bytes are written out, and the others as one value."""
    values = np.repeat(bitmap.ravel(), 4) * np.tile([0, 255, 255, 255], bitmap.size)
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for value, run in groupby(values.tolist()):
        length = len(list(run))
        bits += f"000{length - 1:03b}" + f"{value:08b}" * length if length < 4 else f"111{length - 1:016b}{value:08b}"
    bits += "0" * (-len(bits) % 8)
    return [int(bits[start : start + 8], 2) for start in range(0, len(bits), 8)]


def region(name, drawn, **fields):
    percent = np.array([100 / WIDTH, 100 / HEIGHT])
    if kind_of(drawn) == "box":
        (x, y), (x2, y2) = (np.reshape(drawn, (2, 2)) * percent).tolist()
        value = {"x": x, "y": y, "width": x2 - x, "height": y2 - y, "rotation": 0, "rectanglelabels": [name]}
    elif kind_of(drawn) == "polygon":
        value = {"points": (drawn * percent).tolist(), "closed": True, "polygonlabels": [name]}
    else:
        value = {"format": "rle", "rle": brush(drawn), "brushlabels": [name]}
    return {"from_name": "label", "original_width": WIDTH, "original_height": HEIGHT, "value": value | fields}


def annotation(results, **fields):
    return {"result": results, "was_cancelled": False, "updated_at": "2025-01-01T10:00:00Z"} | fields


def task(address, *annotations):
    return {"annotations": list(annotations), "predictions": [], "data": {"image": address}}


def write_label_studio(folder, images):
    write_images(folder / "images", images)
    tasks = [
        task(f"/data/upload/3/0a1b2c3d-{stem}.jpg", annotation([region(*item) for item in objects]))
        for stem, objects in images.items()
    ]
    write(folder / "project-3-at-2025-01-01.json", tasks)


def json_min_row(id, stem, objects, **fields):
    row = {"image": f"/data/local-files/?d=photos/{stem}.jpg", "id": id, "annotation_id": id + 1, "lead_time": 2.5}
    values = [region(*item)["value"] | {"original_width": WIDTH, "original_height": HEIGHT} for item in objects]
    return row | ({"label": values} if values else {}) | fields


def write_json_min(folder, images):
    write_images(folder / "photos", images)
    write(folder / "export.json", [json_min_row(id, *item) for id, item in enumerate(images.items())])


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def tensorflow_rows(images):
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
    for stem, objects in images.items():
        rows += [[f"{stem}.jpg", WIDTH, HEIGHT, name, *box] for name, box in objects or [("", [""] * 4)]]
    return rows


def write_tensorflow(folder, images):
    write_images(folder, images)
    write(folder / "_annotations.csv", table(tensorflow_rows(images)))


def write_deepforest(folder, images):
    write_images(folder, images, ".png")
    rows = [[f"{s}.png", *box, name] for s, objects in images.items() for name, box in objects or [("Tree", [0] * 4)]]
    write(folder / "crowns.csv", table([["image_path", "xmin", "ymin", "xmax", "ymax", "label"], *rows]))


def write_open_images(folder, images):
    write_images(folder / "data", images)
    codes = {name: f"/m/{name.encode().hex()}" for objects in images.values() for name, _ in objects}
    rows = [["ImageID", "Source", "LabelName", "Confidence", "XMin", "XMax", "YMin", "YMax", "IsGroupOf"]]
    for stem, objects in images.items():
        for name, (x1, y1, x2, y2) in objects:
            rows.append([stem, "xclick", codes[name], 1, x1 / WIDTH, x2 / WIDTH, y1 / HEIGHT, y2 / HEIGHT, 0])
    write(folder / "labels/detections.csv", table(rows))
    write(folder / "metadata/classes.csv", table((code, name) for name, code in codes.items()))


def paint(bitmaps, values):
    canvas = np.zeros((HEIGHT, WIDTH), np.uint8)
    for bitmap, value in zip(bitmaps, values, strict=False):
        canvas[bitmap] = value
    return canvas


def write_penn_fudan(folder, images):
    write_images(folder / "PNGImages", images, ".png")
    for stem, objects in images.items():
        write(folder / f"PedMasks/{stem}_mask.png", png(paint((drawn for _, drawn in objects), range(1, 255))))
        write(folder / f"Annotation/{stem}.txt", "# Compatible with PASCAL Annotation Version 1.00\n")


def write_segmentation_object(folder, images):
    write_images(folder / "JPEGImages", images)
    names = ["_background_", *sorted({name for objects in images.values() for name, _ in objects})]
    write(folder / "class_names.txt", "\n".join(names))
    for stem, objects in images.items():
        bitmaps = [drawn for _, drawn in objects]
        values = {"Object": range(1, 255), "Class": [names.index(name) for name, _ in objects]}
        for kind in values:
            canvas = paint(bitmaps, values[kind])
            canvas[-1, canvas[-1] == 0] = 255 if objects else 0  # void
            write(folder / f"Segmentation{kind}/{stem}.png", png(canvas, palette=True))
