"""The `fpn-det` command. It exits with 0 on success, 2 for a mistake in the input, and otherwise with another value."""

import argparse
import atexit
import gc
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.table import Column, Table

from fpn_det.config.library import GROUPS, describe, options, presets
from fpn_det.errors import UserError
from fpn_det.progress import is_first_process, show

if TYPE_CHECKING:
    from fpn_det.api import Trial

MISTAKE = 2
INTERRUPTED = 130
SECONDS_FOR_FIRST_PROCESS = 5

COMMANDS = {
    "train": "Train a detector, evaluating as it goes. Run the same command again to continue.",
    "eval": "Score a checkpoint, or any detector's COCO results file.",
    "check": "Name every problem of a data set, and suggest settings for it. Exits with 0 if it can be trained on.",
    "benchmark": "Time this project and torchvision in one run.",
}
USAGE = {
    "train": "[--multirun] [CONFIG] [key=value ...]",
    "eval": "CHECKPOINT_OR_RESULTS [key=value ...]",
    "check": "[CONFIG] data.root=DIR [key=value ...]",
}
EXAMPLES = {
    "train": ["demo", "laptop data.root=cells train.max_minutes=3", "--multirun laptop data.root=cells seed=0,1,2"],
    "eval": ["runs/laptop-cells/best.pt data.split=test", "results.json data.root=instances_val2017.json"],
    "check": ["data.root=cells", "laptop data.root=cells"],
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    atexit.register(gc.freeze)  # spares the exit a second of walking through torch's objects
    command = _main_parser().parse_args(argv[:1] or ["--help"]).command
    try:
        return _run(command, argv[1:])
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # The first process usually has the same to say, and torchrun ends this one as soon as it has.
            time.sleep(SECONDS_FOR_FIRST_PROCESS)
        print(f"error: {error}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED


def _run(command: str, argv: list[str]) -> int:
    if command == "benchmark":
        from fpn_det import benchmark

        benchmark.main(argv)
        return 0

    parser = _command_parser(command)
    arguments = parser.parse_intermixed_args(argv)
    file, overrides = _split_words(arguments.words)
    from fpn_det import api

    if command == "check":
        if not is_first_process():  # under torchrun, one process does it all
            return 0
        return 0 if api.check(file, overrides).trainable else MISTAKE
    if command == "eval":
        if file is None:
            raise UserError("say what to score, as in: eval runs/laptop-cells/best.pt")
        api.evaluate(file, overrides)
    elif arguments.multirun:
        trials = api.sweep(file, overrides)
        show(_sweep_table(trials))
        return MISTAKE if any(trial.error for trial in trials) else 0
    else:
        api.train(file, overrides)
    return 0


def _split_words(words: list[str]) -> tuple[str | None, list[str]]:
    """The one word that names a file or preset, and the overrides. A file's name may hold `=` too."""

    def is_file(word: str) -> bool:
        key, equals, _ = word.partition("=")
        has_folder = "/" in key and not key.startswith("data.rename.")
        return not equals or has_folder or os.path.isfile(word)  # noqa: PTH113 (never raises)

    files = [word for word in words if is_file(word)]
    if len(files) > 1:
        raise UserError(f"`{files[1]}` is not key=value. Put no spaces around `=`, and quote values that hold any")
    return next(iter(files), None), [word for word in words if word not in files]


def _sweep_table(trials: list["Trial"]) -> Table:
    figures = ["AP", "AP50", "AP75"]
    headings = (Column(heading, overflow="fold") for heading in [*trials[0].swept, *figures, "folder"])
    table = Table(*headings, box=None, pad_edge=False)
    for trial in trials:
        scores = [trial.metrics.get(key) for key in figures]
        cells = ["failed" if trial.error else "n/a" if score is None else f"{score:.3f}" for score in scores]
        table.add_row(*trial.swept.values(), *cells, trial.output)
    return table


def _main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fpn-det",
        usage="fpn-det COMMAND ...",
        description="Faster R-CNN with a Feature Pyramid Network.\n\ncommands:\n" + _columns(COMMANDS),
        epilog="`fpn-det COMMAND --help` says more. To see it work: fpn-det train demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def _command_parser(command: str) -> argparse.ArgumentParser:
    sections = ["examples:\n" + "\n".join(f"  fpn-det {command} {example}" for example in EXAMPLES[command])]
    if command != "eval":
        described = {name: describe(file) for name, file in presets().items()}
        sections.append("CONFIG is the path of a YAML file, or a preset:\n" + _columns(described))
        sections.append("groups:\n" + _columns({f"{group}=": ", ".join(options(group)) for group in GROUPS}))
    parser = argparse.ArgumentParser(
        f"fpn-det {command}",
        usage=f"fpn-det {command} {USAGE[command]}",
        description=COMMANDS[command],
        epilog="\n\n".join([*sections, "Every key is listed in docs/keys.md."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    if command == "train":
        parser.add_argument("-m", "--multirun", action="store_true", help="train once for each of key=a,b,c")
    return parser


def _columns(rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:<{width}}  {text}" for name, text in rows.items())
