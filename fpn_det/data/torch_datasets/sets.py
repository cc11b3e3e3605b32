"""The data sets that a call was given. `open_dataset` takes them in place of a folder's layout."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from fpn_det.data.read.draft import Draft
from fpn_det.data.read.split_names import canonical
from fpn_det.data.torch_datasets.labels import ClassNames, LabelNames
from fpn_det.data.torch_datasets.reader import UNSEEDED, ItemImages, ItemReader
from fpn_det.data.torch_datasets.scan import Scanned, make_draft, repeats, scan
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError
from fpn_det.records import Classes, Split
from fpn_det.schema import Settings
from fpn_det.schema.input import InputSettings


class ItemSets:
    format = "torch"
    has_class_ids = True

    def __init__(self, sets: Mapping[str, Any], classes: ClassNames | None, settings: Settings) -> None:
        for dataset in sets.values():
            _require_indexable(dataset)
        self.name = type(next(iter(sets.values()))).__name__
        self.aliases: dict[str, str] = {}
        self.labels = LabelNames.of(classes)
        self.settings = settings
        self.readers = {
            split: ItemReader(dataset, f"{split}_set", settings.input, settings.model.has_masks)
            for split, dataset in sets.items()
        }
        self.items: dict[str, list[Scanned]] = {}
        self.repeats: dict[str, bool] = {}

    @staticmethod
    def for_training(data: Any, classes: ClassNames | None, settings: Settings) -> "ItemSets":
        """`data` is (train_set, val_set), or a training set alone, of which a part is then held out."""
        # A list of two items is a data set too, but its members end in a target.
        is_pair = isinstance(data, tuple | list) and len(data) == 2 and not _is_item(data[0])
        train, val = data if is_pair else (data, None)
        sets = {"train": train} if val is None else {"train": train, "val": val}
        return ItemSets(sets, classes, settings)

    @staticmethod
    def for_scoring(data: Any, classes: ClassNames | None, settings: Settings, trained: Classes | None) -> "ItemSets":
        """Wrap a data set for evaluation. Without `classes`, the labels are the model's."""
        if trained:
            names = list(trained.names)
            is_same_list = classes is None or (isinstance(classes, list | tuple) and list(classes) == names)
            if is_same_list:  # a model that was trained on labels from 0 leaves no doubt where they start
                classes = dict(enumerate(names)) if trained.ids == tuple(range(len(names))) else names
        return ItemSets({canonical(settings.data.split): data}, classes, settings)

    def require(self, splits: set[str]) -> None:
        if missing := splits - {*self.readers, "val"}:
            raise UserError(f"`data` holds only a training and a validation set. Remove data.split={min(missing)}.")

    def require_reading(self, settings: InputSettings) -> None:
        """Check the bands and range, since items are read before the initial weights, which may bring their own."""
        for key in "bands", "pixel_range":
            if (value := getattr(settings, key)) != getattr(self.settings.input, key):
                raise UserError(f"The checkpoint reads images with input.{key}={value}. Give that setting too.")

    def read(self, splits: Collection[str], findings: Findings) -> dict[str, Draft]:
        """Return the splits' drafts. The items are read only on the first call."""
        names = self.labels.names
        for split, reader in self.readers.items():
            if split not in self.items:
                self.items[split] = scan(reader, names, self.settings.data.workers)
                self.repeats[split] = repeats(reader, self.items[split])
            if not self.repeats[split]:
                self._report_unseeded(split, findings.within(split))
        found = {label for items in self.items.values() for item in items for label in item.objects.labels.tolist()}
        self.labels.require_zero(found)
        return {
            split: make_draft(f"{split}_set", items, names) for split, items in self.items.items() if split in splits
        }

    def attach(self, split: Split) -> Split:
        """Attach the source of a split's pixels. A held-out split gets them from the training set."""
        origin = canonical(split.name) if canonical(split.name) in self.readers else "train"
        items = self.items[origin]
        index_of = {item.name: index for index, item in enumerate(items)}
        indices = [index_of[os.fsdecode(path)] for path in split.paths]
        source = ItemImages(
            self.readers[origin],
            indices,
            [items[index].facts.digest for index in indices],
            {number: split.category_labels.get(str(number), -1) for number in self.labels.names},
            self.settings.data.crowds_as_objects,
            self.repeats[origin],
        )
        return replace(split, source=source)

    def _report_unseeded(self, split: str, findings: Findings) -> None:
        source = self.readers[split].name
        what = f"it gives different images for the same seed, so {UNSEEDED}"
        if split == "train" and "val" in self.readers:
            action = (
                "It can be trained on, but a run will not be exactly reproducible, and a resumed run will not notice "
                "changed data."
            )
            findings.add("warning", "unseeded_transforms", source, what, action)
        else:
            findings.add("error", "unseeded_transforms", source, what, "Give a validation set without randomness.")


def _is_item(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], Mapping)


def _require_indexable(dataset: Any) -> None:
    if isinstance(dataset, str | os.PathLike):
        raise UserError(f"`data` takes PyTorch data sets. For a folder, write {{'data.root': {str(dataset)!r}}}.")
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexable or isinstance(dataset, IterableDataset | dict):
        raise UserError(
            f"`data` got a {type(dataset).__name__}. Give a data set that has a length and gives (image, target) for "
            "an index. For a DataLoader, give its `dataset`."
        )
    if not len(dataset):
        raise UserError(f"`data` got an empty {type(dataset).__name__}. Give a data set that has items.")
