"""What the planner chose, and what would make a model fit, in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ipu_bridge.planner.proportions import POPLARS_DEFAULT
from ipu_bridge.planner.report.data import ROWS, Remedy, ReportData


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
    """Only what was tried on this model."""
    if fitting := [remedy for remedy in report.remedies if remedy.fits]:
        ways = (_described(remedy) + _ipus_taken(remedy) for remedy in fitting)
        return f"Planned again, it is estimated to fit with: {'; or '.join(ways)}."
    if not report.remedies:
        return _obstacle(report)
    tried = (
        f"{_described(remedy)} ({remedy.peak_tile_bytes / report.tile_bytes:.0%} of a tile)"
        for remedy in report.remedies
    )
    return f"Nothing that was tried fits: {'; '.join(tried)}. {_obstacle(report)}"


def _described(remedy: Remedy) -> str:
    keywords = as_keywords({k: v for k, v in remedy.arguments.items() if k != ROWS})
    if ROWS not in remedy.arguments:
        return keywords
    return " and ".join(filter(None, [keywords, f"a batch of {remedy.arguments[ROWS]}"]))


def _ipus_taken(remedy: Remedy) -> str:
    if "num_ipus" in remedy.arguments:
        return ""
    return f" (on {remedy.num_ipus} {'IPUs' if remedy.num_ipus > 1 else 'IPU'})"


def _obstacle(report: ReportData) -> str:
    index, ipu = max(enumerate(report.ipus), key=lambda pair: pair[1].peak_tile_bytes)
    parts = {
        "weights": ipu.weight_bytes,
        "optimizer state": ipu.optimizer_bytes,
        "state": ipu.state_bytes,
        "code": ipu.code_bytes,
        "activations": ipu.activation_bytes + ipu.stash_bytes,
        "temporaries": ipu.temporary_bytes,
    }
    part = max(parts, key=parts.__getitem__)
    layers = (layer for layer in report.layers if layer.ipu == index)
    fullest = max(layers, key=lambda layer: layer.tile_bytes, default=None)
    where = f", which is fullest at {fullest.name!r}" if fullest else ""
    share = parts[part] / max(ipu.memory_bytes, 1)
    return f"In the way: {part}, {share:.0%} of the need of IPU {index}{where}."
