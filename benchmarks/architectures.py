"""Graphs of well-known architectures, from their sizes. The weights are never read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.dialect.absent import AbsentTensor

_LARGEST_FILLED = 2**16
_WORD_HEADS = ("lm", "language", "pretraining", "generation", "causal", "logits", "vocab")


class Unbuildable(Exception):
    """The description is not of an architecture that is known here."""


class Network:
    def __init__(self, dtype: str, opset: int = 20, has_matrices: bool = True) -> None:
        """Without the matrices' data a model is lowered faster, but cannot be trained."""
        self.dtype, self._has_matrices = np.dtype(dtype), has_matrices
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="workload")
        self._serial = itertools.count()

    def input(self, shape: Sequence[int], dtype: Any = None) -> ir.Value:
        kind = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype or self.dtype)))
        self.graph.inputs.append(
            ir.Value(name=f"x{next(self._serial)}", type=kind, shape=ir.Shape(shape))
        )
        return self.graph.inputs[-1]

    def weight(self, *shape: int, dtype: Any = None) -> ir.Value:
        # Lowering would drop what adds zero or multiplies by one. Large zeros take no memory.
        element = np.dtype(dtype or self.dtype)
        if element.kind == "f" and math.prod(shape) <= _LARGEST_FILLED:
            # Sums that grew from layer to layer would be kept in float32, which no record was.
            terms = math.prod(shape) / min(shape) if len(shape) > 1 else 1
            data = (np.linspace(0.5, 0.75, math.prod(shape)) / terms).astype(element).reshape(shape)
        else:
            data = (np.ones if len(shape) < 2 else np.zeros)(shape, element)
        is_stored = self._has_matrices or len(shape) < 2
        tensor = ir.Tensor(data) if is_stored else AbsentTensor(element, shape)
        value = ir.Value(name=f"weight{next(self._serial)}", const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def constant(self, data: Any, dtype: Any = np.int64) -> ir.Value:
        return self.op("Constant", value=ir.Tensor(np.asarray(data, dtype)))

    def op(self, op_type: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attrs, name=f"{op_type}{next(self._serial)}")
        self.graph.append(node)
        return node.outputs[0]

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", x, self.constant(shape))

    def linear(self, x: ir.Value, features: int, results: int) -> ir.Value:
        return self.op(
            "Add", self.op("MatMul", x, self.weight(features, results)), self.weight(results)
        )

    def layer_norm(self, x: ir.Value, features: int) -> ir.Value:
        return self.op("LayerNormalization", x, self.weight(features), self.weight(features))

    def conv_norm(
        self, x: ir.Value, channels: int, filters: int, kernel: int, stride: int = 1, group: int = 1
    ) -> ir.Value:
        weight = self.weight(filters, channels // group, kernel, kernel)
        y = self.op("Conv", x, weight, strides=[stride] * 2, pads=[kernel // 2] * 4, group=group)
        return self.op("BatchNormalization", y, *(self.weight(filters) for _ in range(4)))

    def model(self, *outputs: ir.Value) -> ir.Model:
        self.graph.outputs.extend(outputs)
        return ir.Model(self.graph, ir_version=10)


def build(
    sizes: Mapping[str, Any],
    batch: int,
    dtype: str,
    input_dtype: str | None = None,
    has_matrices: bool = True,
) -> tuple[ir.Model, list[str]]:
    """The model, and for a transformer the name of the first node of each layer and the head."""
    net, arch = Network(dtype, has_matrices=has_matrices), sizes.get("arch", "")
    if "operand_shapes" in sizes:
        y, *others = map(net.input, sizes["operand_shapes"])
        for other in others:
            y = net.op("MatMul", y, other)
        return net.model(y), []
    if arch in ("resnet50", "resnext50-32x4d"):
        image = _image(net, sizes, batch, input_dtype)
        return net.model(_resnet50(net, image, sizes, 32 if "next" in arch else 1)), []
    if {"layers", "hidden", "heads"} <= sizes.keys() and not sizes.keys().isdisjoint(
        {"seq_len", "patch"}
    ):
        return _transformer(net, sizes, batch, input_dtype)
    raise Unbuildable(arch)


def _image(net: Network, sizes: Mapping[str, Any], batch: int, dtype: str | None) -> ir.Value:
    image = net.input([batch, *sizes.get("image", (3, 224, 224))], dtype)
    return net.op("Cast", image, to=int(ir.DataType.from_numpy(net.dtype)))


def _resnet50(net: Network, x: ir.Value, sizes: Mapping[str, Any], groups: int) -> ir.Value:
    x = net.op("Relu", net.conv_norm(x, sizes.get("image", [3])[0], 64, 7, 2))
    x, channels = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        inner, outer = (128 if groups > 1 else 64) << stage, 256 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = net.op("Relu", net.conv_norm(x, channels, inner, 1))
            y = net.op("Relu", net.conv_norm(y, inner, inner, 3, stride, groups))
            y = net.conv_norm(y, inner, outer, 1)
            shortcut = x if block else net.conv_norm(x, channels, outer, 1, stride)
            x, channels = net.op("Relu", net.op("Add", y, shortcut)), outer
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    return net.linear(pooled, channels, sizes.get("classes", 1000))


def _transformer(
    net: Network, sizes: Mapping[str, Any], batch: int, input_dtype: str | None
) -> tuple[ir.Model, list[str]]:
    hidden, table, mask = sizes["hidden"], None, None
    if "patch" in sizes:
        patch, (channels, height, width) = sizes["patch"], sizes.get("image", (3, 224, 224))
        length, image = (
            (height // patch) * (width // patch) + 1,
            _image(net, sizes, batch, input_dtype),
        )
        x = net.op("Conv", image, net.weight(hidden, channels, patch, patch), strides=[patch] * 2)
        x = net.op("Transpose", net.reshape(x, batch, hidden, -1), perm=[0, 2, 1])
        token = net.op("Expand", net.weight(hidden), net.constant([batch, 1, hidden]))
        x = net.op("Concat", token, x, axis=1)
    else:
        length, table = sizes["seq_len"], net.weight(sizes.get("vocab", 30522), hidden)
        x = net.op("Gather", table, net.input([batch, length], np.int32))
        causal = "gpt" in sizes.get("arch", "")
        mask = (
            net.constant(np.triu(np.full((length, length), -1e4), 1), net.dtype)
            if causal
            else net.input([batch, 1, 1, length])
        )
    x, starts = net.layer_norm(net.op("Add", x, net.weight(length, hidden)), hidden), []
    for _ in range(sizes["layers"]):
        before = net.graph[-1]
        x = _encoder_layer(net, x, mask, sizes, (batch, length))
        starts.append(
            next(n.name or "" for n in before.outputs[0].consumers() if n.op_type == "MatMul")
        )
    y = _head(net, x, table, sizes, length)
    return net.model(y), [*starts, *(node.name or "" for node in x.consumers())]


def _encoder_layer(
    net: Network,
    x: ir.Value,
    mask: ir.Value | None,
    sizes: Mapping[str, Any],
    rows: tuple[int, int],
) -> ir.Value:
    hidden, heads = sizes["hidden"], sizes["heads"]
    packed = net.reshape(net.linear(x, hidden, 3 * hidden), *rows, 3 * heads, -1)

    def part(index: int, perm: list[int]) -> ir.Value:
        bounds = (net.constant([n]) for n in (index * heads, (index + 1) * heads, 2))
        return net.op("Transpose", net.op("Slice", packed, *bounds), perm=perm)

    query = net.op("Mul", part(0, [0, 2, 1, 3]), net.constant((hidden / heads) ** -0.5, net.dtype))
    scores = net.op("MatMul", query, part(1, [0, 2, 3, 1]))
    weights = net.op("Softmax", scores if mask is None else net.op("Add", scores, mask))
    mixed = net.op("Transpose", net.op("MatMul", weights, part(2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    attended = net.linear(net.reshape(mixed, *rows, hidden), hidden, hidden)
    x, inner = net.layer_norm(net.op("Add", x, attended), hidden), sizes.get("ffn", 4 * hidden)
    activation = "Relu" if sizes.get("activation") == "relu" else "Gelu"
    y = net.linear(net.op(activation, net.linear(x, hidden, inner)), inner, hidden)
    return net.layer_norm(net.op("Add", x, y), hidden)


def _head(
    net: Network, x: ir.Value, table: ir.Value | None, sizes: Mapping[str, Any], length: int
) -> ir.Value:
    head = str(sizes.get("head", "classification" if table is None else "none")).lower()
    if table is not None and any(word in head for word in _WORD_HEADS):
        if head in ("pretraining", "mlm"):  # only the masked positions are predicted
            x = net.op("Gather", x, net.input([max(1, round(0.15 * length))], np.int32), axis=1)
        return net.op("MatMul", x, net.op("Transpose", table))
    if head == "qa":
        return net.linear(x, sizes["hidden"], 2)
    if head == "none":
        return x
    return net.linear(
        net.op("Gather", x, net.constant(0), axis=1), sizes["hidden"], sizes.get("classes", 2)
    )
