"""The time and memory that streaming to and from the host takes, with or without I/O tiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from ipu_bridge.planner.constants import Constants
from ipu_bridge.planner.kernels import nbytes
from ipu_bridge.planner.targets import EXCHANGE_BYTES_PER_CYCLE, Target

MAX_STREAM_BYTES = 128 * 2**20  # of one stream's buffer, by the reference of poplar::DataStream


class Streams(NamedTuple):
    """The bytes that cross the host's link for one micro-batch of one replica."""

    input_bytes: int
    output_bytes: int

    @classmethod
    def of(
        cls, graph: ir.Graph, state: Mapping[ir.Value, ir.Value], returned_bytes: int = 0
    ) -> Streams:
        """`state` stays on the device. `returned_bytes` leave it besides the graph's outputs."""
        inputs = (value for value in graph.inputs if value not in state)
        outputs = (Counter(graph.outputs) - Counter(state.values())).elements()
        return cls(sum(map(nbytes, inputs)), sum(map(nbytes, outputs)) + returned_bytes)

    @property
    def total_bytes(self) -> int:
        return self.input_bytes + self.output_bytes


def compute_target(target: Target, io_tiles: int) -> Target:
    """The tiles that are left to compute."""
    return target._replace(tiles=target.tiles - io_tiles)


def host_seconds(
    streams: Streams,
    micro_batches: int,
    device_s: float,
    target: Target,
    constants: Constants,
    io_tiles: int = 0,
) -> float:
    """What the host adds to a step whose `micro_batches` compute for `device_s` in all.

    I/O tiles stream one micro-batch while another computes. The first load and the last store
    have nothing to hide behind, and the copies between the two kinds of tile stop both.
    """
    on_link = streams.total_bytes / target.host_bytes_per_second
    if not io_tiles:
        return constants.call_seconds + micro_batches * on_link
    copy_cycles = streams.total_bytes / (io_tiles * EXCHANGE_BYTES_PER_CYCLE) + 2 * constants.phase
    waiting = max(0.0, on_link - device_s / micro_batches)
    exposed = on_link + (micro_batches - 1) * waiting
    return constants.call_seconds + exposed + micro_batches * copy_cycles / target.hertz
