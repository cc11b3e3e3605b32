"""Data that is labelled with a model's own detections, so that its figures are not zero."""

import json


def edit_val(root, change):
    path = root / "annotations/instances_val.json"
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def label_with(detector, root, every=3, width=0.88):
    """One detection in `every` becomes a label, at this share of its width."""

    def relabel(document):
        document["annotations"] = []
        paths = [root / "val" / image["file_name"] for image in document["images"]]
        for image, found in zip(document["images"], detector(paths), strict=True):
            for (x1, y1, x2, y2), label in zip(
                found.boxes[::every].tolist(), found.labels[::every].tolist(), strict=True
            ):
                ids = {"id": len(document["annotations"]), "image_id": image["id"], "category_id": label + 1}
                document["annotations"].append({**ids, "bbox": [x1, y1, (x2 - x1) * width, y2 - y1]})

    edit_val(root, relabel)
    return root
