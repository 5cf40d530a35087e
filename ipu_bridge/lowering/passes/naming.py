"""The last pass: give every value and node its name, and make the constants initializers."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import DEVICE_DTYPES
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.layers import Layer
from ipu_bridge.dialect.loops import with_bodies
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.names import UniqueNames
from ipu_bridge.dialect.operators import RESERVED_NAME_PARTS
from ipu_bridge.dialect.values import dims, dtype, operands, origins, source_names
from ipu_bridge.lowering.passes.half import feeding_only_softmax


def finalize_names(graph: ir.Graph, outputs: Sequence[str]) -> None:
    """Name every value and node, keeping the source's names where PopART allows them."""
    _give_outputs_their_own_nodes(graph, outputs)
    _, *bodies = with_bodies(graph)
    for body in bodies:
        _give_outputs_their_own_nodes(body, ["carried"] * len(body.outputs))
    nodes = [node for scope in (graph, *bodies) for node in scope]
    preferred = {value: value.name or "input" for value in graph.inputs}
    preferred.update(zip(graph.outputs, outputs, strict=True))
    constants = dict.fromkeys(
        v for node in nodes for v in operands(node) if v.const_value is not None
    )
    results = [(node, value) for node in nodes for value in node.outputs if value not in preferred]
    # Source names are assigned first, so that a generated name never displaces one.
    preferred.update((value, value.name) for value in constants if value.name)
    preferred.update((value, source_names(value)[0]) for _, value in results if source_names(value))
    for node, value in results:
        preferred.setdefault(value, f"{origins(node)[0].name}/{node.op_type}")
    for value in constants:
        preferred.setdefault(value, "constant")
    preferred.update((value, "body_input") for body in bodies for value in body.inputs)

    value_name, node_name = UniqueNames(), UniqueNames()
    for value, name in preferred.items():
        reserved = any(part in name for part in RESERVED_NAME_PARTS)
        value.name = value_name(re.sub("_+", ".", name) if reserved else name)
    for value in constants:
        graph.register_initializer(value)
    for node in nodes:
        node.name = node_name(origins(node)[0].name or node.op_type)
    for scope in (graph, *bodies):
        marks.BUILDER_CONSTANTS.remove(scope)


def locate_layers(graph: ir.Graph, layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """The layers whose results the finished graph still computes, each with its value's name."""
    masking = feeding_only_softmax(graph)
    holders = {
        name: (value.name or "", node in masking)
        for node in graph
        for value in node.outputs
        if dtype(value) in DEVICE_DTYPES
        for name in source_names(value)
    }
    return tuple(
        Layer(*layer[:4], *holders[layer.tensor]) for layer in layers if layer.tensor in holders
    )


def _give_outputs_their_own_nodes(graph: ir.Graph, names: Sequence[str]) -> None:
    """Add an Identity for an output that is an input, a constant or another output."""
    seen: set[ir.Value] = set()
    for index, (value, name) in enumerate(zip(graph.outputs, names, strict=True)):
        if value.producer() is None or value in seen:
            g = Builder(graph, [Origin(name, "Identity")])
            (graph.outputs[index],) = g.emit("Identity", [value], {}, [(dtype(value), dims(value))])
            source_names(graph.outputs[index]).append(name)
        seen.add(value)
