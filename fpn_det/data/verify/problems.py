"""Problems with a data set. They are collected, so that one pass reports them all."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from fpn_det.progress import printable

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
LONGEST_LINE = 2000


@dataclass(frozen=True)
class Problem:
    kind: str  # a fixed name to group by, such as "missing_image"
    severity: Severity  # an error stops training and evaluation
    split: str | None
    file: str
    record: str  # where in the file, or "" for all of it
    what: str
    action: str  # how it is handled, or how to fix it

    @property
    def place(self) -> str:
        return ", ".join(part for part in (self.file, self.record) if part)


@dataclass(frozen=True)
class Findings:
    """A list of problems that is being filled, and the split that new ones belong to."""

    problems: list[Problem] = field(default_factory=list)
    split: str | None = None

    def within(self, split: str | None) -> "Findings":
        return Findings(self.problems, split)

    def add(self, severity: Severity, kind: str, file: object, what: str, action: str, record: str = "") -> None:
        self.problems.append(Problem(kind, severity, self.split, str(file), record, what, action))


def describe_problems(problems: Iterable[Problem], examples: int | None = None) -> str:
    """Plain text, the most severe first, with at most `examples` lines for each kind."""
    groups = defaultdict(list)
    for problem in sorted(problems, key=lambda problem: SEVERITIES.index(problem.severity)):
        groups[problem.severity, problem.kind, problem.action].append(problem)
    lines = []
    for (severity, kind, action), group in groups.items():
        lines.append(f"{severity}: {kind.replace('_', ' ')} ({len(group):,}). {action}")
        shown = group[:examples]
        lines += [f"  {problem.place}: {problem.what}" for problem in shown]
        if len(shown) < len(group):
            lines.append(f"  and {len(group) - len(shown):,} more; the check command writes them all to check.json")
    return "\n".join(printable(line[:LONGEST_LINE]) for line in lines)
