"""Summaries of the individual data sets, when several are joined."""

from dataclasses import dataclass, field

import numpy as np

from fpn_det.data.dataset import Dataset
from fpn_det.progress import printable


@dataclass
class SetSummary:
    root: str
    format: str
    splits: dict[str, dict[str, int]] = field(default_factory=dict)  # the images and the usable boxes of each
    boxes: dict[str, int] = field(default_factory=dict)  # by class, in all splits

    def describe(self, name: str) -> str:
        if not self.splits:
            return printable(f"  {name} ({self.format.upper()}) adds no images: all of them are in an earlier data set")
        counts = [f"{split}: {own['images']:,} images, {own['boxes']:,} boxes" for split, own in self.splits.items()]
        head = f"  {name} ({self.format.upper()}), boxes of {len(self.boxes):,} classes"
        return printable("; ".join([head, *counts]))


def summarise_sets(dataset: Dataset) -> dict[str, SetSummary]:
    """Count the images and boxes of each data set. An image that is in several is counted in the first."""
    summaries = {name: SetSummary(root, format) for name, (root, format) in dataset.sets.items()}
    for split in dataset.splits.values():
        for name, images in split.sets.items():
            own = split.select(images)
            summary = summaries[name]
            labels, counts = np.unique(own.objects.labels[own.usable], return_counts=True)
            summary.splits[split.name] = {"images": len(own), "boxes": int(counts.sum())}
            for label, count in zip(labels.tolist(), counts.tolist(), strict=True):
                class_name = split.classes.names[label]
                summary.boxes[class_name] = summary.boxes.get(class_name, 0) + count
    return summaries
