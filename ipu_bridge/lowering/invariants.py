"""What must hold after every pass, before the graph is legal enough for the dialect's verifier."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ipu_bridge.dialect.loops import with_bodies
from ipu_bridge.dialect.operators import infer
from ipu_bridge.dialect.values import attributes, dims, dtype, operands, origins
from ipu_bridge.errors import InternalError

_MOST_FAULTS_SHOWN = 5


def check_invariants(graph: ir.Graph, headline: str) -> None:
    """Check that values are defined before their uses, with the types that shape rules give."""
    if faults := [fault for scope in with_bodies(graph) for fault in _faults(scope)]:
        shown = "; ".join(faults[:_MOST_FAULTS_SHOWN])
        raise InternalError(f"{headline}. It has {len(faults)} fault(s): {shown}")


def _faults(graph: ir.Graph) -> Iterator[str]:
    defined = set(graph.inputs)

    def is_defined(value: ir.Value) -> bool:
        return value in defined or value.const_value is not None

    for node in graph:
        if all(map(is_defined, operands(node))):
            fault = _type_fault(node)
        else:
            fault = "reads a value that is not defined before it"
        if fault:
            yield f"a {node.op_type} from {origins(node)[0].name!r} {fault}"
        defined.update(node.outputs)
    for index, value in enumerate(graph.outputs):
        if not is_defined(value):
            yield f"nothing produces output {index}"


def _type_fault(node: ir.Node) -> str | None:
    try:
        expected = infer(node.op_type, node.inputs, attributes(node))
        declared = [(dtype(value), dims(value)) for value in node.outputs]
    except Exception as error:  # a broken node can fail in its shape rule in any way
        return f"fails its shape rule ({type(error).__name__}: {error})"
    return None if declared == expected else f"gives {expected}, but is declared to give {declared}"
