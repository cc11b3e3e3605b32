"""Formats in which one file labels many images. Such a format gives only a test of a file and a parser."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fpn_det.data.formats.shared.labelled import LabelledImage, make_draft
from fpn_det.data.formats.shared.locating import check_paths, find_images
from fpn_det.data.read.draft import Draft, Reader
from fpn_det.data.read.file_index import FileIndex
from fpn_det.data.read.format import Format, Precedence, Source
from fpn_det.data.read.join import check_disjoint, declare_classes
from fpn_det.data.read.parsing import Unreadable
from fpn_det.data.read.split_names import named_split
from fpn_det.data.verify.problems import Findings


class Labels(NamedTuple):
    """What one file holds."""

    images: list[LabelledImage]
    classes: Sequence[str] = ()  # that it declares, with or without objects

    @property
    def declared(self) -> set[str]:
        """The classes that the file declares. One that lists none is assumed to label all, and the set is empty."""
        used = (instance.name for image in self.images for instance in image.instances)
        return {*self.classes, *used} if self.classes else set()


@dataclass(frozen=True)
class SingleFile:
    title: str
    suffixes: tuple[str, ...]
    unit: str  # what it calls an object's record
    recognises: Callable[[str], bool]
    parse: Callable[[str, Source], Labels]
    local_names: Callable[[list[str], FileIndex], list[str]] = lambda names, _: names  # where the tool renames images

    def as_format(self) -> Format:
        return Format(
            self.title,
            self._find_files,
            self._find_splits,
            self._open_split,
            holds_split=lambda file: file.suffix.lower() in self.suffixes and self.recognises(str(file)),
            precedence=Precedence.TOOL,
        )

    def _find_files(self, source: Source) -> list[str]:
        return list(filter(self.recognises, source.tree.files(*self.suffixes)))

    def _find_splits(self, source: Source, files: list[str]) -> dict[str, Reader]:
        """An image's split is named in its record, else by its annotation file, else by its folder."""
        named = {file: source.tree.split_of(file) for file in files}
        has_train = bool({"train", "trainval"} & set(named.values()))
        splits: dict[str, dict[str, Labels]] = defaultdict(dict)
        damaged: dict[str, Reader] = {}
        for file, own_split in named.items():
            if has_train and not own_split:  # often the full data set from which the splits were made
                action = "It is not read, unless you give it as data.train.annotations or data.val.annotations."
                source.request.findings.add(
                    "note", "unused_annotations", file, "its name does not identify a split", action
                )
                continue
            try:
                labels = self._load(source, file, own_split)
            except Unreadable as error:
                if not own_split:
                    raise
                damaged[own_split] = partial(_fail, error)
                continue
            for image in labels.images:
                split = image.split or own_split or source.images.split_of(image.path) or "train"
                splits[split].setdefault(file, Labels([], labels.classes)).images.append(image)
        if not any(image.instances for labels in splits.get("test", {}).values() for image in labels.images):
            splits.pop("test", None)  # test sets are often published without their labels
        return {split: partial(self._draft, source, parts, split) for split, parts in splits.items()} | damaged

    def _open_split(self, source: Source, files: list[str], file: Path, split: str) -> Reader:
        """Open files as one split.

        If a file assigns its images to splits and has this one, only its images are read.
        """

        def read(findings: Findings) -> Draft:
            labels = self._load(source, str(file), named_split(file.stem) or named_split(file.parent.name))
            images = [image for image in labels.images if (image.split or "train") == split] or labels.images
            return self._draft(source, {str(file): Labels(images, labels.classes)}, None, findings)

        return read

    def _load(self, source: Source, file: str, split: str | None) -> Labels:
        labels = self.parse(file, source)
        if not labels.images:
            raise Unreadable(file, "it lists no image")
        names = self.local_names([image.name for image in labels.images], source.images)
        for image, (path, tried) in zip(labels.images, find_images(names, file, source.images, split), strict=True):
            image.path = path
            image.tried = tried
        return labels

    def _draft(self, source: Source, parts: dict[str, Labels], split: str | None, findings: Findings) -> Draft:
        images = [image for labels in parts.values() for image in labels.images]
        classes = [name for labels in parts.values() for name in labels.classes]
        first = next(iter(parts))
        draft = make_draft(first, images, classes, self.unit, source.request.masks, findings)
        if split and len(parts) > 1:
            check_disjoint(draft.entries, split)
            declare_classes(draft.entries, {file: labels.declared for file, labels in parts.items()}, findings)
        check_paths(draft.entries, first, source.images, split, findings)
        return draft


def _fail(error: Unreadable, findings: Findings) -> Draft:
    raise error
