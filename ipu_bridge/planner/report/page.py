"""A report as one self-contained web page."""

from __future__ import annotations

from pathlib import Path

from ipu_bridge.planner.report import text
from ipu_bridge.planner.report.data import ReportData


def render(report: ReportData) -> str:
    import jinja2  # only this page needs it

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(bytes=text.in_bytes, rounded=text.rounded)
    return environment.get_template("page.html").render(report=report, text=text)
