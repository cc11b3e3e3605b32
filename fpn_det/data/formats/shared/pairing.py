"""Formats with a label file for each image: pairing the two, and splitting the pairs by lists or by folders."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fpn_det.data.images import IMAGE_SUFFIXES
from fpn_det.data.read.draft import Draft, Entry, Reader
from fpn_det.data.read.file_index import FileIndex, base_name
from fpn_det.data.read.format import Format, Precedence, Source
from fpn_det.data.read.parsing import MAX_LIST_BYTES, read_lines
from fpn_det.data.read.split_names import SPLIT_WORDS, plain_split
from fpn_det.data.read.tree import Tree, by_folder, common_folder
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError

_UP_TO_SUFFIX = re.compile(rf".*?(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})(?=\s)", re.IGNORECASE)


class Pair(NamedTuple):
    """An image and its label file. Either may be absent."""

    name: str
    image: str | None
    label: str | None
    source: str  # the label file, else the image, else the list that names it
    tried: Sequence[str] = ()


class Pairs:
    """Every label file under a folder, with its image."""

    def __init__(
        self,
        tree: Tree,
        labels: Sequence[str],
        images: FileIndex,
        name_within: Callable[[str], str] = lambda _: "",
        task: str = "main",
    ) -> None:
        """`name_within` reads the image's name from a label file. It may be stale, so it comes second.

        `task` is the folder in VOC's `ImageSets` whose lists are preferred.
        """
        self._task = task
        self.tree = tree
        self.images = images
        self._labels = FileIndex(tree, labels)
        self.by_label: dict[str, Pair] = {}
        self.by_image: dict[str, Pair] = {}
        for folder, files in by_folder(labels).items():
            split = tree.split_of(folder)
            for label, match in zip(files, images.find(list(map(base_name, files)), folder, split), strict=True):
                found = match.files
                if len(found) != 1 and (name := name_within(label).replace("\\", "/").rpartition("/")[2]):
                    named = images.find([name], folder, split)[0].files
                    found = [image for image in named if image in found or not self._labels.has(image)] or found
                if len(found) > 1:
                    raise UserError(
                        f"{label} could be the labels of {' or '.join(found)}. Rename or remove one of them."
                    )
                image = found[0] if found else None
                self._add(Pair(base_name(image) if image else Path(label).stem, image, label, label, match.tried))

    def _add(self, pair: Pair) -> None:
        self.by_label[pair.source] = pair
        if pair.image and (other := self.by_image.setdefault(pair.image, pair)) != pair:
            raise UserError(
                f"{other.label} and {pair.label} both describe {pair.image}. Remove one, or choose a folder with "
                "data.train.annotations=FOLDER (and data.val.annotations)."
            )

    def in_folders(self, folders: Iterable[str]) -> list[Pair]:
        """The images in these folders, labelled or not."""
        return [
            self.by_image.get(image) or Pair(base_name(image), image, None, image)
            for folder in folders
            for image in self.images.folders[folder]
        ]

    def with_neighbours(self, labelled: Iterable[Pair]) -> list[Pair]:
        """These pairs, then the images without label files that lie in the same folders."""
        labelled = list(labelled)
        folders = by_folder(pair.image for pair in labelled if pair.image)
        return labelled + [pair for pair in self.in_folders(folders) if not pair.label]

    def given_as(self, path: Path, split: str) -> list[Pair]:
        """The pairs of a path that the user gave for a split: all those of a folder, or those that a list names."""
        return self.with_neighbours(self.by_label.values()) if path.is_dir() else self.listed(str(path), split)

    def by_split_folder(self) -> dict[str | None, list[Pair]]:
        splits = defaultdict(list)
        for folder, labels in self._labels.folders.items():
            split = self.tree.split_of(folder)
            for pair in map(self.by_label.__getitem__, labels):
                # One folder of labels may serve images that are in a folder for each split.
                splits[split or self.images.split_of(pair.image)].append(pair)
        return {split: self.with_neighbours(pairs) for split, pairs in splits.items()}

    def listed(self, file: str, split: str | None, flagged: bool = False) -> list[Pair]:
        """The images that a list names. In a `flagged` list, a line ends in 1, 0 or -1."""
        lines = (line for line in read_lines(file, MAX_LIST_BYTES) if line)
        if flagged:
            lines = (re.sub(r"\s(-1|0|1)$", "", line).rstrip() for line in lines)
        names = list(dict.fromkeys(match[0] if (match := _UP_TO_SUFFIX.match(line)) else line for line in lines))
        origin = str(Path(file).parent)
        pairs = []
        for name, label, image in zip(
            names, self._labels.find(names, origin, split), self.images.find(names, origin, split), strict=True
        ):
            labelled = self.by_label[label.files[0]] if label.files else None
            path = labelled.image if labelled and labelled.image in image.files else next(iter(image.files), None)
            if labelled and not (path and labelled.image):
                pairs.append(labelled)
            else:
                pairs.append(self.by_image.get(path or "") or Pair(name, path, None, path or file, image.tried))
        return pairs

    def by_split_list(self, findings: Findings) -> dict[str, dict[str, list[Pair]]]:
        """The splits that lists define, for each folder of lists."""
        files = [file for file in self.tree.files(".txt") if file not in self.by_label]
        files = [file for file in files if Path(file).parent.name.casefold() == self._task] or files
        found: dict[str, dict[str, list[Pair]]] = {}
        for folder, members in by_folder(files).items():
            stems = {file: Path(file).stem for file in members}
            # Where there is a class called train, as in VOC itself, `train_val` is one of its lists.
            by_class = {"train_val"} if "train_train" in stems.values() else set()
            plain = {
                file: split for file, stem in stems.items() if stem not in by_class and (split := plain_split(stem))
            }
            endings = {file: re.split(r"[_\-. ]", stem.casefold())[-1] for file, stem in stems.items()}
            lists = plain or {file: SPLIT_WORDS[word] for file, word in endings.items() if word in SPLIT_WORDS}
            splits: dict[str, list[Pair]] = {}
            for file, split in lists.items():
                pairs = self.listed(file, split, flagged=not plain)
                if any(pair.label for pair in pairs) or (plain and pairs and split != "test"):
                    splits[split] = unique(splits.get(split, []) + pairs)
                else:
                    findings.add("note", "unused_list", file, "it lists no labelled image", "The list is ignored.")
            if not plain and "train" in splits:  # lists by class may disagree about an image
                splits["train"] = without(splits["train"], splits.get("val", []))
            if splits:
                found[folder] = splits
        return found


def paired_format(
    title: str,
    find_files: Callable[[Source], list[str]],
    pair_up: Callable[[Source, list[str]], Pairs],
    read: Callable[[Source, Sequence[Pair], Findings], Draft],
    precedence: Precedence,
) -> Format:
    """A format with a file for each image, whose splits come from lists or else from folders."""

    def find_splits(source: Source, files: list[str]) -> dict[str, Reader]:
        findings = source.request.findings
        pairs = pair_up(source, files)
        splits = assign_splits(pairs, merge_lists(pairs.by_split_list(findings).values()), findings)
        return {split: partial(read, source, members) for split, members in splits.items()}

    def open_split(source: Source, files: list[str], path: Path, split: str) -> Reader:
        return partial(read, source, pair_up(source, files).given_as(path, split))

    return Format(title, find_files, find_splits, open_split, precedence=precedence)


def _identity(pair: Pair) -> str:
    return pair.label or pair.image or pair.name


def unique(pairs: Iterable[Pair]) -> list[Pair]:
    return list({_identity(pair): pair for pair in pairs}.values())


def without(pairs: Iterable[Pair], others: Iterable[Pair]) -> list[Pair]:
    taken = set(map(_identity, others))
    return [pair for pair in pairs if _identity(pair) not in taken]


def assign_splits(pairs: Pairs, declared: dict[str, list[Pair]], findings: Findings) -> dict[str, list[Pair]]:
    """Complete the splits that lists or a YAML file declare with those that folders name."""
    used = [pair for members in declared.values() for pair in members]
    rest = {split: without(members, used) for split, members in pairs.by_split_folder().items()}
    splits = {split: members for split, members in rest.items() if split and any(pair.label for pair in members)}
    splits |= declared
    if not splits.keys() & {"train", "trainval"} and any(pair.label for pair in rest.get(None, [])):
        splits["train"] = rest[None]
    elif not declared and splits.keys() == {"train"} and any(pair.label for pair in rest.get(None, [])):
        splits["train"] += rest[None]  # `train` beside `bus` and `car` is one folder among others
    expected = pairs.in_folders(f for f in pairs.images.folders if pairs.images.tree.split_of(f) in ("train", "val"))
    unused = without(unique([*pairs.by_label.values(), *expected]), chain.from_iterable(splits.values()))
    # `predict` writes its drafts a second time, one folder up, for Label Studio.
    drafts = {(Path(pair.label).parents[1], base_name(pair.label)) for pair in splits.get("train", ()) if pair.label}
    unused = [pair for pair in unused if (Path(pair.source).parent, base_name(pair.source)) not in drafts]
    for folder, files in by_folder(pair.source for pair in unused).items():
        what = f"{len(files):,} files have no labels or are in no split, such as {base_name(files[0])}"
        findings.add("warning", "unused_files", folder, what, "These files are left out.")
    return splits


def merge_lists(folders: Iterable[dict[str, list[Pair]]]) -> dict[str, list[Pair]]:
    merged: dict[str, list[Pair]] = {}
    for splits in folders:
        for split, pairs in splits.items():
            merged[split] = unique(merged.get(split, []) + pairs)
    return merged


def make_entries(pairs: Sequence[Pair]) -> list[Entry]:
    """An image's id is its file's stem, or its path within the split where stems repeat."""
    stems = [Path(pair.label or pair.image or pair.name).stem for pair in pairs]
    repeats = Counter(stems)
    top = common_folder(pair.source for pair in pairs) if pairs else ""
    return [
        Entry(stem if repeats[stem] == 1 else Path(source).relative_to(top).as_posix(), name, source, image, tried)
        for stem, (name, image, _, source, tried) in zip(stems, pairs, strict=True)
    ]
