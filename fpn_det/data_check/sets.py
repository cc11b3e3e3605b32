"""What each of several joined data sets brings."""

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
            return printable(f"  {name} ({self.format.upper()}) has no image that an earlier root lacks")
        counts = [f"{split}: {own['images']:,} images, {own['boxes']:,} boxes" for split, own in self.splits.items()]
        head = f"  {name} ({self.format.upper()}), boxes of {len(self.boxes):,} classes"
        return printable("; ".join([head, *counts]))


def summarise_sets(dataset: Dataset) -> dict[str, SetSummary]:
    """A picture that several sets have counts for the first."""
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
