"""Recognise splits in the names of folders and files."""

import re
from functools import lru_cache
from pathlib import Path

SPLIT_WORDS = {"train": "train", "training": "train", "trainval": "trainval", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation", "validate", "eval", "evaluation"], "val")
# Folders that say what kind of file they hold, and nothing about which part of the data it is.
ROLES = re.compile(r"(jpeg|png)?images?|imgs?|labels?|annotations?|anns?|xmls?|imagesets|main|\.*")


def _words(name: str) -> list[str]:
    name = re.sub(r"train[-_ ]val", "trainval", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [word.removesuffix("set") for word in re.findall(r"[^\W\d_]+", name)]


def named_split(name: str) -> str | None:
    """The split that a name mentions last: `instances_val2017`, `obj_Train_data`, `trainset`."""
    return next((SPLIT_WORDS[word] for word in reversed(_words(name)) if word in SPLIT_WORDS), None)


def only_mention_splits(siblings: list[str]) -> list[str]:
    """The folders in whose names a split's word means something else, as in `test_tube` beside `beaker`."""
    named = {name: split for name in siblings if (split := named_split(name))}
    if len(set(named.values())) != 1:
        return []

    def subject(name: str) -> list[str]:
        fillers = {"", "data", "obj", "split", *SPLIT_WORDS}
        return [word for word in _words(name) if word not in fillers and not ROLES.fullmatch(word)]

    # `val_images` is about nothing else, and `cells_val` is a part of the `cells` beside it.
    wholes = [[], *(subject(name) for name in siblings if name not in named)]
    return [name for name in named if subject(name) not in wholes]


def plain_split(name: str) -> str | None:
    """The split, if the name is nothing but a split's name, such as `valid` or `val2017`."""
    return SPLIT_WORDS.get(re.sub(r"[\W\d_]", "", name.casefold()))


def canonical(split: str) -> str:
    return plain_split(split) or split


@lru_cache(4096)
def place(folder: str) -> tuple[str, ...]:
    """A folder's path without parts such as `images` or `labels`, so `images/train` and `labels/train` are equal."""
    return tuple(part for part in re.split(r"[/\\]", folder.casefold()) if not ROLES.fullmatch(part))


def surroundings(path: Path) -> Path:
    """The data set that a file or folder is part of: the nearest folder above that is not a role or a split."""
    folder = path if path.is_dir() else path.parent
    while folder.name and (ROLES.fullmatch(folder.name.casefold()) or plain_split(folder.name)):
        folder = folder.parent
    return folder
