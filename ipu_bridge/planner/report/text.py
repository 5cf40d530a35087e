"""A report in words and tables."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal

from ipu_bridge.planner.report import advice
from ipu_bridge.planner.report.data import HostLayer, IpuEstimate, ReportData
from ipu_bridge.planner.transfers import MAX_STREAM_BYTES

MEMORY_PARTS = {
    "Weights": "weight_bytes",
    "State": "state_bytes",
    "Optimizer": "optimizer_bytes",
    "Stashes": "stash_bytes",
    "Code": "code_bytes",
    "Activations": "activation_bytes",
    "Temporaries": "temporary_bytes",
}
_SLOWEST_SHOWN = 10
_REASONS_SHOWN = 8
_UNITS = {"GB": 10**9, "MB": 10**6, "kB": 10**3}
_MODELS = {
    "convolutional": "convolutional models",
    "transformer": "transformers",
    "recurrent": "recurrent models",
    "other": "models of this kind",
}


def rounded(number: float) -> str:
    """Three significant digits, without an exponent."""
    return format(Decimal(f"{number:.3g}"), ",f")


def in_bytes(size: float) -> str:
    unit, scale = next(((u, s) for u, s in _UNITS.items() if size >= s), ("B", 1))
    return f"{rounded(size / scale)} {unit}"


def verdict(report: ReportData) -> str:
    ipus = f"{report.num_ipus} {report.target} {'IPUs' if report.num_ipus > 1 else 'IPU'}"
    if report.replicas > 1:
        ipus += f" in each of {report.replicas} replicas"
    if report.borderline:
        ipus += " (borderline)"
    return f"Estimated {'to fit' if report.fits else 'not to fit'} on {ipus}"


def figures(report: ReportData) -> dict[str, str]:
    share = report.peak_tile_bytes / report.tile_bytes
    transfer = f"{rounded(report.host_s * 1e3)} ms"
    if report.transfer_bytes is not None:
        overlapped = f", overlapped on {report.io_tiles} I/O tiles" if report.io_tiles else ""
        transfer += f" ({in_bytes(report.transfer_bytes)}{overlapped})"
    return {
        "Memory": in_bytes(report.memory_bytes),
        "Fullest tile": f"{in_bytes(report.peak_tile_bytes)} ({share:.0%})",
        "Cycles per micro-batch": rounded(report.cycles),
        f"Step of {report.samples_per_step:,}": f"{rounded(report.latency_s * 1e3)} ms",
        "Host transfer in it": transfer,
        "Samples per second": rounded(report.throughput),
        "Likely range": " to ".join(map(rounded, report.throughput_range)),
    }


def accuracy(report: ReportData) -> str:
    opening = "All figures are estimates; nothing was compiled by Poplar."
    if report.model_kind is None:
        return f"{opening} This one was saved without its kind of model, so its range is wide."
    errors, group = report.errors, report.error_group
    models = f"{'training' if report.is_training else 'running'} {_MODELS[report.model_kind]}"
    if records := errors.get(f"{group}_records"):
        families = errors[f"{group}_families"]
        speed = (
            f"On {records:.0f} published measurements of {models} ({families:.0f} "
            f"{'family' if families == 1 else 'families'}), samples per second were off by "
            f"{errors[f'{group}_median']:.0%} at the median, and by "
            f"{errors[f'{group}_p90']:.0%} at the 90th percentile."
        )
    else:
        speed = f"No published measurement of {models} checks the speed, so its range is wide."
    nearness = "borderline" if report.borderline else "clear"
    return (
        f"{opening} {speed} Of {errors[f'{nearness}_records']:.0f} {nearness} verdicts on fit, "
        f"{errors[f'{nearness}_right']:.0%} were right."
    )


def warning(report: ReportData) -> str:
    tensors = ", ".join(
        f"{t.name!r} ({t.kind}, {in_bytes(t.size)})" for t in report.largest_tensors
    )
    return (
        f"{verdict(report)}: a tile would need {in_bytes(report.peak_tile_bytes)} of "
        f"{in_bytes(report.tile_bytes)}. The largest tensors are {tensors}. "
        f"{advice.what_helps(report)}"
    ).rstrip()


def stream_warning(report: ReportData) -> str:
    """The inputs and outputs that are too large to transfer; or nothing."""
    if not report.large_streams:
        return ""
    streams = ", ".join(f"{t.kind} {t.name!r} ({in_bytes(t.size)})" for t in report.large_streams)
    return (
        f"Too large to transfer: {streams}. Poplar takes at most {MAX_STREAM_BYTES // 2**20} MiB "
        "in one stream for each micro-batch. Use a smaller batch with more batches_per_step, "
        'precision="fp16", or outputs= to return less.'
    )


def host_work(report: ReportData) -> str:
    """What runs on the host and why, in a few sentences; or nothing."""
    by_reason: dict[str, list[HostLayer]] = {}
    for layer in report.on_host:
        by_reason.setdefault(layer.reason, []).append(layer)
    if not by_reason:
        return ""
    lines = [f"{len(report.on_host):,} layer(s) run on the host, and their time is not estimated:"]
    for reason, (first, *others) in list(by_reason.items())[:_REASONS_SHOWN]:
        more = f" and {len(others):,} more" if others else ""
        lines.append(f"  {_printable(first.op_type)} {first.name!r}{more}: {_printable(reason)}.")
    if len(by_reason) > _REASONS_SHOWN:
        lines.append("  The report's on_host lists the rest.")
    if not report.device_segments:
        lines.append("Nothing is left for the device.")
    elif report.device_segments > 1:
        lines.append(
            f"The device's part is {report.device_segments} graphs. IPUs load each in turn at "
            "every call, which is slow and is not estimated either."
        )
    return "\n".join(lines)


def memory_parts(report: ReportData) -> dict[str, str]:
    return {
        title: key
        for title, key in MEMORY_PARTS.items()
        if any(getattr(ipu, key) for ipu in report.ipus)
    }


def summary(report: ReportData) -> str:
    parts = memory_parts(report)

    def ipu_row(index: int, ipu: IpuEstimate) -> list[str]:
        sizes = (in_bytes(getattr(ipu, key)) for key in parts.values())
        return [
            str(index),
            *sizes,
            f"{ipu.peak_tile_bytes / report.tile_bytes:.0%}",
            rounded(ipu.cycles),
        ]

    slowest = sorted(report.layers, key=lambda layer: -layer.cycles)[:_SLOWEST_SHOWN]
    layers = [
        [
            _printable(x.name) + (" (backward)" if x.phase == "backward" else ""),
            _printable(x.op_type),
            str(x.ipu),
            *map(rounded, (x.compute_cycles, x.exchange_cycles, x.sync_cycles)),
        ]
        for x in slowest
    ]
    pipelined = ", pipelined" if report.pipelined else ""
    sections = [
        f"{verdict(report)}{pipelined}." if report.fits else warning(report),
        table([list(item) for item in figures(report).items()]),
        table(
            [
                ["IPU", *parts, "Fullest tile", "Cycles"],
                *map(ipu_row, range(report.num_ipus), report.ipus),
            ]
        ),
        table([["Slowest layers", "Type", "IPU", "Compute", "Exchange", "Sync"], *layers]),
        advice.choices(report),
        stream_warning(report),
        host_work(report),
        accuracy(report),
    ]
    return "\n\n".join(filter(None, sections))


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def table(rows: Sequence[Sequence[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows
    )
