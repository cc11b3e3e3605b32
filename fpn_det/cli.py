"""The `fpn-det` command. It exits with 0 on success, 2 for a mistake in the input, and otherwise with another value."""

import argparse
import atexit
import gc
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from fpn_det import __version__, api
from fpn_det.commands.sweep import run_sweep, sweep_table
from fpn_det.config.keys import all_keys
from fpn_det.config.library import GROUPS, describe, options, presets
from fpn_det.errors import UserError
from fpn_det.fast.memory import keep_freed_memory
from fpn_det.progress import is_first_process, show

MISTAKE = 2
INTERRUPTED = 130
SECONDS_FOR_FIRST_PROCESS = 5


@dataclass(frozen=True)
class Words:
    """What was typed after a command."""

    files: list[str]  # and presets
    overrides: list[str]
    multirun: bool

    def config(self) -> str | None:
        """The one file or preset, if any."""
        if len(self.files) > 1:
            cure = "Put no spaces around `=`, and put quotes around values that contain spaces"
            raise UserError(f"`{self.files[1]}` is not key=value. {cure}")
        return next(iter(self.files), None)

    def file(self, purpose: str) -> str:
        if (file := self.config()) is None:
            raise UserError(f"name the file to {purpose}")
        return file


def _train(words: Words) -> int:
    if not words.multirun:
        api.train(words.config(), words.overrides)
        return 0
    trials = run_sweep(words.config(), words.overrides, api.train)
    show(sweep_table(trials))
    return MISTAKE if any(trial.error for trial in trials) else 0


def _evaluate(words: Words) -> None:
    api.evaluate(words.file("evaluate, as in: eval runs/laptop-cells/best.pt"), words.overrides)


def _check(words: Words) -> int:
    return 0 if api.check(words.config(), words.overrides).trainable else MISTAKE


def _predict(words: Words) -> int:
    if len(words.files) < 2:
        raise UserError("give a model and then images, folders or videos, as in: predict runs/cells/best.pt photos")
    return MISTAKE if api.predict(words.files[0], words.files[1:], words.overrides).skipped else 0


def _select(words: Words) -> int:
    if len(words.files) < 2:
        raise UserError("give a model and then images, folders or videos, as in: select runs/cells/best.pt photos")
    return MISTAKE if api.select(words.files[0], words.files[1:], words.overrides).skipped else 0


def _export(words: Words) -> None:
    api.export(words.file("export, as in: export runs/laptop-cells/best.pt output=cells.onnx"), words.overrides)


def _convert(words: Words) -> None:
    api.convert(words.file("convert, as in: convert model_final.pth output=model.pt"), words.overrides)


def _ablate(words: Words) -> None:
    api.ablate(words.config(), words.overrides)


@dataclass(frozen=True)
class Command:
    run: Callable[[Words], int | None]  # gives the exit status, where that can be other than 0
    usage: str
    summary: str
    examples: list[str]
    shared: bool = False  # the processes of a torchrun launch share the work; otherwise the first does it all


