"""docs/tutorial.ipynb, from docs/tutorial.md."""

import json
import re
from collections.abc import Iterator
from typing import Any

RUNNABLE = re.compile(r"^```(sh|python)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def render(tutorial: str) -> str:
    cells = [cell | {"id": f"cell-{number}", "metadata": {}} for number, cell in enumerate(_cells(tutorial))]
    notebook = {"cells": cells, "metadata": {"kernelspec": KERNEL}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def _cells(tutorial: str) -> Iterator[dict[str, Any]]:
    start = 0
    for block in RUNNABLE.finditer(tutorial):
        yield {"cell_type": "markdown", "source": _lines(tutorial[start : block.start()])}
        language, text = block.groups()
        source = [f"!{line}" if language == "sh" else line for line in _lines(text)]
        yield {"cell_type": "code", "source": source, "execution_count": None, "outputs": []}
        start = block.end()
    yield {"cell_type": "markdown", "source": _lines(tutorial[start:])}


def _lines(text: str) -> list[str]:
    return text.strip().splitlines(keepends=True)
