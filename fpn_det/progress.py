"""The terminal: messages and progress bars on stderr, results on stdout. Users' text is never read as markup."""

import logging
import os
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

console = Console(stderr=True, markup=False, emoji=False, highlight=False)


def is_first_process() -> bool:
    """Whether this is the first process. It reads torchrun's environment, so it works before torch is imported."""
    return os.environ.get("RANK", "0") == "0"


def show(result: RenderableType) -> None:
    """Print a result to stdout, once however many processes run."""
    if is_first_process():
        Console(markup=False, emoji=False, highlight=False).print(result, soft_wrap=isinstance(result, str))


def printable(text: str) -> str:
    """Make text safe to print, so that control characters from a user's file cannot act on the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


class _Count(MofNCompleteColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.percentage:.0f}%") if task.total == 1 else super().render(task)


class _Note(TextColumn):
    def render(self, task: Task) -> Text:
        return Text(task.fields.get("note", ""))


def progress_bar() -> Progress:
    """A display of bars, each followed by its task's `note` field. It draws only on the first process's terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        _Count(),
        TimeRemainingColumn(),
        _Note(""),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,  # long enough to span slow steps and an evaluation
        redirect_stdout=False,
        disable=not (console.is_terminal and is_first_process()),
    )


def track[Item](iterable: Iterable[Item], description: str, total: float | None = None) -> Iterator[Item]:
    """Iterate under a progress bar with the time left."""
    with progress_bar() as bar:
        yield from bar.track(iterable, total=total, description=description)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_process() or record.levelno >= logging.ERROR:
            style = "red" if record.levelno >= logging.ERROR else "yellow" if record.levelno > logging.INFO else None
            console.print(self.format(record), style=style, soft_wrap=True)


def show_messages() -> None:
    """Send the package's log to the terminal, unless the calling program has set up logging of its own."""
    logger = logging.getLogger("fpn_det")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_ConsoleHandler())
        logger.propagate = False  # some libraries add a root handler later, which would print each line again
