"""The figures of a report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from ipu_bridge.planner.constants import measured_errors

BORDERLINE = 0.15  # of the limit: a verdict this near to it can go either way
_Data = TypeVar("_Data", bound="ReportData")


class LayerEstimate(NamedTuple):
    name: str
    op_type: str
    phase: str  # "forward" or "backward"
    ipu: int
    compute_cycles: int
    exchange_cycles: int
    sync_cycles: int
    weight_bytes: int
    tile_bytes: int  # of the fullest tile, while the layer runs

    @property
    def cycles(self) -> int:
        return self.compute_cycles + self.exchange_cycles + self.sync_cycles


class IpuEstimate(NamedTuple):
    cycles: int
    weight_bytes: int
    optimizer_bytes: int  # gradient accumulators and optimizer state
    stash_bytes: int  # checkpoints, and activations of other micro-batches in the pipeline
    code_bytes: int
    activation_bytes: int
    temporary_bytes: int  # exchange buffers and partial sums, beyond what fits in the arena's gaps
    memory_bytes: int
    peak_tile_bytes: int
    tile_bytes_with_gaps: int  # as Poplar reports it: products start above the code region
    state_bytes: int = 0  # tensors that stay on the device from one call to the next
    memory_proportion: float | None = None  # for its products; older files lack it


class TensorEstimate(NamedTuple):
    name: str
    kind: str
    size: int
    ipu: int


class HostLayer(NamedTuple):
    name: str
    op_type: str
    reason: str


ROWS = "rows"  # among a remedy's arguments, the first dimension of the inputs


class Remedy(NamedTuple):
    """Other arguments, with which a model that does not fit was planned again."""

    arguments: Mapping[str, Any]
    fits: bool
    num_ipus: int
    peak_tile_bytes: int


_ROWS: dict[str, Any] = {
    "ipus": IpuEstimate,
    "layers": LayerEstimate,
    "largest_tensors": TensorEstimate,
    "large_streams": TensorEstimate,
    "on_host": HostLayer,
    "remedies": Remedy,
}
_TOTALS = (
    "fits",
    "borderline",
    "num_ipus",
    "memory_bytes",
    "peak_tile_bytes",
    "latency_s",
    "throughput",
    "throughput_range",
)


@dataclass(frozen=True, repr=False)
class ReportData:
    """The estimates for one replica, and the totals that follow from them."""

    target: str
    tile_bytes: int  # the limit
    replicas: int
    pipelined: bool
    is_training: bool
    samples_per_step: int
    cycles: int  # of one micro-batch, through all stages
    device_s: float  # of one step
    host_s: float
    ipus: tuple[IpuEstimate, ...]
    layers: tuple[LayerEstimate, ...]
    largest_tensors: tuple[TensorEstimate, ...]
    errors: Mapping[str, float]
    transfer_bytes: int | None = None  # to and from the host in one step; older files lack it
    on_host: tuple[HostLayer, ...] = ()  # their time is in none of the figures
    device_segments: int = 1  # with more, the IPUs load each in turn at every call
    # In training that does not fit: the fullest tile's need with the optimizer state off the chip.
    offloaded_tile_bytes: int | None = None
    io_tiles: int = 0  # with any, transfers overlap compute, and `host_s` is what does not
    large_streams: tuple[TensorEstimate, ...] = ()  # inputs and outputs above Poplar's limit
    remedies: tuple[Remedy, ...] = ()  # all that were tried
    # The arguments that repeat what `optimize` chose.
    chosen: Mapping[str, Any] = field(default_factory=dict)
    model_kind: str | None = None  # one of `model_kinds.KINDS`; older files lack it

    @property
    def fits(self) -> bool:
        return self.peak_tile_bytes <= self.tile_bytes

    @property
    def borderline(self) -> bool:
        """Whether the fullest tile is so near the limit, on either side, that `fits` is unsure."""
        return abs(self.peak_tile_bytes / self.tile_bytes - 1) <= BORDERLINE

    @property
    def num_ipus(self) -> int:
        return len(self.ipus)

    @property
    def memory_bytes(self) -> int:
        return sum(ipu.memory_bytes for ipu in self.ipus)

    @property
    def peak_tile_bytes(self) -> int:
        return max(ipu.peak_tile_bytes for ipu in self.ipus)

    @property
    def latency_s(self) -> float:
        """The seconds that one step takes, transfers included."""
        return self.device_s + self.host_s

    @property
    def throughput(self) -> float:
        """Samples per second over all replicas. A sample is a row of the first input."""
        return self.samples_per_step / self.latency_s

    @property
    def error_group(self) -> str:
        """The start of the keys in `errors` that are about models like this one."""
        return ("training_" if self.is_training else "") + (self.model_kind or "other")

    @property
    def throughput_range(self) -> tuple[float, float]:
        """The lowest and the highest throughput to expect, from the errors on models like this."""
        errors = {**measured_errors(), **self.errors}  # an older file has no ranges of its own
        low, high = (errors[f"{self.error_group}_{end}"] for end in ("low", "high"))
        return self.throughput * low, self.throughput * high

    def to_json(self) -> dict[str, Any]:
        found = {name: getattr(self, name) for name in (*_TOTALS, *(f.name for f in fields(self)))}
        rows = {name: [row._asdict() for row in found[name]] for name in _ROWS}
        for row, layer in zip(rows["layers"], self.layers, strict=True):
            row["cycles"] = layer.cycles
        found["throughput_range"] = list(self.throughput_range)
        return {"estimate": True, **found, **rows}

    @classmethod
    def from_json(cls: type[_Data], data: Mapping[str, Any]) -> _Data:
        rows: dict[str, Any] = {
            name: tuple(
                kind(**{k: row[k] for k in kind._fields if k in row}) for row in data.get(name, ())
            )
            for name, kind in _ROWS.items()
        }
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data} | rows)
