"""Find the keys that the user set, as opposed to those that have their default value."""

from pathlib import Path

from fpn_det.config.composition import compose_files
from fpn_det.config.library import DEFAULT_PRESET, find
from fpn_det.config.reading import flatten, read_file
from fpn_det.config.settings import Overrides


def chosen_keys(config: str | Path | None, overrides: Overrides) -> frozenset[str]:
    """The keys set on the command line or in a file that it names, and those where `config` changes the default."""
    given = list(overrides.assignments)
    files = list(overrides.choices.values())
    if config and (file := find(str(config))) != (default := find(DEFAULT_PRESET)):
        usual = flatten(compose_files(default, {}))
        given += [assignment for assignment in flatten(compose_files(file, {})) if assignment not in usual]
        files.append(file)
    given += [assignment for file in files for assignment in read_file(file)[1]]
    # An item of a list stands for the whole list.
    return frozenset(".".join(part for part in path if not part.isdecimal()) for path, _ in given)
