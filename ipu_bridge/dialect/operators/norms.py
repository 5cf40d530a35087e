"""Normalisations, and dropout."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ipu_bridge.base.dtypes import (
    BOOL,
    F32,
    Dims,
)
from ipu_bridge.dialect.operators import axis_rules
from ipu_bridge.dialect.operators.record import (
    FLOATS,
    GRAPHCORE,
    SAME_IN_ONNX,
    Family,
    Gradient,
    KernelKind,
    Numerics,
    Operator,
    Results,
)
from ipu_bridge.dialect.shapes import (
    need,
    need_per_channel,
)
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.dialect.values import dims, rank


def _batch_norm_shape(
    x: ir.Value, *parameters: ir.Value, epsilon: float, momentum: float
) -> list[Dims]:
    need(rank(x) >= 3, "PopART's batch normalisation needs rank 3 or more")
    need_per_channel(dims(x)[1], *parameters)
    return [dims(x), *[dims(x)[1:2]] * 4]


def _dropout_shape(x: ir.Value, *, ratio: float) -> list[Dims]:
    need(0 <= ratio < 1, f"the ratio {ratio} is not from 0 to below 1")
    return [dims(x)] * 2


def _group_norm_shape(
    x: ir.Value, *parameters: ir.Value, num_groups: int, epsilon: float
) -> list[Dims]:
    fits = rank(x) >= 2 and num_groups > 0 and dims(x)[1] % num_groups == 0
    need(fits, f"the channels of {dims(x)} do not divide into {num_groups} groups")
    need_per_channel(dims(x)[1], *parameters)
    statistics = (dims(x)[0] * num_groups,)
    return [dims(x), statistics, statistics]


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
    """Writes Y alone. Only PopART's own gradient may read the two statistics."""
    if len(shape) == 2 and num_groups == 1:
        return out.op("LayerNormalization", x, scale, bias, epsilon=epsilon)
    size = int(np.prod(shape[1:])) // num_groups
    ones = out.constant(np.ones(size, F32))
    normal = out.op("LayerNormalization", out.reshape(x, [-1, size]), ones, epsilon=epsilon)
    per_channel = [-1] + [1] * (len(shape) - 2)
    scaled = out.op("Mul", out.reshape(normal, shape), out.reshape(scale, per_channel))
    return out.op("Add", scaled, out.reshape(bias, per_channel))


def _group_norm_restrictions(node: ir.Node) -> Iterator[str]:
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        yield "the statistics of GroupNormalization are for PopART's own gradient"


_layer = functools.partial(
    Operator,
    dtypes=FLOATS,
    optional=0,
    may_be_empty=(),
    numpy=None,
    family=Family.LAYER,
    gradient=Gradient.RULE,
    results=Results.MAY_OVERFLOW,
    numerics=Numerics.NONE,
    carries_infinity=False,
    in_place=False,
)

OPERATORS = {
    "GroupNormalization": _layer(
        domain=GRAPHCORE,
        roles="ddd",
        attributes={"num_groups": int, "epsilon": float},
        restrictions=_group_norm_restrictions,
        shapes=_group_norm_shape,
        result_dtypes=(None,),
        standard=_group_norm,
        kernel=KernelKind.NORMALIZATION,
        axes=axis_rules.per_sample,
        pure=True,
    ),
    # The next two are for training only. The simulator writes them itself, since it owns the
    # running statistics and the random numbers.
    # The five results are Y, the new running mean and variance (which PopART copies back into the
    # operands), and the batch's mean and inverse deviation. Sharing these statistics is the
    # layer's purpose, so it does not count as mixing rows.
    "BatchNormalization": _layer(
        domain="",
        roles="dddvv",
        attributes={"epsilon": float, "momentum": float},
        restrictions=None,
        shapes=_batch_norm_shape,
        result_dtypes=(None, F32),
        standard=SAME_IN_ONNX,
        kernel=KernelKind.NORMALIZATION,
        axes=axis_rules.same_position,
        pure=False,
    ),
    "Dropout": _layer(
        domain="",
        roles="d",
        attributes={"ratio": float},
        restrictions=None,
        shapes=_dropout_shape,
        result_dtypes=(None, BOOL),
        standard=SAME_IN_ONNX,
        kernel=KernelKind.RANDOM,
        numerics=Numerics.KEEPS_MAGNITUDE,
        axes=axis_rules.same_position,
        pure=False,
    ),
}
