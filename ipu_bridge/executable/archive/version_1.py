"""The reader of format version 1: one graph of one shape.

It is frozen. It names every field that it reads, so a change to today's types cannot change which
files open. When those types gain a field, give it here the value that such a file implies.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ipu_bridge.base.popart_options import stored
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.executable.archive.container import Container
from ipu_bridge.executable.executable import MAIN, Entry, Executable, Placement, Segment, Variant
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.signature import Signature, TensorSpec
from ipu_bridge.planner.report import IpuEstimate, LayerEstimate, Report, TensorEstimate

Json = Mapping[str, Any]


def read(container: Container) -> Executable:
    manifest = container.manifest
    options, ports, plan = (
        stored(manifest["options"]),
        signature(manifest["signature"]),
        manifest["plan"],
    )
    placement = Placement(
        target=options["target"],
        ipus=len(plan["ipus"]),
        replicas=options["replicas"],
        batches_per_step=options["batches_per_step"],
        pipelined=plan["pipelined"],
        partials=options["partials"],
    )
    segment = Segment(container.graph("graph.onnx"), ports, placement)
    variant = Variant(ports, (segment,), report(plan), tuple(map(layer, manifest["layers"])))
    batching = Batching(
        inputs=ports.inputs,
        micro_batches=options["batches_per_step"] * options["replicas"],
        batch_size=options["batch_size"],
    )
    return Executable({MAIN: Entry(ports, batching, (variant,))}, options)


def signature(data: Json) -> Signature:
    return Signature(tuple(map(spec, data["inputs"])), tuple(map(spec, data["outputs"])))


def spec(data: Json) -> TensorSpec:
    return TensorSpec(
        name=data["name"],
        shape=None if data["shape"] is None else tuple(data["shape"]),
        dtype=None if data["dtype"] is None else np.dtype(data["dtype"]),
        batch_axis=data.get("batch_axis", 0),
    )


def layer(row: list[Any]) -> Layer:
    name, op_type, tensor, dtype, value, is_mask = row
    return Layer(
        name=name, op_type=op_type, tensor=tensor, dtype=dtype, value=value, is_mask=is_mask
    )


def report(data: Json) -> Report:
    return Report(
        target=data["target"],
        tile_bytes=data["tile_bytes"],
        replicas=data["replicas"],
        pipelined=data["pipelined"],
        is_training=data["is_training"],
        samples_per_step=data["samples_per_step"],
        cycles=data["cycles"],
        device_s=data["device_s"],
        host_s=data["host_s"],
        ipus=tuple(map(_ipu, data["ipus"])),
        layers=tuple(map(_layer_estimate, data["layers"])),
        largest_tensors=tuple(map(_tensor_estimate, data["largest_tensors"])),
        errors=data["errors"],
    )


def _ipu(data: Json) -> IpuEstimate:
    return IpuEstimate(
        cycles=data["cycles"],
        weight_bytes=data["weight_bytes"],
        optimizer_bytes=data["optimizer_bytes"],
        stash_bytes=data["stash_bytes"],
        code_bytes=data["code_bytes"],
        activation_bytes=data["activation_bytes"],
        temporary_bytes=data["temporary_bytes"],
        memory_bytes=data["memory_bytes"],
        peak_tile_bytes=data["peak_tile_bytes"],
        tile_bytes_with_gaps=data["tile_bytes_with_gaps"],
    )


def _layer_estimate(data: Json) -> LayerEstimate:
    return LayerEstimate(
        name=data["name"],
        op_type=data["op_type"],
        phase=data["phase"],
        ipu=data["ipu"],
        compute_cycles=data["compute_cycles"],
        exchange_cycles=data["exchange_cycles"],
        sync_cycles=data["sync_cycles"],
        weight_bytes=data["weight_bytes"],
        tile_bytes=data["tile_bytes"],
    )


def _tensor_estimate(data: Json) -> TensorEstimate:
    return TensorEstimate(name=data["name"], kind=data["kind"], size=data["size"], ipu=data["ipu"])
