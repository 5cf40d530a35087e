"""Check that a graph is in the dialect. Runs on every compile, whatever the device."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ipu_bridge.base.dtypes import BOOL, DEVICE_DTYPES, F32, I32, I64
from ipu_bridge.dialect import operators
from ipu_bridge.dialect.loops import with_bodies
from ipu_bridge.dialect.operators import OPERATORS, POSITION_OUTPUTS, Operator, infer
from ipu_bridge.dialect.rewrite import problem
from ipu_bridge.dialect.values import attributes, constant, dims, dtype, operands
from ipu_bridge.errors import CompileError, Problem, Refusal

_WAY_OUT = (
    "Cast its operands to float32 or int32 in the model, or end the model before it with outputs=."
)
_ROLE_DTYPES = {
    operators.INDICES: I32,
    operators.CONDITION: BOOL,
    operators.STATIC_INTS: I64,
    operators.STATIC_FLOATS: F32,
    operators.STATISTIC: F32,
}
_ATTRIBUTE_TYPES = {
    int: ir.AttributeType.INT,
    float: ir.AttributeType.FLOAT,
    str: ir.AttributeType.STRING,
    list: ir.AttributeType.INTS,
    ir.Graph: ir.AttributeType.GRAPH,
}


def verify(graph: ir.Graph) -> None:
    """Raises one error that lists every fault."""
    problems = [
        Problem(value.name or "", role, cause)
        for role, values in (("input", graph.inputs), ("output", graph.outputs))
        for value in values
        for cause in _port_faults(value)
    ]
    for scope in with_bodies(graph):
        problems += _node_problems(scope, {*scope.inputs, *graph.initializers.values()})
    if problems:
        raise CompileError(problems)


def _node_problems(graph: ir.Graph, defined: set[ir.Value]) -> list[Problem]:
    problems = []
    for node in graph:
        if missing := [value.name for value in operands(node) if value not in defined]:
            problems.append(problem(node, f"its inputs {missing} are not defined before it"))
        else:
            problems += [problem(node, cause, _WAY_OUT) for cause in _node_faults(node)]
        defined.update(node.outputs)
    return problems


def _is_static(value: ir.Value) -> bool:
    return value.type is not None and value.shape is not None and value.shape.is_static()


def _port_faults(value: ir.Value) -> Iterator[str]:
    if not _is_static(value) or 0 in dims(value):
        yield "it needs a dtype and a static shape that is not empty"
    elif dtype(value) not in DEVICE_DTYPES:
        yield f"{dtype(value)} cannot be streamed to or from the device"
    if any(part in (value.name or "") for part in operators.RESERVED_NAME_PARTS):
        yield "its name holds a part that PopART reserves"


def _node_faults(node: ir.Node) -> list[str]:
    operator = OPERATORS.get(node.op_type)
    if operator is None or operator.domain != node.domain:
        return [f"{node.op_type} is not in the PopART dialect"]
    if not all(map(_is_static, [*operands(node), *node.outputs])):
        return ["its shapes are not all static"]
    faults = [*_operand_faults(node, operator), *_attribute_faults(node, operator)]
    return faults or list(_result_faults(node))


def _operand_faults(node: ir.Node, operator: Operator) -> Iterator[str]:
    slots = len(operator.roles.rstrip("*"))
    required = slots - operator.optional
    too_many = len(node.inputs) > slots and not operator.roles.endswith("*")
    if too_many or len(node.inputs) < required or None in node.inputs[:required]:
        yield f"{node.op_type} cannot take these {len(node.inputs)} operands"
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        role = operator.role(index)
        allowed = operator.dtypes if role == operators.DATA else {_ROLE_DTYPES[role]}
        if dtype(value) not in allowed and not _casts_positions(node):
            names = ", ".join(sorted(map(str, allowed)))
            yield f"PopART's {node.op_type} takes {names} as operand {index}, not {dtype(value)}"
        if role in (operators.STATIC_INTS, operators.STATIC_FLOATS) and constant(value) is None:
            yield f"operand {index} of {node.op_type} must be a constant"
        if 0 in dims(value) and index not in operator.may_be_empty:
            yield f"operand {index} of {node.op_type} is empty, which PopART mishandles"
    if operator.restrictions is not None:
        yield from operator.restrictions(node)


def _casts_positions(node: ir.Node) -> bool:
    source = operands(node)[0].producer() if node.op_type == "Cast" else None
    return source is not None and source.op_type in POSITION_OUTPUTS


def _attribute_faults(node: ir.Node, operator: Operator) -> Iterator[str]:
    for name, value in attributes(node).items():
        declared = operator.attributes.get(name)
        if isinstance(declared, tuple):
            valid = value in declared and type(value) is type(declared[0])
        else:
            valid = (
                declared is not None and node.attributes[name].type == _ATTRIBUTE_TYPES[declared]
            )
        if not valid:
            yield f"PopART's {node.op_type} does not take {name}={value!r}"


def _result_faults(node: ir.Node) -> Iterator[str]:
    try:
        expected = infer(node.op_type, node.inputs, attributes(node))
    except Refusal as refusal:
        yield refusal.cause
        return
    except TypeError as error:
        yield f"{node.op_type} lacks an attribute ({error})"
        return
    found = [(dtype(value), dims(value)) for value in node.outputs]
    if found != expected:
        yield f"{node.op_type} gives {expected}, but is declared to give {found}"
    for index, value in enumerate(node.outputs):
        if 0 in dims(value):
            yield f"a result of {node.op_type} is empty, which PopART mishandles"
        if dtype(value) not in DEVICE_DTYPES and POSITION_OUTPUTS.get(node.op_type) != index:
            yield f"it gives {dtype(value)}, which the IPU does not have"
