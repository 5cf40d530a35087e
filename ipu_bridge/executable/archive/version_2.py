"""The reader of format version 2: entries with several variants, and variables.

Like the reader of version 1, whose records it extends, it names every field that it reads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.popart_options import stored
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.marks import Origin, WideOperation
from ipu_bridge.dialect.wide import MAY_WRAP, restore_wide_operations
from ipu_bridge.executable.archive import version_1
from ipu_bridge.executable.archive.container import Container
from ipu_bridge.executable.archive.version_1 import Json
from ipu_bridge.executable.executable import (
    AnySegment,
    Entry,
    Executable,
    HostSegment,
    Placement,
    RowSegment,
    Segment,
    Variant,
)
from ipu_bridge.interface.batching import Batching
from ipu_bridge.interface.buckets import Cut, Dimension, SizeRule
from ipu_bridge.interface.convention import Convention, Tree
from ipu_bridge.planner.report import HostLayer, Report, TensorEstimate
from ipu_bridge.planner.report.data import Remedy


def read(container: Container) -> Executable:
    manifest = container.manifest
    return Executable(
        entries={entry["name"]: _entry(container, entry) for entry in manifest["entries"]},
        options=stored(manifest["options"]),
        variables={data["name"]: _variable(container, data) for data in manifest["variables"]},
    )


def _variable(container: Container, data: Json) -> Array:
    element, shape = np.dtype(data["dtype"]), tuple(data["shape"])
    if data["offset"] is None:
        return np.zeros(shape, element)
    return container.tensor(data["offset"], element, shape)


def _entry(container: Container, data: Json) -> Entry:
    signature = version_1.signature(data["signature"])
    batching = Batching(
        inputs=signature.inputs,
        micro_batches=data["micro_batches"],
        batch_size=data["batch_size"],
        dimensions=tuple(map(_dimension, data["buckets"])),
        pad_values=data["pad_values"],
        is_stateful=data["is_stateful"],
    )
    variants = tuple(_variant(container, variant) for variant in data["variants"])
    arguments, results = (_trees(data["convention"][side]) for side in ("arguments", "results"))
    return Entry(signature, batching, variants, Convention(arguments, results))


def _trees(pairs: Any) -> dict[Any, Tree]:
    return {key: Tree(tree["kind"], tree["value"], _trees(tree["children"])) for key, tree in pairs}


def _dimension(data: Json) -> Dimension:
    axes = tuple((position, axis) for position, axis in data["axes"])
    return Dimension(label=data["label"], sizes=tuple(data["sizes"]), axes=axes)


def _variant(container: Container, data: Json) -> Variant:
    return Variant(
        signature=version_1.signature(data["signature"]),
        segments=tuple(_segment(container, segment) for segment in data["segments"]),
        report=_report(data["plan"]),
        layers=tuple(map(version_1.layer, data["layers"])),
        cuts=tuple(map(_cut, data["cuts"])),
    )


def _segment(container: Container, data: Json) -> AnySegment:
    if data["kind"] == "rows":
        variants = tuple(_variant(container, variant) for variant in data["variants"])
        return RowSegment(ports=version_1.signature(data["ports"]), variants=variants)
    if data["kind"] == "host":
        return HostSegment(
            model=container.any_graph(data["graph"]),
            ports=version_1.signature(data["ports"]),
            micro_batches=data["micro_batches"],
        )
    placement = Placement(
        target=data["target"],
        ipus=data["ipus"],
        replicas=data["replicas"],
        batches_per_step=data["batches_per_step"],
        pipelined=data["pipelined"],
        partials=data["partials"],
        io_tiles=int(data.get("io_tiles", 0)),
        buffering_depth=int(data.get("buffering_depth", 1)),
        fast_streams=bool(data.get("fast_streams")),
    )
    model = container.graph(data["graph"])
    for node, (name, op_type) in zip(model.graph, data["origins"], strict=True):
        marks.ORIGINS.set(node, (Origin(name, op_type),))
    operations = [_wide_operation(container, found) for found in data["wide_operations"]]
    restore_wide_operations(model.graph, operations)
    return Segment(
        model=model,
        ports=version_1.signature(data["ports"]),
        placement=placement,
        state=tuple(data["state"]),
    )


def _wide_operation(container: Container, data: Json) -> WideOperation:
    operands = (x if isinstance(x, str) else _variable(container, x) for x in data["operands"])
    if data["op_type"] not in MAY_WRAP or data["dtype"] not in ("int32", "uint32"):
        raise ValueError(f"{data['op_type']} in {data['dtype']} is no integer operation")
    return WideOperation(
        layer=Origin(*data["layer"]),
        op_type=data["op_type"],
        attributes=dict(data["attributes"]),
        operands=tuple(operands),
        dtype=data["dtype"],
        shape=tuple(data["shape"]),
    )


def _cut(data: Json) -> Cut:
    rule = SizeRule(
        scale=data["scale"],
        factor=data["factor"],
        offset=data["offset"],
        divisor=data["divisor"],
        shift=data["shift"],
        least=data["least"],
        limit=data.get("limit"),
    )
    return Cut(output=data["output"], axis=data["axis"], dimension=data["dimension"], rule=rule)


def _report(data: Json) -> Report:
    report = version_1.report(data)
    ipus = tuple(
        ipu._replace(state_bytes=row["state_bytes"], memory_proportion=row.get("memory_proportion"))
        for ipu, row in zip(report.ipus, data["ipus"], strict=True)
    )
    on_host = (HostLayer(row["name"], row["op_type"], row["reason"]) for row in data["on_host"])
    return replace(
        report,
        ipus=ipus,
        transfer_bytes=data["transfer_bytes"],
        on_host=tuple(on_host),
        remedies=tuple(
            Remedy(dict(row["arguments"]), row["fits"], row["num_ipus"], row["peak_tile_bytes"])
            for row in data.get("remedies", ())
        ),
        chosen=dict(data.get("chosen", {})),
        device_segments=data["device_segments"],
        io_tiles=data.get("io_tiles", 0),
        model_kind=data.get("model_kind"),
        large_streams=tuple(TensorEstimate(**row) for row in data.get("large_streams", ())),
    )
