"""Render self-contained HTML pages: no scripts, embedded pictures, and users' text escaped."""

import base64
import shlex
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from fpn_det.evaluation.summary import figure


def render(template: str, **values: Any) -> str:
    """`template` is a path within the package. It extends reports/base.html."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "figure": figure,
        "shell": shlex.join,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    return pages
