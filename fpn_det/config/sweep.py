"""`--multirun`: overrides with several values become one list of overrides for each run."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from fpn_det.config.settings import refuse_repeated_data
from fpn_det.errors import UserError

MAX_RUNS = 1000
_TOKEN = re.compile(r"""(?<![^,\[{: ])(?:'[^']*'|"[^"]*")|.""", re.DOTALL)  # quotes count only where a value starts


@dataclass(frozen=True)
class Variant:
    overrides: list[str]
    swept: dict[str, str]  # this run's value of each key that has several

    @property
    def folder(self) -> str:
        """The run's folder, named by its values and not its position, so that a sweep can be extended and run again."""
        name = ",".join(f"{key}={value}" for key, value in sorted(self.swept.items())) or "run"
        safe = re.sub(r"[^\w=,.+\[\]-]", "_", name)[:60]
        return safe if safe == name else f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def expand(overrides: Sequence[str]) -> list[Variant]:
    """Every combination of the values. The last key changes fastest."""
    refuse_repeated_data(overrides)
    parts = [text.partition("=") for text in overrides]
    axes = {key: _values(value) for key, equals, value in parts if equals}
    if math.prod(map(len, axes.values())) > MAX_RUNS:
        raise UserError(f"this sweep has more than {MAX_RUNS} runs. Give fewer values")
    malformed = [key for key, equals, _ in parts if not equals]  # kept, to be refused like any other
    variants = []
    for values in itertools.product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        swept = {key: value for key, value in chosen.items() if len(axes[key]) > 1}
        variants.append(Variant([*malformed, *(f"{key}={value}" for key, value in chosen.items())], swept))
    return variants


def _values(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes. Hydra evaluates `range(...)` and `choice(...)`."""
    if re.fullmatch(r"(range|choice)\(.*\)", text):
        try:
            sweep = OverridesParser.create().parse_override(f"key={text}").sweep_string_iterator()
            values = list(itertools.islice(sweep, MAX_RUNS + 1))
        except HydraException:
            values = []
        if not values:
            raise UserError(f"`{text}` gives no values. Write it like range(0,3), or list them: 0,1,2")
        return values
    values = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in "[{") - (token in "]}")
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return list(dict.fromkeys(values))
