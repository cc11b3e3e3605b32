"""Finding the images that one annotation file lists."""

import os
from collections.abc import Sequence
from pathlib import Path

from fpn_det.data.read.draft import Entry
from fpn_det.data.read.file_index import FileIndex, Match
from fpn_det.data.verify.problems import Findings


def locate_entries(
    entries: Sequence[Entry],
    file: str,
    images: FileIndex,
    split: str | None,
    findings: Findings,
    fallbacks: Sequence[object],
) -> None:
    """Set each entry's path. Its fallback path is tried if no file matches its name."""
    found = find_images([entry.name for entry in entries], file, images, split)
    for entry, (path, tried), fallback in zip(entries, found, fallbacks, strict=True):
        if not path and isinstance(fallback, str) and os.path.isfile(fallback):  # noqa: PTH113
            path = os.path.abspath(fallback)  # noqa: PTH100
        entry.path = path
        entry.tried = tried
    check_paths(entries, file, images, split, findings)


def find_images(
    names: Sequence[str], file: str, images: FileIndex, split: str | None
) -> list[tuple[str | None, Sequence[str]]]:
    """For each name in an annotation file: its image, if there is one, and the folders looked in."""
    origin = str(Path(file).parent)

    def choose(name: str, match: Match) -> str | None:
        # Beside x.jpg, x.png may be its mask.
        _, dot, suffix = name.lower().rpartition(".")
        files = [path for path in match.files if not dot or path.lower().endswith(suffix)]
        if len(files) == 1:
            return files[0]
        # It may lie outside the root, or have a suffix that the listing does not know.
        written = (Path(folder, name.replace("\\", "/")) for folder in (*match.tried, origin, images.tree.top))
        return next((os.path.normpath(path) for path in written if os.path.isfile(path)), None)  # noqa: PTH113

    matches = images.find(names, origin, split)
    return [(choose(name, match), match.tried) for name, match in zip(names, matches, strict=True)]


def check_paths(entries: Sequence[Entry], file: str, images: FileIndex, split: str | None, findings: Findings) -> None:
    """Report records that share an image, and a split whose images are in another split's folder."""
    users: dict[str, Entry] = {}
    for entry in entries:
        first = users.setdefault(entry.path, entry) if entry.path else entry
        if first.name != entry.name:
            what = f"{first.name} and {entry.name} both refer to {entry.path}"
            action = "Correct the file's name, or restore the other image."
            findings.add("error", "shared_image_file", entry.file, what, action, f"image {entry.id}")
        elif first is not entry:
            what = f"image {first.id} has the same file, {entry.name}"
            action = "They are kept as two images, each with only its own boxes. Remove one record, or merge them."
            findings.add("warning", "repeated_image", entry.file, what, action, f"image {entry.id}")
    borrowed = {images.split_of(path) for path in users} - {split, "trainval", None}
    if split in ("val", "test") and borrowed:
        what = f"its images were found in a folder of the {min(map(str, borrowed))} split"
        action = (
            f"These images are used. If they are different images with the same names, set data.{split}.images=FOLDER."
        )
        findings.add("warning", "images_of_another_split", file, what, action)
