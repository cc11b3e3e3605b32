"""What an annotation format declares, and what it is given to search."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, cast

from fpn_det.data.read.draft import Reader
from fpn_det.data.read.file_index import FileIndex
from fpn_det.data.read.tree import Tree
from fpn_det.data.verify.problems import Findings
from fpn_det.schema.data import DataSettings


@dataclass(frozen=True)
class Request:
    """What is asked of one data set, and what all its splits share while it is opened."""

    settings: DataSettings
    need_images: bool
    masks: bool
    findings: Findings
    one_of_several: bool = False  # it is one of several roots, which need not all have `data.format`
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def once[Value](self, make: Callable[..., Value], *arguments: Hashable) -> Value:
        """Cache the result of a call, so that no folder is listed twice."""
        if (make, arguments) not in self._made:
            self._made[make, arguments] = make(*arguments)
        return cast(Value, self._made[make, arguments])


@dataclass(frozen=True)
class Source:
    """Where to look for annotations and their images. A folder is listed only when a format asks for it."""

    request: Request
    folder: Path  # of the annotations
    dataset_folder: Path  # the same, or the folder around all the splits
    image_folder: Path
    stands_for: Path | None = None  # the folder of annotations whose images the user has said are in `image_folder`
    description: Path | None = None  # the file given as `data.root`, if it only says where the data is

    @property
    def tree(self) -> Tree:
        return self.request.once(Tree, self.folder)

    @property
    def dataset_tree(self) -> Tree:
        return self.request.once(Tree, self.dataset_folder)

    @property
    def images(self) -> FileIndex:
        return self.request.once(_index_images, self.request.once(Tree, self.image_folder), self.stands_for)


def _index_images(tree: Tree, stands_for: Path | None) -> FileIndex:
    return FileIndex(tree, tree.files("image"), stands_for)


class Precedence(IntEnum):
    """A folder is searched for the formats of one rank only if it holds none of the ranks before."""

    EXPORT = 1  # what people convert to, and then train on
    TOOL = 2  # a labelling tool's own files, which often stay beside the converted ones
    BY_NAME = 3  # known only by the names of files and folders


@dataclass(frozen=True)
class Format:
    title: str
    find_files: Callable[[Source], list[str]]
    """Its annotation files in `source.tree`, or none if the data is not in this format."""
    find_splits: Callable[[Source, list[str]], dict[str, Reader]]
    """A reader for each split that those files hold."""
    open_split: Callable[[Source, list[str], Path, str], Reader]
    """A reader of those files as the one split for which the user gave this path: a file, a folder or a list."""
    holds_split: Callable[[Path], bool] | None = None
    """Where one file holds many images: whether a file that the user gave is of this format."""
    described_folder: Callable[[Path], Path | None] = lambda file: None
    """The folder of the data, if a file that the user gave as the root describes a data set of this format."""
    has_class_ids: bool = False
    """Whether its files number the classes. If not, they are counted from 1."""
    precedence: Precedence = Precedence.EXPORT
