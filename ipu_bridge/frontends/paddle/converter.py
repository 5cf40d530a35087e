"""Apply the rules to a Paddle program, giving standard ONNX."""

from __future__ import annotations

import functools
import inspect
import keyword
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.base.user_rules import PADDLE, find_user_rule
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.names import UniqueNames
from ipu_bridge.dialect.values import new_constant
from ipu_bridge.errors import CompileError, InternalError, Problem, Refusal
from ipu_bridge.frontends.paddle import rules  # noqa: F401 (it fills RULES)
from ipu_bridge.frontends.paddle.complex_values import (
    AS_REAL_WAY_OUT,
    Complex,
    find_complex_rule,
    part_dtype,
)
from ipu_bridge.frontends.paddle.cut import cut_before
from ipu_bridge.frontends.paddle.emitter import OPSET, Emitter
from ipu_bridge.frontends.paddle.execution_order import ExecutionOrder, names
from ipu_bridge.frontends.paddle.gradient_stops import stopped, untracked, with_stops
from ipu_bridge.frontends.paddle.malformed import operation_fault
from ipu_bridge.frontends.paddle.program import (
    Block,
    GradientNote,
    Literal,
    MalformedProgram,
    Operand,
    Operation,
    Program,
    TensorType,
)
from ipu_bridge.frontends.paddle.registry import RULES
from ipu_bridge.frontends.paddle.user_operators import left_to_user_rule

_IR_VERSION = 9

# Attributes about placement, debugging and the choice of kernel. None changes a result.
_BOOKKEEPING = frozenset(
    [
        "place",
        "stop_gradient",
        "struct_name",
        "name",
        "op_role",
        "op_role_var",
        "op_namescope",
        "op_callstack",
        "op_device",
        "origin_id",
        "with_quant_attr",
        "force_cpu",
        "place_type",
        "is_test",
        "use_cudnn",
        "use_mkldnn",
        "use_onednn",
        "use_quantizer",
        "mkldnn_data_type",
        "onednn_data_type",
        "exhaustive_search",
        "workspace_size_MB",
        "force_fp32_output",
        "x_data_format",
        "y_data_format",
        "Scale_in",
        "Scale_out",
        "Scale_x",
        "Scale_y",
        "Scale_weights",
        "Scale_in_eltwise",
        "fuse_brelu_threshold",
        "out_threshold",
        "is_inplace",
    ]
)


def convert(
    program: Program,
    weights: Mapping[str, Array],
    ends: Sequence[str] = (),
    trusts_sizes: bool = True,
) -> ir.Model:
    """With `ends`, those variables are the outputs, and what follows them is not converted.

    Without `trusts_sizes`, whatever depends on an input has only free dimensions.
    """
    main = Block([], program.main.operations, list(ends) or program.main.results)
    order = ExecutionOrder(main)
    converter = _Converter(program, order)
    if not trusts_sizes:
        converter.resized.update(program.main.arguments)
    inputs = [converter.bind(name, ir.Value()) for name in program.main.arguments]
    for name, data in weights.items():
        weight = converter.bind(name, new_constant(data, name))
        marks.PARAMETER.set(weight, "frozen" if name in program.frozen else "learnt")
    outputs = converter.inline(main)
    if converter.problems:
        cut = cut_before(converter.failed, program, main, order)
        advice = (
            f"Compile with outputs={cut} and compute the rest on the host."
            if cut
            else "Compute it on the host, or write that layer with other operators."
        )
        raise CompileError(
            [replace(p, way_out=f"{p.way_out} {advice}".lstrip()) for p in converter.problems]
        )
    return _assembled(converter.nodes, inputs, outputs, list(ends) or program.output_names)


