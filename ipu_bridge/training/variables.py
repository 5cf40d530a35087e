"""Which of a source model's initializers training changes."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect import marks
from ipu_bridge.errors import OptionError

_LOOKS_LIKE_A_MASK = 1e4
# From this operand on, these operators take settings and not weights.
_SETTINGS_FROM = {
    **dict.fromkeys(["Clip", "Dropout", "Pad", "Resize", "Upsample", "OneHot"], 1),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"], 1),
    "Range": 0,
}
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_LAYERS = _PRODUCTS | {"PRelu", "BatchNormalization", "InstanceNormalization"}


class Variables(NamedTuple):
    weights: dict[str, Array]
    statistics: dict[str, Array]  # BatchNorm's running means and variances


def find_variables(graph: ir.Graph, frozen: Collection[str]) -> Variables:
    """`frozen` holds names, or patterns with * and ?."""
    found = Variables({}, {})
    for name, value in graph.initializers.items():
        if value.const_value is not None and value.const_value.dtype.is_floating_point():
            if any(
                use.node.op_type == "BatchNormalization" and use.idx > 2 for use in value.uses()
            ):
                found.statistics[name] = value.const_value.numpy()
            elif _is_weight(value, value.const_value.numpy()):
                found.weights[name] = value.const_value.numpy()
    for pattern in frozen:
        names = list(_matching(pattern, graph.initializers))
        if not names:
            raise OptionError(
                f"frozen: nothing matches {pattern!r}. The weights begin {list(found.weights)[:8]}."
            )
        for name in names:
            found.weights.pop(name, None)
            found.statistics.pop(name, None)
    if not found.weights:
        raise OptionError("The model has no weights to train: none is a float that is not frozen.")
    return found


def _matching(pattern: str, names: Collection[str]) -> Iterator[str]:
    return (name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern))


def _is_weight(value: ir.Value, data: Array) -> bool:
    """Paddle says which are. ONNX does not, and exporters store masks and epsilons the same way."""
    if marks.PARAMETER.is_on(value):
        return marks.PARAMETER.get(value) == "learnt" and bool(value.uses())
    uses = value.uses()
    if not uses or any(
        use.idx >= _SETTINGS_FROM.get(use.node.op_type, use.idx + 1) for use in uses
    ):
        return False
    if data.size == 1:
        return data.ndim > 0 and any(_is_layer_or_its_bias(use.node) for use in uses)
    return data.size > 0 and max(-np.min(data), np.max(data)) < _LOOKS_LIKE_A_MASK


def _is_layer_or_its_bias(node: ir.Node) -> bool:
    follows = node.op_type == "Add" and any(map(_has_one_channel, node.predecessors()))
    return follows or node.op_type in _LAYERS


def _has_one_channel(node: ir.Node) -> bool:
    """One number added to several channels is no bias, but a constant such as hardswish's 3."""
    if node.op_type not in _PRODUCTS or not (weight := node.inputs[1]):
        return False
    if (source := weight.producer()) and source.op_type == "Transpose":
        stored = source.inputs[0].const_value if source.inputs[0] else None
        return stored is not None and stored.shape[0] == 1
    if weight.const_value is None:
        return False
    first = node.op_type == "Conv" or node.attributes.get_int("transB")
    axis = 0 if first else 1 if node.op_type == "ConvTranspose" else -1
    shape = weight.const_value.shape
    return len(shape) < 2 or shape[axis] == 1
