"""The files in docs/ that are generated. `make keys` writes them."""

from pathlib import Path

from . import api, commands, keys, notebook

DOCS = Path(__file__).parents[2] / "docs"


def generated() -> dict[str, str]:
    """Each file's name, and the text that it should have."""
    return {
        "api.md": api.render(),
        "commands.md": commands.render(),
        "keys.md": keys.render(),
        "tutorial.ipynb": notebook.render((DOCS / "tutorial.md").read_text(encoding="utf-8")),
    }
