"""Which of a source model's tensors training changes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import Array
from ipu_bridge.dialect import marks
from ipu_bridge.frontends.one_element import resembles_a_parameter

_LOOKS_LIKE_A_MASK = 1e4
# From this operand on, these operators take settings and not weights.
_SETTINGS_FROM = {
    **dict.fromkeys(["Clip", "Dropout", "Pad", "Resize", "Upsample", "OneHot"], 1),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"], 1),
    "Range": 0,
}
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_LAYERS = _PRODUCTS | {"PRelu", "BatchNormalization", "InstanceNormalization"}


@dataclass(frozen=True)
class Parameter:
    """A float tensor that a model stores."""

    # A statistic is BatchNorm's running mean or variance. An unused one is not in the graph.
    kind: Literal["learnt", "statistic", "frozen", "unused"]
    data: Array
    # ONNX does not say what a weight is, and outside a layer's operands we can only guess.
    is_guessed: bool = False
    may_be_learnt: bool = False  # it has one element and is frozen, but looks like a parameter
    copy_of: str | None = None  # the tensor that a statistic was stored in, with something else
    # What a live parameter can set for itself, in place of the optimizer's settings.
    rate_factor: float = 1.0
    regularizer: tuple[str, float | None] | None = None  # its class, and its strength
    is_clipped: bool = True
    is_registered: bool = True  # a tensor that a hook computes is not in the state_dict


def parameters_of(graph: ir.Graph, frozen: Collection[str] = ()) -> dict[str, Parameter]:
    """`frozen` names the tensors that the source holds still, whatever they look like."""
    found = {}
    for name, value in graph.initializers.items():
        if value.const_value is None or not value.const_value.dtype.is_floating_point():
            continue
        data, uses = value.const_value.numpy(), value.uses()
        if name in frozen:
            found[name] = Parameter("frozen", data)
        elif _is_statistic(value):
            found[name] = Parameter("statistic", data, copy_of=marks.COPY_OF.get(value))
        elif marks.PARAMETER.is_on(value) or not uses:
            is_learnt = marks.PARAMETER.get(value) == "learnt" and bool(uses)
            found[name] = Parameter("learnt" if is_learnt else "frozen", data)
        elif _looks_like_a_weight(value, data):
            in_layer = data.size > 1 and any(use.node.op_type in _LAYERS for use in uses)
            found[name] = Parameter("learnt", data, is_guessed=not in_layer)
        else:
            is_lone = data.size == 1 and not _is_setting(value)
            doubtful = is_lone and resembles_a_parameter(value, float(data.item()))
            found[name] = Parameter("frozen", data, is_guessed=True, may_be_learnt=doubtful)
    return found


def _is_statistic(value: ir.Value) -> bool:
    places = [use.idx for use in value.uses() if use.node.op_type == "BatchNormalization"]
    return bool(places) and min(places) > 2


def _is_setting(value: ir.Value) -> bool:
    return any(use.idx >= _SETTINGS_FROM.get(use.node.op_type, use.idx + 1) for use in value.uses())


def _looks_like_a_weight(value: ir.Value, data: Array) -> bool:
    """Exporters store masks and epsilons as they store weights."""
    uses = value.uses()
    if _is_setting(value):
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
