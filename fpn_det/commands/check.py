"""The `check` command: examine the data, print the findings, and write `check.json` and `report.html`."""

import json
from pathlib import Path

from fpn_det.config.settings import real_paths
from fpn_det.data_check.report import Report, examine
from fpn_det.outputs import Job, claim_output
from fpn_det.progress import show
from fpn_det.reports.check_page import render_page
from fpn_det.schema import Settings


def run_check(settings: Settings, arguments: list[str], default: Path) -> Report:
    labels = settings.data.root or settings.data.train.annotations
    job = Job("check", ", ".join(real_paths(labels)) or "generated data", ["check.json", "report.html"])
    report = examine(settings, arguments)
    try:
        with claim_output(job, settings.output, default) as folder:
            for name, text in zip(
                job.names, (json.dumps(report.as_json(), indent=1), render_page(report)), strict=True
            ):
                folder.write(name, text.encode(errors="backslashreplace"))  # a file's name need not be valid Unicode
    finally:  # a folder that cannot be written must not hide the findings, nor a closed pipe cost the files
        show(report.as_text())
    show(f"\nReport: {folder.path / 'report.html'}\nAll problems: {folder.path / 'check.json'}")
    return report
