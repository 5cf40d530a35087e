"""Write a graph in standard ONNX, and open it in ONNX Runtime.

ONNX Runtime does the arithmetic for the simulator and for constant folding. It is given opset 20,
which has fast kernels for what `ai.graphcore` provides.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.base.forks import never_free_in_child
from ipu_bridge.dialect.pieces import SessionChain
from ipu_bridge.dialect.runtime_rewrites import UNSAFE, disabled_rewrites
from ipu_bridge.dialect.values import onnx_code

_OPSET = 20
_IR_VERSION = 9
_RUNTIME_DOMAIN = "com.microsoft"
_RUNTIME_OPERATORS = ("FusedMatMul", "MultiHeadAttention", "RotaryEmbedding")
# Larger constants reach ONNX Runtime by reference, which spares a copy and protobuf's size limit.
_INLINE_BYTES = 1024
# Pieces share no memory and nothing is fused across a cut, so only very large graphs are cut.
_MOST_NODES_UNCUT = 8_000
_NODES_PER_PIECE = 1_000


class _Session(ort.InferenceSession):  # type: ignore[misc]
    def _validate_input(self, feed_input_names: Sequence[str]) -> None:
        """Skipped, because the run itself fails on a missing input.

        ONNX Runtime searches a list for each input at every run. In training every weight is an
        input, so that time would grow with the square of their number.
        """


class StandardGraph:
    """A graph in standard ONNX, written node by node. Values are referred to by name."""

    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", _OPSET)]
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
        self._graph = self._model.graph
        self._graph.name = "graph"
        self._scope = self._graph  # takes the nodes: the graph, or the body of a loop in it
        self._serial = itertools.count()
        self._referenced: dict[str, Array] = {}
        self._inlined: dict[tuple[DType, Dims, bytes], str] = {}
        self._results: dict[Hashable, list[str]] = {}
        self._op_types: set[str] = set()
        self._written: set[str] = set()  # the results of all nodes
        self._unused_results: set[str] = set()
        self._taken_by_outputs: set[str] = set()
        self.unwanted_rewrites: list[str] = []  # by ONNX Runtime's names
        self.drops_unread_nodes = False  # ONNX Runtime would run them
        self.label = ""  # ONNX Runtime's errors quote it with the node that failed

    @property
    def is_in_loop(self) -> bool:
        return self._scope is not self._graph

    def _name(self) -> str:
        return f"v{next(self._serial)}"

    def input(self, element: DType, shape: Dims) -> str:
        # ONNX Runtime compares every operand with every input, quickly if their lengths differ.
        name = f"graph_input_{len(self._graph.input)}"
        self._graph.input.append(helper.make_tensor_value_info(name, onnx_code(element), shape))
        return name

    def output(self, value: str, element: DType, shape: Dims) -> str:
        """Returns the output's name, which is that of a copy if the value cannot be one."""
        if value in self._taken_by_outputs or value not in self._written:
            value = self._copy(value)
        self._taken_by_outputs.add(value)
        self._unused_results.discard(value)
        self._graph.output.append(helper.make_tensor_value_info(value, onnx_code(element), shape))
        return value

    def unshared(self, value: str) -> str:
        """The value as a node's result that nothing reads yet, copied only if it is not one."""
        return value if value in self._unused_results else self._copy(value)

    def constant(self, data: Any, element: Any = None) -> str:
        array = np.asarray(data, element)
        if array.nbytes <= _INLINE_BYTES:
            return self._inline_constant(array)
        name = self._name()
        tensor = self._graph.initializer.add(name=name, data_type=onnx_code(array.dtype))
        tensor.dims.extend(array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        self._referenced[name] = np.require(array, requirements=["C", "A"])
        return name

    def _inline_constant(self, array: Array) -> str:
        """Equal constants are written once: ONNX Runtime is slow to merge thousands of them."""
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._inlined:
            self._inlined[key] = self._name()
            self._graph.initializer.append(numpy_helper.from_array(array, self._inlined[key]))
        return self._inlined[key]

    def ints(self, numbers: Sequence[int]) -> str:
        return self.constant(numbers, np.int64)

    def multi(self, op_type: str, count: int, *inputs: str, **attrs: Any) -> list[str]:
        """A node's results. All operators are pure, so a repeated node is not written again."""
        key = (op_type, count, inputs, *map(_attribute_key, attrs.items()))
        if key not in self._results:
            self._results[key] = self._write_node(op_type, count, inputs, attrs)
        return list(self._results[key])

    def _write_node(
        self, op_type: str, count: int, inputs: Sequence[str], attrs: Mapping[str, Any]
    ) -> list[str]:
        outputs = [self._name() for _ in range(count)]
        name = f"{outputs[0]}:{self.label}"
        node = self._scope.node.add(op_type=op_type, input=inputs, output=outputs, name=name)
        if op_type in _RUNTIME_OPERATORS:
            node.domain = _RUNTIME_DOMAIN
            if len(self._model.opset_import) == 1:
                self._model.opset_import.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))
        for key, value in attrs.items():
            if type(value) is int:  # the commonest kind, for which the helper is slow
                node.attribute.add(name=key, type=onnx.AttributeProto.INT, i=value)
            else:
                node.attribute.append(helper.make_attribute(key, value))
        self._op_types.add(op_type)
        self._unused_results.difference_update(inputs)
        self._unused_results.update(outputs)
        self._written.update(outputs)
        return outputs

    def loop(
        self,
        operands: Sequence[str],
        types: Sequence[tuple[DType, Dims]],
        write_body: Callable[[list[str]], tuple[list[str], list[str]]],
    ) -> list[str]:
        """The results of a Loop whose body takes inputs of these types.

        `write_body` gives the body's outputs, and the first values of any inputs that it adds.
        """
        body, outer = onnx.GraphProto(name=self._name()), (self._scope, self._results, self.label)
        self._scope, self._results = body, dict(self._results)
        outputs, more = write_body([self.body_input(*kind) for kind in types])
        body.output.extend([onnx.ValueInfoProto(name=self._copy(name)) for name in outputs])
        self._scope, self._results, self.label = outer
        return self._write_node("Loop", len(outputs) - 1, [*operands, *more], {"body": body})

    def body_input(self, element: DType, shape: Dims) -> str:
        """Add an input to the body that is being written."""
        name = self._name()
        self._scope.input.append(helper.make_tensor_value_info(name, onnx_code(element), shape))
        return name

    def _copy(self, value: str) -> str:
        return self._write_node("Identity", 1, [value], {})[0]

    def op(self, op_type: str, *inputs: str, **attrs: Any) -> str:
        return self.multi(op_type, 1, *inputs, **attrs)[0]

    def cast(self, value: str, element: DType) -> str:
        return self.op("Cast", value, to=onnx_code(element))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, self.ints(shape))

    def times_transposed(self, a: str, b: str) -> str:
        """A MatMul with the last two axes of `b` swapped, which is not copied for that."""
        return self.op("FusedMatMul", a, b, transB=1)

    def _drop_unread_nodes(self) -> None:
        graph, read = self._graph, {output.name for output in self._graph.output}
        for index in reversed(range(len(graph.node))):
            if read.isdisjoint(graph.node[index].output):
                del graph.node[index]
            else:
                read.update(_all_operands(graph.node[index]))
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in read:
                del graph.initializer[index]

    def session(self, threads: int = 0, optimize: bool = True) -> ort.InferenceSession:
        """A very large graph gives a `SessionChain`, which has only `run`."""
        if self.drops_unread_nodes:
            self._drop_unread_nodes()
        is_small = len(self._graph.node) <= _MOST_NODES_UNCUT
        # A cut would not see what the body of a loop reads.
        if is_small or "Loop" in self._op_types or self._shares_a_large_constant():
            return self._open(self._model, quiet_session_options(threads, optimize))

        def open_piece(piece: onnx.ModelProto) -> ort.InferenceSession:
            options = quiet_session_options(threads, optimize)
            # Each piece has its own threads, which must leave the cores to those of the next.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            return self._open(piece, options)

        return SessionChain(self._model, _NODES_PER_PIECE, open_piece)

    def _shares_a_large_constant(self) -> bool:
        """Every piece that reads such a constant would hold its own copy."""
        reads = [x for node in self._graph.node for x in node.input if x in self._referenced]
        return len(set(reads)) < len(reads)

    def _open(self, model: onnx.ModelProto, options: ort.SessionOptions) -> ort.InferenceSession:
        if names := [t.name for t in model.graph.initializer if t.name in self._referenced]:
            values = [ort.OrtValue.ortvalue_from_numpy(self._referenced[name]) for name in names]
            options.add_external_initializers(names, values)
        session = _Session(
            model.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=disabled_rewrites(self._op_types) + self.unwanted_rewrites,
            enable_fallback=False,
        )
        never_free_in_child(session)
        return session


def _all_operands(node: onnx.NodeProto) -> Iterator[str]:
    """With those of the nodes in a loop's body."""
    yield from node.input
    for attribute in node.attribute if node.op_type == "Loop" else ():
        for inner in attribute.g.node:
            yield from _all_operands(inner)


def _attribute_key(attribute: tuple[str, Any]) -> Hashable:
    name, value = attribute
    if type(value) is int:
        return attribute
    return helper.make_attribute(name, value).SerializeToString()


def host_session(model: bytes, optimize: bool = True) -> ort.InferenceSession:
    """Open part of a user's own model, which was not written by a `StandardGraph`."""
    session = ort.InferenceSession(
        model,
        quiet_session_options(threads=0 if optimize else 1, optimize=optimize),
        providers=["CPUExecutionProvider"],
        disabled_optimizers=list(UNSAFE),
        enable_fallback=False,
    )
    never_free_in_child(session)
    return session


def quiet_session_options(threads: int, optimize: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options
