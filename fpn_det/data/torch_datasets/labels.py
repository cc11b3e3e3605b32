"""What the numbers in a data set's `labels` stand for."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral

from fpn_det.data.read.draft import clean_name
from fpn_det.errors import UserError

ClassNames = Sequence[str] | Mapping[int, str]

BACKGROUND = ("background", "bg")  # with or without underscores


@dataclass(frozen=True)
class LabelNames:
    names: dict[int, str]
    assumes_zero: bool  # they came as a list, so it is only an assumption that labels start at 0

    @staticmethod
    def of(classes: ClassNames | None) -> "LabelNames":
        """Read `classes`. A list counts from 0, and may begin with the background, as in torchvision."""
        numbered: dict[int, str] = {}
        if isinstance(classes, Mapping):
            numbered = dict(classes)
        elif isinstance(classes, Collection) and not isinstance(classes, str | Set):  # a set has no order
            numbered = dict(enumerate(classes))
        is_valid = all(isinstance(n, Integral) and isinstance(name, str) and name for n, name in numbered.items())
        names = {int(number): clean_name(numbered[number]) for number in sorted(numbered)} if is_valid else {}
        if names.get(0, "").strip("_").lower() in BACKGROUND:
            del names[0]
        if not names:
            raise UserError(
                "Give the class names in the order of their labels, as classes=['cat', 'dog'], "
                "or as a mapping from label to name, as classes={1: 'cat', 2: 'dog'}."
            )
        return LabelNames(names, 0 in names and not isinstance(classes, Mapping))

    def require_zero(self, found: Collection[int]) -> None:
        """Check that label 0 occurs. Labels from 1 also fit a list if the last class is absent, but get wrong names."""
        if self.assumes_zero and found and 0 not in found:
            first = self.names[0]
            raise UserError(
                f"No object has the label 0, which stands for {first!r}. Say where the labels start: "
                f"classes={{1: {first!r}, ...}} if they count from 1, or classes={{0: {first!r}, ...}} if from 0."
            )
