"""Parts of a source graph as models of their own."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from ipu_bridge.base.dtypes import DType
from ipu_bridge.base.user_rules import find_user_rule
from ipu_bridge.dialect import traversal
from ipu_bridge.dialect.standard import host_session
from ipu_bridge.dialect.values import dims, dtype
from ipu_bridge.errors import Refusal

_IR_VERSION = 10  # ONNX Runtime refuses the newest


class HostType(NamedTuple):
    """What ONNX Runtime infers for a value. A size that depends on the data is None."""

    type: ir.TypeProtocol | None
    shape: tuple[int | None, ...] | None

    @property
    def dtype(self) -> DType | None:
        return self.type.dtype.numpy() if isinstance(self.type, ir.TensorType) else None


def outer_reads(node: ir.Node) -> list[ir.Value]:
    """The values of the main graph that a node or its subgraphs read."""
    if not (bodies := traversal.subgraphs(node)):
        return list(dict.fromkeys(filter(None, node.inputs)))
    inner = {graph for body in bodies for graph in (body, *body.subgraphs())}
    return [value for value in dict.fromkeys(traversal.reads(node)) if value.graph not in inner]


def inner_nodes(model: ir.Model, node: ir.Node) -> Iterator[ir.Node]:
    """The nodes of its subgraphs or its function, at any depth."""
    function = model.functions.get(node.op_identifier())
    for body in (*traversal.subgraphs(node), function or ()):
        for inner in body:
            yield inner
            yield from inner_nodes(model, inner)


def has_user_rule(model: ir.Model, node: ir.Node) -> bool:
    """Whether a user's rule lowers the node or one within it."""
    return any(
        find_user_rule(each.domain, each.op_type, model.opset_imports.get(each.domain, 1))
        for each in (node, *inner_nodes(model, node))
    )


def part_of(model: ir.Model, nodes: Collection[ir.Node], outputs: Sequence[ir.Value]) -> ir.Model:
    """A view of these nodes, in order. Whatever else they read is an input or a constant."""
    read = dict.fromkeys([*(value for node in nodes for value in outer_reads(node)), *outputs])
    outer = [value for value in read if value.producer() not in nodes]
    view = ir.GraphView(
        [value for value in outer if value.const_value is None],
        outputs,
        nodes=nodes,
        initializers=[value for value in outer if value.const_value is not None],
        opset_imports=dict(model.opset_imports),
        name=model.graph.name or "graph",
    )
    return ir.Model(
        cast(ir.Graph, view),
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        functions=list(model.functions.values()),
    )


def for_onnx_runtime(part: ir.Model) -> onnx.ModelProto:
    """The part in the oldest opset that has its operators, since ONNX Runtime lags behind ONNX."""
    _refuse_user_rules(part, part.graph)
    proto = ir.serde.serialize_model(part)
    proto.ir_version = _IR_VERSION
    del proto.graph.value_info[:]
    declared = part.opset_imports.get("")
    standard = {n.op_type for n in ir.traversal.RecursiveGraphIterator(part.graph) if not n.domain}
    if declared and not part.functions and all(onnx.defs.has(name, declared) for name in standard):
        versions = (onnx.defs.get_schema(name, declared).since_version for name in standard)
        entry = next(entry for entry in proto.opset_import if not entry.domain)
        entry.version = max([min(declared, 21), *versions])
    return proto


def _refuse_user_rules(part: ir.Model, graph: ir.Graph) -> None:
    """ONNX Runtime would not know such an operator, or would give it another meaning."""
    for node in ir.traversal.RecursiveGraphIterator(graph):
        if find_user_rule(node.domain, node.op_type, part.opset_imports.get(node.domain, 1)):
            raise Refusal(f"your rule for {node.op_type} runs only on the device")
        if (function := part.functions.get(node.op_identifier())) is not None:
            _refuse_user_rules(part, function.graph)


def opened(proto: onnx.ModelProto) -> ort.InferenceSession:
    try:
        return host_session(proto.SerializeToString(), optimize=False)
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise Refusal(str(error).rpartition(" : ")[2][:300].rstrip(". \n")) from error


def inferred_types(model: ir.Model, nodes: Collection[ir.Node]) -> dict[ir.Value, HostType]:
    """The types of these nodes' results. It is refused if ONNX Runtime cannot run the nodes."""
    results = [value for node in nodes for value in node.outputs if value.name]
    session = opened(for_onnx_runtime(part_of(model, nodes, results)))
    found = {}
    for value, output in zip(results, session.get_outputs(), strict=True):
        # ONNX Runtime does not tell a scalar from a tensor of unknown rank.
        sizes = tuple(size if isinstance(size, int) else None for size in output.shape or ())
        found[value] = HostType(_parsed(output.type), sizes or None)
    for node in nodes:
        if node.domain == "ai.onnx.ml" and all(map(_is_static_tensor, outer_reads(node))):
            for value, shape in zip(node.outputs, _shapes_by_running(model, node), strict=False):
                found[value] = found[value]._replace(shape=shape)
    return found


def _is_static_tensor(value: ir.Value) -> bool:
    is_numeric = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
    return is_numeric and value.shape is not None and value.shape.is_static()


def _shapes_by_running(model: ir.Model, node: ir.Node) -> list[tuple[int, ...] | None]:
    """Most operators of ai.onnx.ml infer no shapes, although none depends on the data."""
    part = part_of(model, {node}, node.outputs)
    feeds = {value.name: np.zeros(dims(value), dtype(value)) for value in part.graph.inputs}
    try:
        results = opened(for_onnx_runtime(part)).run(None, feeds)
    except Exception:  # zeros need not be valid input, and then what follows stays on the host
        return []
    return [getattr(result, "shape", None) for result in results]


def _parsed(text: str) -> ir.TypeProtocol | None:
    """A type from ONNX Runtime's text, such as "seq(tensor(float))". onnx-ir has no maps."""
    if not (found := re.fullmatch(r"(tensor|seq|optional)\((.*)\)", text)):
        return None
    if found[1] == "tensor":
        return ir.TensorType(ir.DataType[found[2].upper()])
    element = _parsed(found[2])
    return element and (ir.SequenceType if found[1] == "seq" else ir.OptionalType)(element)
