"""Read a TinyMaix `.tmdl` model as ONNX that computes in real values.

The file is a header and a row of layers. Its edges are offsets into the runtime's activation
memory: a layer reads what the latest earlier layer wrote there. Tensors are NCHW in here, and NHWC
at the ends and wherever a layer depends on the order of elements.
"""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I8, I32, Array, DType
from ipu_bridge.base.files import checked_size
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.values import new_constant
from ipu_bridge.errors import FileError

MAX_BYTES = 256 * 2**20
_HEADER = struct.Struct("<4sBBHHHII4H4H28x")
_HEAD = struct.Struct("<HHIII4H4Hfifi")
_CONVOLUTION = struct.Struct("<6BH4BI4x3I")
_INT8, _FLOAT = 0, 2
_OTHER_TYPES = {1: "int16", 3: "fp16", 4: "fp8", 5: "fp8"}
_KINDS = ("conv", "pool", "dense", "softmax", "reshape", "depthwise", "add")
_RELU, _RELU6, _LAST_ACTIVATION = 1, 3, 5


class _Malformed(Exception):
    pass


class _Layer(NamedTuple):
    data: memoryview
    source: tuple[int, ...]  # height, width, channels
    result: tuple[int, ...]
    scale: float  # of the input
    zero: int


def read(path: Path) -> ir.Model:
    if checked_size(path, "the model") > MAX_BYTES:
        raise FileError(f"{path} is larger than a TinyMaix model may be, {MAX_BYTES >> 20} MiB.")
    reader = _Reader()
    try:
        return reader.model(memoryview(path.read_bytes()))
    except (_Malformed, struct.error) as error:
        cause = "it is cut short" if isinstance(error, struct.error) else error
        raise FileError(
            f"Cannot read the TinyMaix model {path}: in {reader.where}, {cause}."
        ) from None


def _need(condition: object, cause: str) -> None:
    if not condition:
        raise _Malformed(cause)


