"""Find GELU, Swish and hard swish: each is x times a linear function of a gate on x."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ipu_bridge.base.dtypes import F16
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.rewrite import replace_node, rewrite
from ipu_bridge.dialect.values import dims, dtype, operands, scalar
from ipu_bridge.lowering.passes.fusion import polynomial
from ipu_bridge.lowering.passes.fusion.matching import inherit_origins, sole_reader


@dataclass(frozen=True)
class _Form:
    """An activation of the form x * (offset + slope * gate(argument))."""

    op_type: str  # of the fused node
    known_as: str  # the operator type that `keep_fp32` matches
    argument: Mapping[int, float]  # the coefficient of each power of x
    offset: float
    slope: float


_ROOT_HALF = math.sqrt(0.5)
_TANH_GAIN = math.sqrt(2 / math.pi)
_FORMS = {
    "Erf": (
        _Form("GeluErf", "Gelu", {1: _ROOT_HALF}, 0.5, 0.5),
        _Form("GeluErf", "Gelu", {1: -_ROOT_HALF}, 0.5, -0.5),  # from erfc
    ),
    "Tanh": (_Form("Gelu", "Gelu", {1: _TANH_GAIN, 3: 0.044715 * _TANH_GAIN}, 0.5, 0.5),),
    "Sigmoid": (_Form("Swish", "Swish", {1: 1}, 0, 1),),
    "Clip": (_Form("HardSwish", "HardSwish", {0: 3, 1: 1}, 0, 1 / 6),),
}


def fuse_activations(graph: ir.Graph) -> None:
    rewrite(graph, _fuse_around_gate)


def _fuse_around_gate(g: Builder, gate: ir.Node) -> None:
    if gate.op_type not in _FORMS:
        return
    if gate.op_type == "Clip" and [scalar(bound) for bound in gate.inputs[1:]] != [0, 6]:
        return
    argument = polynomial.of_value(operands(gate)[0])
    if len(argument.variables) != 1:
        return
    (x,) = argument.variables
    tolerance = 1.5e-3 if dtype(x) == F16 else 1e-6  # the source's constants are rounded
    for form in _FORMS[gate.op_type]:
        if not argument.equals({(x,) * n: c for n, c in form.argument.items()}, tolerance):
            continue
        terms = {(x,): form.offset, (x, gate.outputs[0]): form.slope}
        result = _completion(gate, {key: c for key, c in terms.items() if c}, tolerance)
        if result is not None and dims(result.nodes[-1].outputs[0]) == dims(x):
            inherit_origins(g, [gate, *argument.nodes, *result.nodes], form.known_as)
            replace_node(result.nodes[-1], [_activation(g, form.op_type, x)])
            return


def _completion(
    gate: ir.Node, terms: polynomial.Terms, tolerance: float
) -> polynomial.Polynomial | None:
    """The arithmetic after the gate, up to the node where it amounts to `terms`."""
    node = gate
    for _ in range(polynomial.MAX_DEPTH):
        reader = sole_reader(node.outputs[0])
        if reader is None or reader.op_type not in polynomial.ARITHMETIC:
            break
        node = reader
        found = polynomial.of_node(node)
        if found is not None and found.equals(terms, tolerance):
            return found
    return None


def _activation(g: Builder, op_type: str, x: ir.Value) -> ir.Value:
    if op_type == "HardSwish":
        return g.mul(x, g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    return g.op(op_type, x)
