"""Choose how a planned graph streams: its I/O tiles, its buffers, and where results are ordered."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from ipu_bridge.base.options import Options
from ipu_bridge.base.popart_options import usable_io_tiles
from ipu_bridge.dialect.loops import bodies_in
from ipu_bridge.planner.constants import fitted_constants
from ipu_bridge.planner.kernels import nbytes
from ipu_bridge.planner.report import Report, TensorEstimate
from ipu_bridge.planner.targets import TARGETS
from ipu_bridge.planner.transfers import MAX_STREAM_BYTES, Streams, compute_target, host_seconds

_IO_TILE_COUNTS = (32, 64, 96, 128)  # the range that PopRT's benchmarks use
_MIN_MICRO_BATCHES = 3  # one loads, one computes and one is stored
_IO_TILE_SHARE = 0.25  # for one micro-batch: it is buffered twice, beside the exchange's code
_LEAST_GAIN = 0.02  # of a step's time; less is not worth the longer compile


class Streaming(NamedTuple):
    """The choices, and the estimates with them."""

    report: Report
    buffering_depth: int = 1
    fast_streams: bool = False


def choose_streaming(
    graph: ir.Graph, state: Mapping[ir.Value, ir.Value], options: Options, report: Report
) -> Streaming:
    """`report` is the plan's own, in which transfers and compute take turns."""
    tensors = _streamed_tensors(graph, state, report.num_ipus)
    report = replace(report, large_streams=tuple(t for t in tensors if t.size > MAX_STREAM_BYTES))
    if report.is_training:
        return Streaming(report)
    has_room = all(2 * tensor.size <= MAX_STREAM_BYTES for tensor in tensors)
    depth = 2 if options.batches_per_step > 1 and has_room else 1
    streams = Streams.of(graph, state)
    may_overlap = not state and _can_overlap(graph, options, report)
    if may_overlap and (overlapped := _best_overlap(streams, options, report)):
        return Streaming(overlapped, depth, fast_streams=True)
    if not options.popart_options.get("rearrangeAnchorsOnHost"):
        ordered = _with_ordered_results(report, streams.output_bytes)
        if ordered.fits:
            return Streaming(ordered, depth, fast_streams=True)
    return Streaming(report, depth)


def _streamed_tensors(
    graph: ir.Graph, state: Mapping[ir.Value, ir.Value], ipus: int
) -> list[TensorEstimate]:
    inputs = [(value, "input", 0) for value in graph.inputs if value not in state]
    outputs = [(v, "output", ipus - 1) for v in graph.outputs[: len(graph.outputs) - len(state)]]
    return [TensorEstimate(v.name or "", kind, nbytes(v), ipu) for v, kind, ipu in inputs + outputs]


def _can_overlap(graph: ir.Graph, options: Options, report: Report) -> bool:
    """PopART's preparation fails for an overlapped graph with a Loop, and for many sharded ones."""
    return (
        options.batches_per_step >= _MIN_MICRO_BATCHES
        and report.num_ipus == 1
        and not any(map(bodies_in, graph))
    )


def _best_overlap(streams: Streams, options: Options, serial: Report) -> Report | None:
    """The fastest estimate with I/O tiles that fits, if it gains enough."""
    target = TARGETS[options.target]
    counts = {usable_io_tiles(options.popart_options, count) for count in _IO_TILE_COUNTS}
    room = target.tile_bytes * _IO_TILE_SHARE
    estimates = (
        with_io_tiles(serial, streams, options.batches_per_step, count)
        for count in sorted(counts)
        if 0 < count < target.tiles and streams.total_bytes <= count * room
    )
    best = min((e for e in estimates if e.fits), key=lambda e: e.latency_s, default=None)
    return best if best and best.latency_s < serial.latency_s * (1 - _LEAST_GAIN) else None


def with_io_tiles(serial: Report, streams: Streams, micro_batches: int, io_tiles: int) -> Report:
    """The other tiles take over the I/O tiles' share of the work and of the memory.

    PopART writes the graph three times and outlines only its larger operators again, so the code
    is counted twice.
    """
    target, (ipu,) = TARGETS[serial.target], serial.ipus
    tiles = compute_target(target, io_tiles).tiles
    growth = target.tiles / tiles

    def on_tile(size: int) -> int:
        return math.ceil(size * growth + ipu.code_bytes / tiles)

    grown = ipu._replace(
        cycles=round(ipu.cycles * growth),
        code_bytes=2 * ipu.code_bytes,
        memory_bytes=ipu.memory_bytes + ipu.code_bytes + 2 * streams.total_bytes,
        activation_bytes=ipu.activation_bytes + 2 * streams.total_bytes,
        peak_tile_bytes=on_tile(ipu.peak_tile_bytes),
        tile_bytes_with_gaps=max(ipu.tile_bytes_with_gaps, on_tile(ipu.peak_tile_bytes)),
    )
    layers = (
        layer._replace(
            compute_cycles=round(layer.compute_cycles * growth),
            exchange_cycles=round(layer.exchange_cycles * growth),
            sync_cycles=round(layer.sync_cycles * growth),
            tile_bytes=on_tile(layer.tile_bytes),
        )
        for layer in serial.layers
    )
    device_s = serial.device_s * growth
    return replace(
        serial,
        io_tiles=io_tiles,
        cycles=grown.cycles,
        device_s=device_s,
        host_s=host_seconds(streams, micro_batches, device_s, target, fitted_constants(), io_tiles),
        ipus=(grown,),
        layers=tuple(layers),
    )


def _with_ordered_results(report: Report, output_bytes: int) -> Report:
    """The last IPU copies the results into the host's order, after its last layer."""
    *others, ipu = report.ipus
    at_end = report.layers[-1].tile_bytes if report.layers else ipu.peak_tile_bytes
    peak = at_end + math.ceil(output_bytes / TARGETS[report.target].tiles)
    grown = ipu._replace(
        peak_tile_bytes=max(ipu.peak_tile_bytes, peak),
        tile_bytes_with_gaps=max(ipu.tile_bytes_with_gaps, peak),
    )
    return replace(report, ipus=(*others, grown))
