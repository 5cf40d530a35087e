"""What the planner chose, and what would make a model fit, in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ipu_bridge.planner.proportions import POPLARS_DEFAULT
from ipu_bridge.planner.report.data import ReportData


def as_keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items()).replace("'", '"')


def choices(report: ReportData) -> str:
    """What the planner chose, where that is not the usual; or nothing."""
    lines, shares = [], [ipu.memory_proportion for ipu in report.ipus]
    if report.chosen:
        lines.append(f"These arguments repeat what optimize chose: {as_keywords(report.chosen)}.")
    if set(shares) - {None, POPLARS_DEFAULT}:
        shown = shares if len(set(shares)) > 1 else shares[0]
        lines.append(f"Products are planned with available_memory_proportion={shown}.")
    return "\n".join(lines)


def what_helps(report: ReportData) -> str:
    return f"What would help: {'; '.join(advice(report))}."


def advice(report: ReportData) -> list[str]:
    """What would help, judged from what fills the fullest IPU."""
    ipu = max(report.ipus, key=lambda ipu: ipu.peak_tile_bytes)
    ways = [
        (ipu.weight_bytes + ipu.optimizer_bytes + ipu.code_bytes, "more IPUs (num_ipus)"),
        (ipu.activation_bytes + ipu.stash_bytes + ipu.state_bytes, "a smaller batch"),
        (ipu.temporary_bytes, "a lower available_memory_proportion"),
        (ipu.memory_bytes / 3, 'precision="fp16", if it is not in use'),
    ]
    if report.is_training:
        ways.append((ipu.activation_bytes, "recompute=True, if it is not in use"))
    offloading, would_fit = "offload_optimizer_state=True", []
    if (need := report.offloaded_tile_bytes) is not None:
        if need <= report.tile_bytes:
            would_fit.append(f"{offloading}, with which it is estimated to fit")
        else:
            ways.append((ipu.memory_bytes * (1 - need / ipu.peak_tile_bytes), offloading))
    helpful = [way for size, way in sorted(ways, reverse=True) if size > ipu.memory_bytes / 10]
    return would_fit + helpful