class _Converter(Emitter):
    def __init__(self, program: Program, order: ExecutionOrder) -> None:
        super().__init__()
        self.problems: list[Problem] = []
        self.failed: list[Operation] = []  # with the branches and loops around them
        self.resized: set[str] = set()  # variables that may not have their declared sizes
        self._types = program.types
        self._values: ChainMap[str, Any] = ChainMap()
        self._order = order
        self.operation = Operation("", [], [], {}, "")

    def declared(self, result: int = 0) -> TensorType | None:
        kind = self._types.get(next(names(self.operation.outputs[result : result + 1]), ""))
        return kind and kind._replace(dtype=part_dtype(kind.dtype))

    def declared_operand(self, index: int = 0) -> TensorType | None:
        return self._types.get(next(names(self.operation.inputs[index : index + 1]), ""))

    def wants(self, result: int) -> bool:
        return not self._order.read.isdisjoint(names(self.operation.outputs[result : result + 1]))

    def bind(self, name: str, value: Any) -> Any:
        """Gives the value Paddle's name and type, unless it has them already."""
        self._values[name] = value
        if isinstance(value, ir.Value) and not value.name and value.const_value is None:
            value.name = name
            marks.SCRATCH.remove(value)
            if kind := self._types.get(name):
                value.dtype = value.dtype or ir.DataType.from_numpy(kind.dtype)
                value.shape = self._shape(name)
        elif isinstance(value, Complex):
            for part in (value.real, value.imag):
                if part.shape is None:
                    part.shape = self._shape(name)
        return value

    def _shape(self, name: str) -> ir.Shape:
        sizes = self._types[name].shape
        is_trusted = self.trusts_sizes and name not in self.resized
        return ir.Shape([n if n >= 0 and is_trusted else None for n in sizes])

    def inline(self, block: Block, arguments: Sequence[ir.Value] = ()) -> list[ir.Value]:
        outer, self._values = self.operation, self._values.new_child()
        try:
            for name, value in zip(block.arguments, arguments, strict=True):
                self.bind(name, value)
            for operation in self._order.needed(block):
                known = len(self.problems)
                self._convert(operation)
                if len(self.problems) > known:
                    self.failed.append(operation)
            return [self._operand(name) for name in block.results]
        finally:
            self.operation, self._values = outer, self._values.parents

    def _convert(self, operation: Operation) -> None:
        self.operation = operation
        if self.resized and not self.resized.isdisjoint(self._order.reads(operation)):
            self.resized.update(names(operation.outputs))
            self.resized.update(name for block in operation.blocks for name in block.arguments)
        try:
            self._apply(operation)
            return
        except Refusal as refusal:
            self._record(operation, refusal.cause, refusal.way_out)
        except InternalError:  # from an operation in one of this one's blocks
            raise
        except MemoryError:
            self._record(operation, "the host has too little memory to compile it")
        except Exception as error:
            if not self.problems:  # otherwise the rule may have met a stand-in for a failed result
                self._record(operation, f"it is malformed: {self._fault(operation, error)}")
        for name in names(operation.outputs):
            self.bind(name, ir.Value())

    def _record(self, operation: Operation, cause: str, way_out: str = "") -> None:
        self.problems.append(Problem(operation.name, operation.type, cause, way_out))

    def _fault(self, operation: Operation, error: Exception) -> str:
        """What is wrong with an operation whose rule crashed. If nothing is, the bug is ours.

        Rules assume a valid operation, so validity is checked only after one has crashed.
        """
        if isinstance(error, MalformedProgram):
            return str(error)
        if isinstance(error, KeyError):  # rules look modes up in tables
            for name, given in operation.attributes.items():
                if isinstance(given, str) and error.args == (given,):
                    return f"{name}={given!r} is not one of its modes"
        function = self._rule(operation)
        operands = [self._operand(operand) for operand in operation.inputs]
        if fault := operation_fault(
            operation.type, function, operands, _attributes(operation, function)
        ):
            return fault
        rule_name = f"{function.__module__}.{function.__name__}"
        what = f"The rule {rule_name} failed on {operation.type} {operation.name!r}"
        raise InternalError(what, error) from error

    def _rule(self, operation: Operation) -> Callable[..., Any]:
        if operation.type not in RULES:
            raise Refusal("this Paddle operator is not supported")
        types = map(self._types.get, names([*operation.inputs, *operation.outputs]))
        if not operation.gradient and any(kind and kind.dtype.kind == "c" for kind in types):
            return find_complex_rule(operation.type)
        return RULES[operation.type]

    def _apply(self, operation: Operation) -> None:
        function: Callable[..., Any]
        if find_user_rule(PADDLE, operation.type.removeprefix("legacy ")):
            function = left_to_user_rule
            attributes = {k: v for k, v in operation.attributes.items() if k not in _BOOKKEEPING}
        else:
            function = self._rule(operation)
            attributes = _attributes(operation, function)
        operands = with_stops(self, operation.type, list(map(self._operand, operation.inputs)))
        if operation.gradient:  # the copy stays without a name, since it is no layer of the model
            copy = stopped if operation.gradient is GradientNote.STOPPED else untracked
            self._values[next(names(operation.outputs))] = copy(self, *operands)
            return
        found = function(self, *operands, **attributes)
        results = found if isinstance(found, tuple) else (found,)
        for index, output in enumerate(operation.outputs):
            result = results[index] if index < len(results) else None
            if result is None:
                if self.wants(index) and not self._is_written_back(operation, output):
                    raise Refusal(f"its result {index} is used, which is not supported")
            elif isinstance(output, list):
                if isinstance(result, ir.Value | Complex) or len(result) != len(output):
                    raise Refusal(f"its result {index} is not a list of {len(output)} tensors")
                for name, part in zip(output, result, strict=True):
                    self.bind(name, part)
            elif output is not None:
                self.bind(output, result)

    def _is_written_back(self, operation: Operation, output: Operand) -> bool:
        """A legacy batch norm names its statistics as results too; inference leaves them be."""
        return output in operation.inputs

    def _operand(self, operand: Operand) -> Any:
        if isinstance(operand, Literal):
            return operand.value
        if isinstance(operand, list):
            return [self._operand(name) for name in operand]
        if operand is not None and operand not in self._values:
            raise MalformedProgram(f"nothing produces {operand!r}")
        return None if operand is None else self._values[operand]


