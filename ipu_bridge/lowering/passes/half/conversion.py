"""Give each node its float dtype, with casts where half precision and float32 meet."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import F16, F32, DType
from ipu_bridge.dialect.broadcasts import converted
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.loops import body_of, carried_pairs, with_bodies
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.operators import DATA, MOVEMENT, OPERATORS, SIDE_RESULTS
from ipu_bridge.dialect.rewrite import rewrite
from ipu_bridge.dialect.values import (
    absent,
    constant,
    dtype,
    is_constant,
    is_pinned,
    new_absent,
    onnx_code,
    operands,
    origins,
    retype,
)
from ipu_bridge.lowering.passes.half.forward import data_operands
from ipu_bridge.lowering.passes.half.regions import float32_nodes, has_half, is_half_source


def choose_precision(
    graph: ir.Graph,
    *,
    halve: bool,
    keep: Collection[str],
    state: Mapping[str, str | int],
    output_names: Sequence[str],
) -> None:
    """Give float32 to the nodes that need it or that `keep` names, and half precision to others.

    Without `halve`, and in a half-precision source, no node loses its float32. `keep` holds names
    of source nodes, and operator types of the source or the dialect. `state` names the output that
    feeds each input of the state.
    """
    if not halve and not any(map(has_half, with_bodies(graph))):
        return
    outputs: dict[str | int, ir.Value] = dict(zip(output_names, graph.outputs, strict=True))
    carried = {
        x: outputs[state[x.name]] for x in graph.inputs if x.name and state.get(x.name) in outputs
    }
    _convert(graph, halve and not is_half_source(graph), frozenset(keep), carried)


def _convert(
    graph: ir.Graph, halve: bool, kept: frozenset[str], carried: Mapping[ir.Value, ir.Value]
) -> None:
    given = {node for node in graph if _is_given_float32(node, kept, halve)}
    for loop in (node for node in graph if node.op_type == "Loop"):
        _convert_body(loop, halve and loop not in given, kept)
        given.add(loop)
    full = float32_nodes(graph, given, carried)
    conversion = _Conversion(full, _needed_in_float32(graph, full))
    half_outputs = [index for index, value in enumerate(graph.outputs) if dtype(value) == F16]
    for value in graph.inputs:
        if halve and dtype(value) == F32 and value not in conversion.wanted:
            retype(value, F16)
    rewrite(graph, conversion.node)
    for index in half_outputs:
        value = graph.outputs[index]
        producer = value.producer()
        g = Builder(graph, origins(producer) if producer else [Origin(value.name or "", "Cast")])
        graph.outputs[index] = g.cast(value, F16)


def _convert_body(loop: ir.Node, halve: bool, kept: frozenset[str]) -> None:
    """What enters and leaves the body keeps its dtype, so running totals are not rounded."""
    body = body_of(loop)
    inputs, outputs = list(map(dtype, body.inputs)), list(map(dtype, body.outputs))
    _convert(body, halve and not is_half_source(body), kept, carried_pairs(loop))
    g = Builder(body, origins(loop))
    for index, element in enumerate(outputs):
        body.outputs[index] = g.cast(body.outputs[index], element)
    for value, element in zip(body.inputs, inputs, strict=True):
        if (rounded := dtype(value)) != element:
            uses = list(value.uses())
            retype(value, element)
            if uses:
                g.move_before(body[0])
                cast = g.cast(value, rounded)
                for node, index in uses:
                    node.replace_input_with(index, cast)


def _is_given_float32(node: ir.Node, kept: frozenset[str], halve: bool) -> bool:
    """Whether the user, an operator's rule or the source has chosen float32 for the node."""
    if kept and not kept.isdisjoint({node.op_type}.union(*origins(node))):
        return True
    if node.op_type == "Cast":
        if dtype(node.outputs[0]) == F16:
            return False
        return is_pinned(node) or not halve
    return is_pinned(node) or (not halve and dtype(data_operands(node)[0]) == F32)


def _needed_in_float32(graph: ir.Graph, full: set[ir.Node]) -> set[ir.Value]:
    """The values that must not be rounded: they reach a float32 node or an integer unchanged."""
    wanted: set[ir.Value] = set()
    for node in reversed(graph):
        to_integer = node.op_type == "Cast" and dtype(node.outputs[0]).kind in "iu"
        passes_on = node.op_type in MOVEMENT and not wanted.isdisjoint(node.outputs)
        if node in full or to_integer or passes_on:
            wanted.update(operands(node))
    return wanted


class _Conversion:
    """Gives each node its float dtype. A value that needs converting is converted once."""

    def __init__(self, full: set[ir.Node], wanted: set[ir.Value]) -> None:
        self._full = full
        self.wanted = wanted
        self._converted: dict[ir.Value, ir.Value] = {}

    def node(self, g: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type == "Cast":
            return self._cast(node)
        if node.op_type == "Loop":
            pairs = zip(operands(node), body_of(node).inputs, strict=True)
            for index, (operand, taken) in enumerate(pairs):
                if dtype(operand) != dtype(taken):
                    node.replace_input_with(index, self._as(g, operand, dtype(taken)))
            return None
        role = OPERATORS[node.op_type].role
        floats = {
            index: value
            for index, value in enumerate(node.inputs)
            if value is not None and role(index) == DATA and dtype(value).kind == "f"
        }
        element = (
            F32 if node in self._full or self._only_moves_float32(node, floats.values()) else F16
        )
        for index, value in floats.items():
            if dtype(value) != element:
                node.replace_input_with(index, self._as(g, value, element))
        for value in node.outputs[: 1 if node.op_type in SIDE_RESULTS else None]:
            if dtype(value).kind == "f":
                retype(value, element)
        return None

    def _only_moves_float32(self, node: ir.Node, floats: Collection[ir.Value]) -> bool:
        """Whether the node only moves float32 data to a reader that needs float32.

        A constant table does not count, because float32 would double its memory.
        """
        computed = [value for value in floats if not is_constant(value)]
        moves = node.op_type in MOVEMENT and not self.wanted.isdisjoint(node.outputs)
        return moves and bool(computed) and all(dtype(value) == F32 for value in computed)

    def _cast(self, node: ir.Node) -> ir.Value | None:
        (x,), (result,) = operands(node), node.outputs
        if dtype(result).kind == "f":
            stays = dtype(result) == F32 and result in self.wanted
            element = F32 if stays or node in self._full else F16
            retype(result, element)
            node.attributes["to"] = ir.AttrInt64("to", onnx_code(element))
        return x if dtype(x) == dtype(result) else None

    def _as(self, g: Builder, value: ir.Value, element: DType) -> ir.Value:
        if value not in self._converted:
            data = constant(value)
            if (tensor := absent(value)) is not None:
                self._converted[value] = new_absent(tensor.as_type(element), value.name)
            elif data is None:
                self._converted[value] = g.cast(value, element)
            else:  # the conversion saturates, so a huge mask value stays finite
                self._converted[value] = g.const(converted(data, element), name=value.name)
        return self._converted[value]
