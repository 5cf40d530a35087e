"""What the planner estimates: its data, as text, and as a web page."""

from __future__ import annotations

from ipu_bridge.base.files import StrPath, written_atomically
from ipu_bridge.errors import printable
from ipu_bridge.planner.report import page, text
from ipu_bridge.planner.report.data import (
    HostLayer,
    IpuEstimate,
    LayerEstimate,
    ReportData,
    TensorEstimate,
)

__all__ = ["HostLayer", "IpuEstimate", "LayerEstimate", "Report", "TensorEstimate"]


class Report(ReportData):
    """Estimates of a model's memory and time, which print as a summary.

    Every figure is for one replica, unless it says otherwise. `errors` says how far such
    estimates were from published measurements.
    """

    def to_html(self, path: StrPath) -> None:
        with written_atomically(path) as file:
            file.write(page.render(self).encode())

    def __repr__(self) -> str:
        return printable(text.summary(self), keep_lines=True)