def _attributes(operation: Operation, function: Callable[..., Any]) -> dict[str, Any]:
    """The operation's attributes as keywords for its rule. One that the rule lacks is refused."""
    accepted = _keywords(function)
    given = {
        f"{name}_" if keyword.iskeyword(name) else name: value
        for name, value in operation.attributes.items()
    }
    if unknown := sorted(given.keys() - accepted - _BOOKKEEPING):
        raise Refusal(f"{unknown[0]}={given[unknown[0]]!r} is not supported")
    return {name: value for name, value in given.items() if name in accepted}


@functools.cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    """The keyword parameters of a rule, with those that a decorator adds to it."""
    signatures = (inspect.signature(function, follow_wrapped=inner) for inner in (False, True))
    parameters = (p for signature in signatures for p in signature.parameters.values())
    return frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)


def _assembled(
    nodes: list[ir.Node], inputs: list[ir.Value], results: list[ir.Value], labels: Sequence[str]
) -> ir.Model:
    """Weights become initializers and other constants nodes, so training can tell them apart."""
    outputs = []
    for result, name in zip(results, labels, strict=True):
        if isinstance(result, Complex):
            cause = "it is complex, and only real tensors go to and from the IPU"
            raise CompileError([Problem(name, "output", cause, AS_REAL_WAY_OUT)])
        if not isinstance(result, ir.Value):
            raise MalformedProgram(f"its output {name!r} is not a tensor")
        if result.name != name or result.producer() is None or result in outputs:
            copy = ir.Value(name=name, type=result.type, shape=result.shape)
            nodes.append(ir.Node("", "Identity", [result], outputs=[copy], name=name))
            result = copy
        outputs.append(result)
    nodes = _live(nodes, outputs)
    graph = ir.Graph(inputs, outputs, nodes=nodes, name="paddle", opset_imports={"": OPSET})
    if any(node.domain == PADDLE for node in graph.all_nodes()):
        graph.opset_imports[PADDLE] = 1

    constants = (
        v for node in graph.all_nodes() for v in node.inputs if v and v.const_value is not None
    )
    weights, first = [], nodes[0]
    for value in dict.fromkeys(constants):
        if marks.PARAMETER.is_on(value):
            weights.append(value)
        else:
            literal = ir.node("Constant", [], {"value": value.const_value})
            graph.insert_before(first, literal)
            value.replace_all_uses_with(literal.outputs[0])

    value_name, node_name = UniqueNames(), UniqueNames()
    ports = dict.fromkeys([*inputs, *weights, *outputs])
    for value in ports:
        value.name = value_name(value.name or "")
    for body in (graph, *graph.subgraphs()):
        for value in (*body.inputs, *(v for node in body for v in node.outputs)):
            if value not in ports:
                value.name = value_name(value.name or "")
                if not (value.is_graph_input() or value.is_graph_output()):
                    value.type, value.shape = None, None  # ONNX's inference is the better source
        for node in body:
            node.name = node_name(node.name or node.op_type)
    for value in weights:
        graph.register_initializer(value)
    return ir.Model(graph, ir_version=_IR_VERSION, producer_name="ipu_bridge")


def _live(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[ir.Node]:
    """Rules ask for sizes and side results that turn out not to be needed."""
    kept = []
    for node in reversed(nodes):
        if any(value.uses() or value in outputs for value in node.outputs):
            kept.append(node)
        else:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
    return kept[::-1]
