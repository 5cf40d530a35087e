"""The meaning of every dialect operator, `ai.graphcore` included, in standard ONNX.

ONNX Runtime does the arithmetic for the simulator and for constant folding. It is given opset 20,
which has fast kernels for what `ai.graphcore` provides.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ipu_bridge.dialect.values import F32, Array, Dims, DType, onnx_code

_OPSET = 20
_IR_VERSION = 9
# Larger constants reach ONNX Runtime by reference, which spares a copy and protobuf's size limit.
_INLINE_BYTES = 1024
# These rewrites change results.
_UNSAFE_OPTIMIZERS = [
    "Pad_Fusion",  # merges zero padding into MaxPool, whose own padding is not zero
    "GemmTransposeFusion",  # loses a product that is both transposed and an output
    # These take arithmetic that only resembles a normalisation for one.
    "LayerNormFusionL1",
    "LayerNormFusionL2",
    "SimplifiedLayerNormFusion",
]


class StandardGraph:
    """A graph in standard ONNX, written node by node. Values are referred to by name."""

    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", _OPSET)]
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
        self._graph = self._model.graph
        self._graph.name = "graph"
        self._serial = itertools.count()
        self._referenced: dict[str, Array] = {}
        self.label = ""  # ONNX Runtime's errors quote it with the node that failed

    def _name(self) -> str:
        return f"v{next(self._serial)}"

    def input(self, element: DType, shape: Dims) -> str:
        name = self._name()
        self._graph.input.append(helper.make_tensor_value_info(name, onnx_code(element), shape))
        return name

    def output(self, value: str, element: DType, shape: Dims) -> str:
        self._graph.output.append(helper.make_tensor_value_info(value, onnx_code(element), shape))
        return value

    def constant(self, data: Any, element: Any = None) -> str:
        name, array = self._name(), np.asarray(data, element)
        if array.nbytes <= _INLINE_BYTES:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        tensor = self._graph.initializer.add(name=name, data_type=onnx_code(array.dtype))
        tensor.dims.extend(array.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        self._referenced[name] = np.require(array, requirements=["C", "A"])
        return name

    def ints(self, numbers: Sequence[int]) -> str:
        return self.constant(numbers, np.int64)

    def multi(self, op_type: str, count: int, *inputs: str, **attrs: Any) -> list[str]:
        outputs = [self._name() for _ in range(count)]
        name = f"{outputs[0]}:{self.label}"
        node = self._graph.node.add(op_type=op_type, input=inputs, output=outputs, name=name)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attrs.items())
        return outputs

    def op(self, op_type: str, *inputs: str, **attrs: Any) -> str:
        return self.multi(op_type, 1, *inputs, **attrs)[0]

    def cast(self, value: str, element: DType) -> str:
        return self.op("Cast", value, to=onnx_code(element))

    def reshape(self, value: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", value, self.ints(shape))

    def dialect(
        self,
        op_type: str,
        inputs: Sequence[str],
        attrs: Mapping[str, Any],
        shapes: Sequence[Dims],
    ) -> list[str]:
        """Write a dialect node whose floats are float32 and whose results have these shapes."""
        if meaning := _MEANINGS.get(op_type):
            result = meaning(self, shapes[0], *inputs, **attrs)
            return result if isinstance(result, list) else [result]
        attrs = dict(attrs)
        moved = [self.ints(attrs.pop(name)) for name in ("axes", "split") if name in attrs]
        return self.multi(op_type, len(shapes), *inputs, *moved, **attrs)

    def session(self, threads: int = 0, optimize: bool = True) -> ort.InferenceSession:
        options = quiet_session_options(threads, optimize)
        if self._referenced:
            values = [ort.OrtValue.ortvalue_from_numpy(a) for a in self._referenced.values()]
            options.add_external_initializers(list(self._referenced), values)
        return ort.InferenceSession(
            self._model.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=_UNSAFE_OPTIMIZERS,
            enable_fallback=False,
        )


def quiet_session_options(threads: int, optimize: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = threads
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _group_norm(
    out: StandardGraph,
    shape: Dims,
    x: str,
    scale: str,
    bias: str,
    *,
    num_groups: int,
    epsilon: float,
) -> str:
    """Only Y: the dialect leaves the two statistics to PopART's own gradient."""
    if len(shape) == 2 and num_groups == 1:
        return out.op("LayerNormalization", x, scale, bias, epsilon=epsilon)
    size = int(np.prod(shape[1:])) // num_groups
    ones = out.constant(np.ones(size, F32))
    normal = out.op("LayerNormalization", out.reshape(x, [-1, size]), ones, epsilon=epsilon)
    per_channel = [-1] + [1] * (len(shape) - 2)
    scaled = out.op("Mul", out.reshape(normal, shape), out.reshape(scale, per_channel))
    return out.op("Add", scaled, out.reshape(bias, per_channel))


def _tanh_gelu(out: StandardGraph, _: Dims, x: str) -> str:
    """As x / (1 + exp(-2u)): ONNX Runtime's 1 + tanh(u) loses the negative tail."""
    gain = -2 * np.sqrt(2 / np.pi)
    cubic, linear, one = (out.constant(c, F32) for c in (0.044715 * gain, gain, 1))
    slope = out.op("Add", out.op("Mul", out.op("Mul", x, x), cubic), linear)
    return out.op("Div", x, out.op("Add", out.op("Exp", out.op("Mul", x, slope)), one))


def _stepped(out: StandardGraph, x: str, steps: Mapping[int, int]) -> str:
    far = np.iinfo(np.int64).max - 1
    starts = [0 if step > 0 else -1 for step in steps.values()]
    ends = [far if step > 0 else -far for step in steps.values()]
    return out.op("Slice", x, *map(out.ints, (starts, ends, [*steps], [*steps.values()])))


def _scatter_reduce(
    out: StandardGraph, _: Dims, updates: str, indices: str, x: str, **attrs: Any
) -> str:
    reduction = attrs["reduction"].replace("sum", "add")
    return out.op("ScatterElements", x, indices, updates, axis=attrs["axis"], reduction=reduction)


_MEANINGS: dict[str, Callable[..., str | list[str]]] = {
    "Gelu": _tanh_gelu,
    "GeluErf": lambda out, _, x: out.op("Gelu", x),
    "Swish": lambda out, _, x: out.op("Mul", x, out.op("Sigmoid", x)),
    "NearbyInt": lambda out, _, x: out.op("Round", x),
    "GroupNormalization": _group_norm,
    "Reverse": lambda out, _, x, dimensions: _stepped(out, x, dict.fromkeys(dimensions, -1)),
    "Subsample": lambda out, _, x, strides: _stepped(out, x, dict(enumerate(strides))),
    "ScatterReduce": _scatter_reduce,
}
