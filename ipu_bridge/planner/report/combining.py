"""One report for a model that runs as several segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ipu_bridge.planner.report import HostLayer, Report


def combined(reports: Sequence[Report], on_host: tuple[HostLayer, ...]) -> Report:
    """Segments take turns on the IPUs, so their times add up, and the fullest decides the fit."""
    fullest = max(reports, key=lambda report: report.peak_tile_bytes)
    return replace(
        fullest,
        samples_per_step=reports[0].samples_per_step,
        cycles=sum(report.cycles for report in reports),
        device_s=sum(report.device_s for report in reports),
        host_s=sum(report.host_s for report in reports),
        transfer_bytes=sum(report.transfer_bytes or 0 for report in reports),
        layers=tuple(layer for report in reports for layer in report.layers),
        io_tiles=max(report.io_tiles for report in reports),
        large_streams=tuple(stream for report in reports for stream in report.large_streams),
        model_kind=max(reports, key=lambda report: report.device_s).model_kind,
        on_host=on_host,
        device_segments=sum(bool(report.transfer_bytes) for report in reports),
    )
