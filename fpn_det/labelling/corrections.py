"""Export a split's labels to a labelling tool. They will replace the old ones, so none may be lost."""

from dataclasses import replace

import numpy as np

from fpn_det.errors import UserError
from fpn_det.evaluation.analysis.mistakes import Mistakes, Outcome
from fpn_det.geometry.pairs import Rows
from fpn_det.inference.instances import Labels
from fpn_det.records import Classes, Rles, Split
from fpn_det.schema import Settings


def refuse_to_lose_labels(split: Split, settings: Settings) -> None:
    data = settings.data
    start = "eval.corrections writes all the labels of an image"
    if split.source:
        raise UserError("eval.corrections copies image files, and this data has none. Give the data as data.root.")
    if -1 in split.category_labels.values():
        raise UserError(f"{start}, but data.classes leaves some out. Add data.classes=null.")
    if data.one_class:
        raise UserError(
            f"{start}, but data.one_class has merged their classes. Use a model that keeps the classes separate."
        )
    if split.federated:
        raise UserError(
            f"{start}, but some images are labelled for only some of the classes, which a labelling tool cannot "
            "record. "
            "Set data.root to one data set in which every class is labelled."
        )
    objects = split.objects
    needs = [
        ("masks", split.mask_count, ("coco", "csv")),
        ("crowds", objects.crowd.any(), ("coco", "csv")),
        ("difficult objects", objects.difficult.any(), ("voc",)),
        ("boxes that ignore the images' EXIF orientation", split.ignore_exif.any(), ("coco", "csv", "voc")),
    ]
    if objects.difficult.any() and (split.mask_count or objects.crowd.any()):
        raise UserError(
            f"{start}, but no format holds both its difficult objects and its masks or crowds. "
            "Correct the labels in your own files, using the errors shown in report.html."
        )
    chosen = settings.predict.format
    for what, is_present, formats in needs:
        if is_present and chosen not in formats:
            raise UserError(f"{start}, but {chosen} cannot hold its {what}. Add predict.format={formats[0]}.")


def labelled_classes(split: Split) -> tuple[Classes, Rows]:
    """The data's own classes, and each label's index there.

    Listing the model's other classes would mark them absent.
    """
    own = np.unique([*split.category_labels.values(), *np.unique(split.objects.labels)]).astype(np.int64)
    classes = Classes(tuple(split.classes.names[k] for k in own), tuple(split.classes.ids[k] for k in own))
    return classes, own.searchsorted(np.arange(len(split.classes)))


def labels_of(mistakes: Mistakes, image: int, applied: Rows) -> Labels:
    """All of an image's labels, changed as these rows of `mistakes` suggest."""
    split = mistakes.matches.split
    record = split[image]
    objects = record.objects
    labels = Labels(
        objects.boxes.copy(),
        np.ones(len(objects)),
        objects.labels.copy(),
        size=(record.height, record.width),
        crowd=objects.crowd,
        difficult=objects.difficult,
        rles=objects.masks,
    )
    found = mistakes.matches.found[mistakes.detections[applied]]
    targets = mistakes.objects[applied] - split.starts[image]
    outcomes = mistakes.outcomes[applied]

    misnamed = outcomes == Outcome.WRONG_CLASS
    labels.labels[targets[misnamed]] = found.labels[misnamed]
    loose = outcomes == Outcome.LOOSE_BOX
    if objects.masks is not None:  # a box that moved would no longer fit its mask
        loose[loose] = ~objects.masks.given[targets[loose]]
    labels.boxes[targets[loose]] = found.boxes[loose]

    new = found[outcomes == Outcome.BACKGROUND]
    unset = np.zeros(len(new), np.bool_)
    rles = None if objects.masks is None else new.rles or Rles.of([b""] * len(new))
    added = replace(labels, boxes=new.boxes, scores=new.scores, labels=new.labels)
    return Labels.concatenate([labels, replace(added, crowd=unset, difficult=unset, rles=rles)])
