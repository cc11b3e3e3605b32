"""docs/commands.md, from what `--help` shows."""

from fpn_det.cli import COMMANDS, SUMMARIES
from fpn_det.config.library import GROUPS, describe, options, presets

from .markdown import code, page, table

INTRODUCTION = """\
# Commands, presets and groups

`fpn-det train` can also be written `python -m fpn_det train`, or in a clone `python tools/train.py`, and likewise for
the other commands. `CONFIG` is a preset or [your own YAML file](configuration.md#your-own-file). `fpn-det --version`
prints the version. `make keys` writes this page from the source."""


def render() -> str:
    paragraphs = [INTRODUCTION]
    for name, summary in SUMMARIES.items():
        paragraphs += [f"## {name}", summary]
        if command := COMMANDS.get(name):
            usage = f"{command.usage} [key=value ...]"
            paragraphs.append(code("text", (f"fpn-det {name} {words}" for words in [usage, *command.examples])))
        else:
            paragraphs.append("See [Running the benchmark](speed.md#running-the-benchmark).")
    named_presets = [(f"`{name}`", describe(file)) for name, file in presets().items()]
    choices = [(f"`{group}={name}`", describe(file)) for group in GROUPS for name, file in options(group).items()]
    paragraphs += ["## Presets", table(["Preset", "Description"], named_presets)]
    paragraphs += ["## Groups", table(["Choice", "Description"], choices)]
    return page(paragraphs)
