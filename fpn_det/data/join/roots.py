"""Finding and reading each root of a list."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fpn_det.data.read.draft import Draft
from fpn_det.data.read.layout import Layout, find_layout
from fpn_det.data.read.split_names import named_split, only_mention_splits, plain_split
from fpn_det.data.split.splits import read_splits
from fpn_det.data.verify.problems import Findings
from fpn_det.errors import UserError
from fpn_det.files import user_path
from fpn_det.schema.data import SPLITS, DataSettings, joined_name


@dataclass
class Member:
    """One of the data sets."""

    name: str
    root: str
    drafts: dict[str, Draft]
    needs_val: bool


@dataclass(frozen=True)
class JoinedLayout(Layout):
    """The layout of several data sets. Its `readers` only show which splits exist."""

    members: dict[str, tuple[str, Layout]]  # by name: the root and its layout

    @property
    def has_class_ids(self) -> bool:
        return False

    @property
    def aliases(self) -> dict[str, str]:
        return {}

    def read(self, wanted: Collection[str], settings: DataSettings, findings: Findings) -> list[Member]:
        """Read all splits, not only the `wanted` ones, since any may hold an image that another set also has."""
        members = []
        splits = _splits_in_names([root for root, _ in self.members.values()])
        # In `[cells/train,cells/valid]`, the second is the validation split of the first.
        has_val_root = any(layout.readers.keys() == {"val"} for _, layout in self.members.values())
        for name, (root, layout) in self.members.items():
            drafts = read_splits(layout, {*SPLITS, *wanted}, settings, True, findings)
            has_val = "val" in layout.readers or (has_val_root and splits[root] == "train")
            members.append(Member(name, root, drafts, "train" in drafts and not has_val))
        return members


def find_layouts(settings: DataSettings, wanted: set[str], findings: Findings, masks: bool) -> JoinedLayout:
    _refuse_explicit_paths(settings)
    _refuse_overlaps(settings.roots)
    _refuse_chained_renames(settings)
    splits = _splits_in_names(settings.roots)
    layouts = []
    for root in settings.roots:
        own = replace(settings, root=root)
        layout = find_layout(own, {*SPLITS, *wanted}, True, findings, masks, one_of_several=True)
        layouts.append(_as_named(layout, splits[root]))
    names = _name_sets(settings.roots)
    return JoinedLayout(
        "+".join(dict.fromkeys(layout.format for layout in layouts)),
        joined_name(names),
        {split: reader for layout in layouts for split, reader in layout.readers.items()},
        False,
        dict(zip(names, zip(settings.roots, layouts, strict=True), strict=True)),
    )


def _as_named(layout: Layout, split: str | None) -> Layout:
    """Treat a root without splits, such as `cells/valid` or `instances_val.json`, as the split that it names."""
    if layout.readers.keys() == {"train"} and split in ("val", "test"):
        return replace(layout, readers={split: layout.readers["train"]})
    return layout


def _splits_in_names(roots: Sequence[str]) -> dict[str, str | None]:
    """The split that each root's name implies. `cells_val` next to `cells` implies one, but `test_tubes` does not."""
    paths = {root: user_path(root) for root in roots}
    names = {root: path.stem.removeprefix("instances_") for root, path in paths.items()}
    mentions = set(only_mention_splits(list(names.values())))
    splits = {root: None if name in mentions else named_split(name) for root, name in names.items()}
    for root, path in paths.items():
        if path.is_file() and path.suffix.lower() != ".zip":
            splits[root] = splits[root] or plain_split(path.parent.name)
    return splits


def _refuse_chained_renames(settings: DataSettings) -> None:
    """Refuse chained renames. Draft labels and corrections hold the new names, which must not be renamed again."""
    for old, new in settings.rename.items():
        if settings.rename.get(new, new) != new:
            raise UserError(
                f"data.rename turns {old!r} into {new!r}, and {new!r} into {settings.rename[new]!r}. "
                "With several data sets, one that already has the new names would be renamed again. "
                "Choose names that are not in the data."
            )


def _name_sets(roots: Sequence[str]) -> list[str]:
    """The name of each folder or file, with as many folders above it as it takes to tell the sets apart."""
    paths = [user_path(root).absolute() for root in roots]
    names = [path.stem if path.is_file() else path.name for path in paths]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        counts = Counter(names)
        names = [
            name if counts[name] == 1 else Path(*path.parts[-depth:]).as_posix()
            for name, path in zip(names, paths, strict=True)
        ]
    return names


def _refuse_explicit_paths(settings: DataSettings) -> None:
    for split in SPLITS:
        for key, value in vars(getattr(settings, split)).items():
            if value:
                raise UserError(
                    f"data.{split}.{key} cannot be used with several roots, because it does not say which one it "
                    "belongs to. Remove it. You can list an annotation file in data.root instead: "
                    "its name then decides its split."
                )


def _refuse_overlaps(roots: Sequence[str]) -> None:
    typed: dict[Path, str] = {}
    for root in roots:
        if (path := user_path(root).resolve()) in typed:
            raise UserError(f"data.root names {path} twice. Give each data set once.")
        typed[path] = root
    for path, root in typed.items():
        outer = next((typed[folder] for folder in path.parents if folder in typed), None)
        if outer and path.suffix.lower() != ".zip":  # a search of a folder opens no zip
            raise UserError(
                f"data.root: {root} is inside {outer}, and would be read twice. "
                "Move it out, or list only the inner folders."
            )
