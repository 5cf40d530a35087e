"""Write a graph in standard ONNX, and open it in ONNX Runtime.

ONNX Runtime does the arithmetic for the simulator and for constant folding. It is given opset 20,
which has fast kernels for what `ai.graphcore` provides.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ipu_bridge.base.dtypes import Array, Dims, DType
from ipu_bridge.dialect.values import onnx_code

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
