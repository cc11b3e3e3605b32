"""The `check` command: examine the data, print the findings, and write `check.json` and `report.html`."""

import json
from pathlib import Path

from fpn_det.check.page import render_page
from fpn_det.check.report import Report, examine
from fpn_det.files import atomic_write
from fpn_det.progress import show
from fpn_det.schema import Settings


def run_check(settings: Settings, arguments: list[str], output: Path) -> Report:
    report = examine(settings, arguments)
    try:
        for name, text in ("check.json", json.dumps(report.as_json(), indent=1)), ("report.html", render_page(report)):
            with atomic_write(output / name) as file:
                file.write(text.encode(errors="backslashreplace"))  # a file's name need not be valid Unicode
    finally:  # a folder that cannot be written must not hide the findings, nor a closed pipe cost the files
        show(report.as_text())
    show(f"\nThe page: {output / 'report.html'}\nEvery problem: {output / 'check.json'}")
    return report
