"""Put the conversion of uint8 images in front of a source model."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, I8, U8
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.values import dtype, new_constant
from ipu_bridge.errors import OptionError
from ipu_bridge.frontends.preprocess import Preprocess

_FACTOR_AND_SHIFT = {"0..1": (1 / 255, 0), "-1..1": (2 / 255, -1), "0..255": (1, 0)}


def take_bytes(graph: ir.Graph, name: str, preprocess: Preprocess) -> None:
    """Make an input uint8, and convert it with nodes that mean the same in every opset."""
    position, real = next((i, v) for i, v in enumerate(graph.inputs) if v.name == name)
    shape: list[Any] | None = None if real.shape is None else list(real.shape)
    nodes: list[ir.Node] = []
    factor, shift = _FACTOR_AND_SHIFT.get(preprocess.scale) or _own_quantization(real)
    mean, std = np.array(preprocess.mean), np.array(preprocess.std)
    factors, shifts, axis = factor / std, (shift - mean) / std, 0
    if preprocess.layout or preprocess.reverse_channels or max(mean.size, std.size) > 1:
        axis = _channel_axis(name, shape, preprocess, {mean.size, std.size} - {1})

    def op(op_type: str, x: ir.Value, operand: Any = None, **attrs: Any) -> ir.Value:
        label, inputs = f"{name}/preprocess/{op_type}{len(nodes)}", [x]
        if operand is not None:
            inputs.append(new_constant(operand, f"{label}/operand"))
            graph.register_initializer(inputs[-1])
        nodes.append(ir.node(op_type, inputs, attrs, name=label))
        nodes[-1].outputs[0].name = label
        return nodes[-1].outputs[0]

    x = image = ir.Value(name=name, type=ir.TensorType(ir.DataType.UINT8), shape=real.shape)
    if shape and preprocess.layout:
        order = axis_order(len(shape), preprocess)
        image.shape = ir.Shape([shape[index] for index in np.argsort(order)])
        x = op("Transpose", x, perm=order)
    if shape and preprocess.reverse_channels:
        x = op("Gather", x, np.arange(shape[axis])[::-1].copy(), axis=axis)
    per_channel = [-1] + [1] * (len(shape or ()) - axis - 1)
    x = op("Cast", x, to=ir.DataType.FLOAT.value)
    for op_type, numbers in (("Mul", factors), ("Add", shifts)):
        x = op(op_type, x, numbers.astype(F32).reshape(per_channel if numbers.size > 1 else []))
    x = op("Cast", x, to=int(real.dtype or 0))
    real.replace_all_uses_with(x, replace_graph_outputs=True)
    graph.inputs[position] = image
    graph.insert_before(graph[0], nodes) if len(graph) else graph.extend(nodes)


def axis_order(rank: int, preprocess: Preprocess) -> list[int]:
    """The permutation that takes the bytes' axes to the model's."""
    order = list(range(rank))
    if rank >= 3 and preprocess.layout == "nhwc_to_nchw":
        order.insert(rank - 3, order.pop())
    elif rank >= 3 and preprocess.layout == "nchw_to_nhwc":
        order.append(order.pop(rank - 3))
    return order


def _channel_axis(
    name: str, shape: list[Any] | None, preprocess: Preprocess, counts: set[int]
) -> int:
    """The axis of the channels, in the model's own layout."""
    if shape is None or len(shape) not in (3, 4):
        raise OptionError(f"preprocess: the input {name!r} is no image; it needs 3 or 4 axes.")
    first, last = len(shape) - 3, len(shape) - 1
    axes = {None: [first, last], "nhwc_to_nchw": [first], "nchw_to_nhwc": [last]}[preprocess.layout]
    sizes = counts or (range(1, 5) if preprocess.reverse_channels else None)
    fitting = [axis for axis in axes if sizes is None or shape[axis] in sizes]
    if len(fitting) != 1 or len(counts) > 1:
        raise OptionError(
            f"preprocess: cannot tell which axis of the input {name!r}, {ir.Shape(shape)}, has the "
            "channels. Give mean and std one number for each channel."
        )
    return fitting[0]


def _own_quantization(value: ir.Value) -> tuple[float, float]:
    found = marks.QUANTIZATION.get(value)
    for node in value.consumers():
        known = [ir.convenience.get_const_tensor(v) for v in node.inputs[1:] if v]
        if node.op_type == "QuantizeLinear" and all(t is not None and t.size == 1 for t in known):
            scale, zero = (*(t.numpy() for t in known if t is not None), np.zeros((), U8))[:2]
            if zero.dtype in (I8, U8):
                found = (scale.item(), zero.item() + 128 * (zero.dtype == I8))
    if found is None:
        raise OptionError(
            f"preprocess: the model does not quantise its input {value.name!r} ({dtype(value)}) to "
            "bytes. Choose another scale."
        )
    return found[0], -found[0] * found[1]