COMMANDS = {
    "train": Command(
        _train,
        "[--multirun] [CONFIG]",
        "Train a detector, with validation along the way. Run the same command again to resume.",
        ["demo", "laptop data.root=cells train.max_minutes=3", "--multirun laptop data.root=cells seed=0,1,2"],
        shared=True,
    ),
    "eval": Command(
        _evaluate,
        "MODEL_OR_RESULTS",
        "Compute mAP and other metrics for a checkpoint, an ONNX file or a COCO results file, and write a report.",
        ["runs/laptop-cells/best.pt data.split=test", "results.json data.root=instances_val2017.json"],
        shared=True,
    ),
    "check": Command(
        _check,
        "[CONFIG] data.root=DIR",
        "Find the problems in a data set, and suggest settings. The exit status is 0 if it can be trained on.",
        ["data.root=cells", "laptop data.root=cells"],
    ),
    "predict": Command(
        _predict,
        "MODEL SOURCE...",
        "Detect objects in images, folders and videos. Save pictures, and COCO JSON, VOC XML, YOLO or CSV.",
        [
            "runs/laptop-cells/best.pt photos clip.mp4",
            "cells.onnx photos predict.format=yolo predict.threshold=0.7 output=drafts",
            "runs/laptop-cells/best.pt clip.mp4 predict.frame_step=5",
        ],
    ),
    "select": Command(
        _select,
        "MODEL SOURCE...",
        "Choose which images to label next (active learning), and save them with draft labels.",
        [
            "runs/laptop-cells/best.pt photos select.count=50 output=round2",
            "cells.onnx clip.mp4 data.root=cells predict.frame_step=10 predict.format=yolo",
        ],
    ),
    "export": Command(
        _export,
        "CHECKPOINT",
        "Export a checkpoint to ONNX (optionally int8), or to a smaller .pt file without the training state.",
        [
            "runs/laptop-cells/best.pt output=cells.onnx",
            "runs/laptop-cells/best.pt output=cells.pt",
            "runs/laptop-cells/best.pt export.int8=true data.root=cells",
        ],
    ),
    "convert": Command(
        _convert,
        "WEIGHTS",
        "Convert weights from torchvision, detectron2 or mmdetection into a checkpoint.",
        ["model_final.pth convert.classes=[cat,dog] output=pets.pt"],
    ),
    "ablate": Command(
        _ablate,
        "[CONFIG] data.root=DIR",
        "Train the six ablations of the FPN paper, and write a table and a plot of the results.",
        ["laptop data.root=fish seed=0,1,2"],
        shared=True,
    ),
}
# The benchmark takes options, not overrides, and has a parser of its own.
SUMMARIES = {name: command.summary for name, command in COMMANDS.items()}
SUMMARIES["benchmark"] = "Compare the speed of fpn_det and torchvision on this machine."


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    atexit.register(_skip_last_collection)
    command = _main_parser().parse_args(argv[:1] or ["--help"]).command
    try:
        return _run(command, argv[1:])
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # The first process usually prints the same error, and torchrun then ends this one.
            time.sleep(SECONDS_FOR_FIRST_PROCESS)
        print(f"error: {error}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED


def _skip_last_collection() -> None:
    """Skip the garbage collection at exit, which takes a second with torch. Triton would report leaks without it."""
    if "triton" not in sys.modules:
        gc.freeze()


def _run(name: str, argv: list[str]) -> int:
    if name == "benchmark":
        return _benchmark(argv)
    command = COMMANDS[name]
    arguments = _command_parser(name).parse_intermixed_args(argv)
    files = [word for word in arguments.words if _is_file(word)]
    overrides = [word for word in arguments.words if not _is_file(word)]
    if not (command.shared or is_first_process()):
        return 0
    if name in ("train", "eval", "predict", "select", "ablate"):
        keep_freed_memory()
    return command.run(Words(files, overrides, getattr(arguments, "multirun", False))) or 0


def _benchmark(argv: list[str]) -> int:
    """Its code is in the repository, beside the package, and not in the wheel."""
    repository = Path(__file__).parents[1]
    if not (repository / "benchmarks" / "race.py").is_file():
        raise UserError("The benchmark is not installed. In a clone of the repository, run: python tools/benchmark.py")
    sys.path.insert(0, str(repository))
    import_module("benchmarks").main(argv)
    return 0


def _is_file(word: str) -> bool:
    """Whether a word names a file, a folder or a preset, and is no override. A file's name may hold `=` too."""
    key, equals, _ = word.partition("=")
    has_folder = "/" in key and not key.startswith("data.rename.")
    # A sweep leaves folders such as `seed=1`, and beside one that word is still an override.
    exists = os.path.isfile(word) or (os.path.isdir(word) and key not in [*all_keys(), *GROUPS])  # noqa: PTH112, PTH113
    return not equals or has_folder or exists


def _main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fpn-det",
        usage="fpn-det COMMAND ...",
        description="Train, evaluate and deploy object detectors with a Feature Pyramid Network (FPN):\n"
        "Faster R-CNN, RetinaNet, and Mask R-CNN for instance segmentation.\n\ncommands:\n" + _columns(SUMMARIES),
        epilog=(
            "For a command's details, run: fpn-det COMMAND --help\nFor a first try that needs no data, run: "
            "fpn-det train demo"
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"fpn-det {__version__}")
    parser.add_argument("command", choices=SUMMARIES, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def _command_parser(name: str) -> argparse.ArgumentParser:
    command = COMMANDS[name]
    sections = ["examples:\n" + "\n".join(f"  fpn-det {name} {example}" for example in command.examples)]
    if "CONFIG" in command.usage:
        described = {preset: describe(file) for preset, file in presets().items()}
        sections.append("CONFIG is the path of a YAML file, or one of these presets:\n" + _columns(described))
        groups = _columns({f"{group}=": ", ".join(options(group)) for group in GROUPS})
        sections.append("These groups change several settings at once, as in group=option:\n" + groups)
    parser = argparse.ArgumentParser(
        f"fpn-det {name}",
        usage=f"fpn-det {name} {command.usage} [key=value ...]",
        description=command.summary,
        epilog="\n\n".join([*sections, "Each key=value overrides one setting. All keys are listed in docs/keys.md."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    if "--multirun" in command.usage:
        parser.add_argument(
            "-m",
            "--multirun",
            action="store_true",
            help="train once for each combination of values, given as key=a,b,c",
        )
    return parser


def _columns(rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:<{width}}  {text}" for name, text in rows.items())