class _Reader:
    def __init__(self) -> None:
        self.where, self._name = "the header", "input"
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 13}, name="tinymaix")
        self._memory: dict[int, tuple[ir.Value, tuple[int, ...]]] = {}
        self._quantized = False

    def model(self, data: memoryview) -> ir.Model:
        _need(bytes(data[:4]) == b"MAIX", "the magic bytes MAIX are missing")
        _, kind, _, inputs, outputs, count, self._memory_size, _, *ports = _HEADER.unpack_from(data)
        _need(inputs != 256, "the numbers are big-endian; convert the model as little-endian")
        _need(
            kind in (_INT8, _FLOAT), f"the type is {_OTHER_TYPES.get(kind, kind)}, not int8 or fp32"
        )
        _need(
            inputs == outputs == 1, f"there are {inputs} inputs and {outputs} outputs, not one each"
        )
        _need(all(ports), "a size of the input or output is 0")
        self._quantized, shape = kind == _INT8, tuple(ports[1:4])
        image = ir.val("image", ir.DataType.FLOAT, ["batch", *shape])
        marks.DEFAULT_BATCH.set(image, 1)
        self._graph.inputs.append(image)
        self._memory[0] = (self._op("Transpose", image, perm=[0, 3, 1, 2]), shape)
        offset, results = _HEADER.size, []
        for index in range(count):
            self.where = f"layer {index} at offset {offset}"
            layer, y, is_output = self._layer(index, data[offset:])
            if index == 0 and self._quantized:
                marks.QUANTIZATION.set(image, (layer.scale, layer.zero + 128))
            results += [(y, layer.result)] * bool(is_output)
            offset += len(layer.data)
        self.where, self._name = "the file", "output"
        _need(offset == len(data), f"{len(data) - offset} bytes follow the last layer")
        _need(
            [shape for _, shape in results] == [tuple(ports[5:])], "no one layer gives the output"
        )
        sizes = ports[5:][-min(ports[4], 3) :]
        _need(math.prod(sizes) == math.prod(ports[5:]), "the output's rank does not fit its sizes")
        y = self._reshaped(results[0][0], sizes)
        y.name, y.dtype, y.shape = "output", ir.DataType.FLOAT, ir.Shape(["batch", *sizes])
        self._graph.outputs.append(y)
        return ir.Model(self._graph, ir_version=7, producer_name="ipu_bridge")

    def _layer(self, index: int, data: memoryview) -> tuple[_Layer, ir.Value, int]:
        kind, is_output, size, source, result, *shapes, scale, zero, _, _ = _HEAD.unpack_from(data)
        _need(kind < len(_KINDS), f"the layer type {kind} is unknown")
        _need(_HEAD.size <= size <= len(data), f"its size {size} does not fit the file")
        _need(all(shapes), "a size is 0")
        _need(not self._quantized or 0 < scale < math.inf, f"its scale is {scale}")
        layer = _Layer(data[:size], tuple(shapes[1:4]), tuple(shapes[5:]), scale, zero)
        end = result + math.prod(layer.result) * (1 if self._quantized else 4)
        _need(end <= self._memory_size, "its result is outside the activation memory")
        self._name, x = f"{_KINDS[kind]}_{index}", self._operand(source, layer)
        y, shape = getattr(self, f"_{_KINDS[kind]}")(x, layer)
        _need(tuple(shape) == layer.result, f"it gives {tuple(shape)}, but declares {layer.result}")
        y.name = self._graph[-1].name = self._name
        self._memory[result] = (y, layer.result)
        return layer, y, is_output

    def _operand(self, offset: int, layer: _Layer) -> ir.Value:
        _need(offset in self._memory, f"it reads the offset {offset}, which no layer wrote")
        value, shape = self._memory[offset]
        _need(math.prod(shape) == math.prod(layer.source), f"it reads {shape} as {layer.source}")
        return value if shape == layer.source else self._with_shape(value, layer.source)

    def _op(self, op_type: str, *operands: ir.Value | Array, **attrs: Any) -> ir.Value:
        name, inputs = f"{self._name}/{op_type}{len(self._graph)}", []
        for index, operand in enumerate(operands):
            if not isinstance(operand, ir.Value):
                operand = new_constant(np.asarray(operand), f"{name}/{index}")
                self._graph.register_initializer(operand)
            inputs.append(operand)
        self._graph.append(node := ir.node(op_type, inputs, attrs, name=name))
        node.outputs[0].name = name
        return node.outputs[0]

    def _reshaped(self, x: ir.Value, sizes: Any) -> ir.Value:
        """Taking the elements in NHWC order."""
        return self._op(
            "Reshape", self._op("Transpose", x, perm=[0, 2, 3, 1]), np.array([0, *sizes])
        )

    def _with_shape(self, x: ir.Value, shape: tuple[int, ...]) -> ir.Value:
        return self._op("Transpose", self._reshaped(x, shape), perm=[0, 3, 1, 2])

    def _parameters(
        self, layer: _Layer, offsets: Any, shape: tuple[int, ...], scale_count: int
    ) -> tuple[ir.Value | Array, Array]:
        def array(offset: int, element: DType, count: int) -> Array:
            inside = _HEAD.size <= offset <= len(layer.data) - count * element.itemsize
            _need(inside, f"the array at its offset {offset} is outside it")
            return np.frombuffer(layer.data, element, count, offset)

        weight = array(offsets[1], I8 if self._quantized else F32, math.prod(shape)).reshape(shape)
        if not self._quantized:
            return weight, array(offsets[2], F32, shape[0])
        scales = np.resize(array(offsets[0], F32, scale_count), shape[0])
        _need(np.isfinite(scales).all(), "a weight scale is not finite")
        # The stored bias has the input's zero point folded in, which real values do not have.
        sums = weight.reshape(shape[0], -1).sum(axis=1, dtype=float)
        bias = (array(offsets[2], I32, shape[0]) + layer.zero * sums) * scales * layer.scale
        return self._op("DequantizeLinear", weight, scales, axis=0), bias.astype(F32)

    def _conv(self, x: ir.Value, layer: _Layer, depthwise: bool = False) -> tuple[ir.Value, Any]:
        fields = _CONVOLUTION.unpack_from(layer.data, _HEAD.size)
        kernel, strides, dilations = (list(fields[i : i + 2][::-1]) for i in (0, 2, 4))
        activation, top, bottom, left, right, multiplier, *offsets = fields[6:]
        _need(all(fields[:6]), "a kernel size, stride or dilation is 0")
        _need(activation <= _LAST_ACTIVATION, f"the activation {activation} is unknown")
        (*field, channels), filters = layer.source, layer.result[2]
        groups = channels if depthwise or multiplier else 1
        _need(filters % groups == 0, f"{filters} filters do not divide among {groups} channels")
        parameters = self._parameters(
            layer, offsets, (filters, channels // groups, *kernel), filters
        )
        window = {"strides": strides, "dilations": dilations, "pads": [top, left, bottom, right]}
        y = self._op("Conv", x, *parameters, group=groups, **window)
        # As TinyMaix runs them: ReLU6 has no ceiling in float models, and other codes do nothing.
        if activation == _RELU6 and self._quantized:
            y = self._op("Clip", y, np.array(0, F32), np.array(6, F32))
        elif activation in (_RELU, _RELU6):
            y = self._op("Relu", y)
        padded = np.add(field, [top + bottom, left + right])
        counts = (padded - (np.array(kernel) - 1) * dilations - 1) // strides + 1
        return y, (*counts.tolist(), filters)

    def _depthwise(self, x: ir.Value, layer: _Layer) -> tuple[ir.Value, Any]:
        return self._conv(x, layer, depthwise=True)

    def _dense(self, x: ir.Value, layer: _Layer) -> tuple[ir.Value, Any]:
        shape = (layer.result[2], math.prod(layer.source))
        parameters = self._parameters(
            layer, struct.unpack_from("<3I", layer.data, _HEAD.size), shape, 1
        )
        y = self._op("Gemm", self._reshaped(x, [-1]), *parameters, transB=1)
        return self._op("Reshape", y, np.array([0, -1, 1, 1])), (1, 1, shape[0])

    def _pool(self, x: ir.Value, layer: _Layer) -> tuple[ir.Value, Any]:
        return self._op("GlobalAveragePool", x), (1, 1, layer.source[2])

    def _softmax(self, x: ir.Value, layer: _Layer) -> tuple[ir.Value, Any]:
        return self._op("Softmax", x, axis=1), layer.source

    def _reshape(self, x: ir.Value, layer: _Layer) -> tuple[ir.Value, Any]:
        _need(
            math.prod(layer.source) == math.prod(layer.result), "it changes the number of elements"
        )
        return self._with_shape(x, layer.result), layer.result

    def _add(self, x: ir.Value, layer: _Layer) -> tuple[ir.Value, Any]:
        (other,) = struct.unpack_from("<I", layer.data, _HEAD.size)
        return self._op("Add", x, self._operand(other, layer)), layer.source
