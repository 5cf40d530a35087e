"""Operators that rescale a tensor by statistics, stored or its own.

Squares and variances leave half precision's range long before the data does. So statistics are
either taken inside PopART's GroupNormalization, which accumulates in float32, or pinned.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from ipu_bridge.base.dtypes import F32, F64, DType
from ipu_bridge.dialect import marks
from ipu_bridge.dialect.builder import Builder, wrap_axis
from ipu_bridge.dialect.values import (
    constant,
    dims,
    dtype,
    is_constant,
    is_trainable,
    operands,
    rank,
)
from ipu_bridge.errors import Refusal
from ipu_bridge.lowering.idioms.norms import layer_norm, standardize_groups
from ipu_bridge.lowering.registry import Context, need_rank, rule
from ipu_bridge.lowering.rules.reductions import length

Results = tuple[ir.Value, ...]


def _widened(g: Builder, x: ir.Value) -> ir.Value:
    return x if dtype(x) == F64 else g.cast(x, F32)


def _stash_dtype(stash_type: int) -> DType:
    if stash_type == ir.DataType.BFLOAT16:
        return F32
    return ir.DataType(stash_type).numpy()


def _trailing_axes(x: ir.Value, axis: int) -> range:
    return range(wrap_axis(axis, rank(x)), rank(x))


def _mean(g: Builder, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    return g.reduce("ReduceMean", x, axes, keepdims=True)


def _moments(g: Builder, x: ir.Value, axes: Sequence[int]) -> Results:
    """The mean, the deviations from it, and their mean square."""
    mean = _mean(g, x, axes)
    centred = g.sub(x, mean)
    return mean, centred, _mean(g, g.mul(centred, centred), axes)


def _from_channel_axis(g: Builder, parameter: ir.Value, x: ir.Value) -> ir.Value:
    """Align a parameter's first axis with axis 1 of `x`."""
    return g.reshape(parameter, [*dims(parameter), *[1] * (rank(x) - 1 - rank(parameter))])


@rule("BatchNormalization")
def batch_normalization(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value,
    mean: ir.Value,
    variance: ir.Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> ir.Value | Results:
    """In inference this is a Mul and an Add, which later fold into a preceding convolution."""
    parameters = (scale, bias, mean, variance)
    expected = (dims(x)[1:2] if spatial else dims(x)[1:]) or (1,)
    if any(dims(value) != expected for value in parameters):
        found = [dims(value) for value in parameters]
        raise Refusal(f"its parameters have the shapes {found}, but {dims(x)} needs {expected}")
    # Before opset 14, asking for the statistics is what selects training.
    asks = training_mode or (g.opset < 14 and any(value.name for value in g.node.outputs[1:]))
    mode = marks.BATCH_STATISTICS.get(g.node)
    if g.training and not g.training.evaluating and mode is not False:
        asks = asks or bool(mode)
        variables = _own_statistics(parameters)
        if variables and not any(map(g.wants, range(1, len(g.node.outputs)))):
            return _training_batch_norm(g, x, parameters[:2], variables, epsilon, momentum)
        if not asks and constant(mean) is None:
            raise Refusal(
                "to be trained it needs a running mean and a variance of its own, one for each "
                "channel",
                "Freeze its statistics with frozen=.",
            )
    if asks:
        return _batch_statistics(g, x, parameters, epsilon, momentum, spatial)
    with g.full_precision():
        scale, bias, mean, variance = (_from_channel_axis(g, value, x) for value in parameters)
        wide = F64 if all(map(is_constant, parameters)) else F32
        wide = F64 if dtype(x) == F64 else wide
        deviation = g.op("Sqrt", g.add(g.cast(variance, wide), epsilon))
        factor = g.div(g.cast(scale, wide), deviation)
        shift = g.sub(g.cast(bias, wide), g.mul(g.cast(mean, wide), factor))
    return g.add(g.mul(x, g.cast(factor, dtype(x))), g.cast(shift, dtype(x)))


def _own_statistics(parameters: Results) -> list[ir.Value]:
    """The running mean and variance, if both are variables that can be updated in place."""
    scale, bias, mean, variance = map(_behind_cast, parameters)
    are_apart = mean is not variance and {mean, variance}.isdisjoint((scale, bias))
    are_variables = is_trainable(mean) and is_trainable(variance)
    return [mean, variance] if are_apart and are_variables and rank(mean) == 1 else []


def _training_batch_norm(
    g: Context,
    x: ir.Value,
    scale_and_bias: Results,
    variables: Sequence[ir.Value],
    epsilon: float,
    momentum: float,
) -> ir.Value:
    """Batch normalisation in training, by PopART's operator, which updates the statistics."""
    planes = x if rank(x) > 2 else g.reshape(x, [dims(x)[0], -1, 1])
    if marks.UNBIASED_VARIANCE.is_on(g.node):
        planes, epsilon = _with_unbiased_variance(g, planes, epsilon)
    affine = (g.cast(value, dtype(x)) for value in scale_and_bias)
    for variable in variables:
        marks.STATISTIC.set(variable, True)
    statistics = (g.cast(variable, F32) for variable in variables)
    y = g.op("BatchNormalization", planes, *affine, *statistics, epsilon=epsilon, momentum=momentum)
    return g.reshape(y, dims(x))


def _with_unbiased_variance(g: Builder, x: ir.Value, epsilon: float) -> tuple[ir.Value, float]:
    """Spread `x` about its mean, so that the variance that PopART records is the unbiased one.

    Epsilon grows alike, so the result and the gradients stay the same. PopART's own unbiased
    operator is not used, because its gradient takes the unbiased deviation too.
    """
    count = math.prod(dims(x)) // dims(x)[1]
    ratio = count / max(count - 1, 1)
    planes = g.reshape(g.op("Detach", x), [*dims(x)[:2], -1])
    mean = g.reshape(_mean(g, _mean(g, planes, [2]), [0]), [-1])
    shift = _from_channel_axis(g, g.mul(mean, 1 - math.sqrt(ratio)), x)
    return g.add(g.mul(x, math.sqrt(ratio)), shift), epsilon * ratio


def _behind_cast(value: ir.Value) -> ir.Value:
    node = value.producer()
    return operands(node)[0] if node and node.op_type == "Cast" else value


def _batch_statistics(
    g: Context, x: ir.Value, parameters: Results, epsilon: float, momentum: float, spatial: int
) -> Results:
    scale, bias = (g.cast(_from_channel_axis(g, p, x), dtype(x)) for p in parameters[:2])
    with g.full_precision():
        axes = [0, *range(2, rank(x))] if spatial else [0]
        mean, centred, variance = _moments(g, _widened(g, x), axes)
        inverse = g.op("Reciprocal", g.op("Sqrt", g.add(variance, epsilon)))
        normalized = g.mul(centred, inverse)
        running = []
        for old, new in zip(parameters[2:], (mean, variance), strict=True):
            kept = g.mul(g.cast(old, dtype(new)), momentum)
            blended = g.add(kept, g.mul(g.reshape(new, dims(old)), 1 - momentum))
            running.append(g.cast(blended, dtype(old)))
        saved = [g.cast(g.reshape(v, dims(running[0])), dtype(x)) for v in (mean, variance)]
    return g.add(g.mul(g.cast(normalized, dtype(x)), scale), bias), *running, *saved


@rule("LayerNormalization")
def layer_normalization(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> ir.Value | Results:
    axes = _trailing_axes(x, axis)
    y = layer_norm(g, x, axes[0], epsilon, scale, bias)
    if not (g.wants(1) or g.wants(2)):
        return y
    # GroupNormalization's own statistics are not results that a graph may read.
    with g.full_precision():
        mean, _, variance = _moments(g, _widened(g, x), axes)
        inverse = g.op("Reciprocal", g.op("Sqrt", g.add(variance, epsilon)))
        return y, g.cast(mean, _stash_dtype(stash_type)), g.cast(inverse, _stash_dtype(stash_type))


@rule("GroupNormalization", since=18)
def group_normalization_18(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
) -> ir.Value:
    """The parameters have one value for each group, where later they have one for each channel."""
    grouped = (num_groups, dims(x)[1] // num_groups)
    scale, bias = (
        g.reshape(g.expand(g.reshape(value, [num_groups, 1]), grouped), [-1])
        for value in (scale, bias)
    )
    return standardize_groups(g, x, scale, bias, num_groups, epsilon)


@rule("GroupNormalization", since=21)
def group_normalization(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # float32 is the most that the device has, and what it uses
) -> ir.Value:
    return standardize_groups(g, x, scale, bias, num_groups, epsilon)


@rule("InstanceNormalization")
def instance_normalization(
    g: Context, x: ir.Value, scale: ir.Value, bias: ir.Value, *, epsilon: float = 1e-5
) -> ir.Value:
    need_rank(x, 2)
    return standardize_groups(g, x, scale, bias, dims(x)[1], epsilon)


@rule("RMSNormalization", "SimplifiedLayerNormalization")  # the latter is ONNX Runtime's name
def rms_normalization(
    g: Context,
    x: ir.Value,
    scale: ir.Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # as for GroupNormalization
) -> ir.Value:
    with g.full_precision():
        wide = _widened(g, x)
        power = _mean(g, g.mul(wide, wide), _trailing_axes(x, axis))
        normalized = g.div(wide, g.op("Sqrt", g.add(power, epsilon)))
    return g.mul(g.cast(normalized, dtype(scale)), scale)


@rule("LpNormalization")
def lp_normalization(g: Context, x: ir.Value, *, axis: int = -1, p: int = 2) -> ir.Value:
    if p not in (1, 2):
        raise Refusal(f"its p is {p}, but ONNX defines only 1 and 2")
    with g.full_precision():
        wide = _widened(g, x)
        terms = g.op("Abs", wide) if p == 1 else g.mul(wide, wide)
        norm = g.reduce("ReduceSum", terms, [axis], keepdims=True)
        norm = norm if p == 1 else length(g, norm)
        # A vector of zeros is divided by 1, so it stays zero.
        normalized = g.div(wide, g.where(g.op("Equal", norm, 0), 1, norm))
    return g.cast(normalized, dtype(x))


@rule("MeanVarianceNormalization")
def mean_variance_normalization(
    g: Context, x: ir.Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> ir.Value:
    """ONNX's older bodies take E[x^2] - E[x]^2, which cancels to noise far from zero."""
    with g.full_precision():
        _, centred, variance = _moments(g, _widened(g, x), axes or range(rank(x)))
        normalized = g.div(centred, g.add(g.op("Sqrt", variance), epsilon))
    return g.cast(normalized, dtype(x))


@rule("LRN")
def local_response_normalization(
    g: Context,
    x: ir.Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> ir.Value:
    """The window over channels is a pooling, with the channels as an image's rows."""
    if 0 in dims(x):
        return x
    need_rank(x, 2)
    batch, channels, *rest = dims(x)
    with g.full_precision():
        wide = _widened(g, x)
        squares = g.reshape(g.mul(wide, wide), [batch, 1, channels, math.prod(rest)])
        padded = g.op("Pad", squares, [0, 0, (size - 1) // 2, 0, 0, 0, size // 2, 0])
        mean = g.op("AveragePool", padded, kernel_shape=[size, 1], strides=[1, 1], pads=[0] * 4)
        base = g.add(g.mul(g.reshape(mean, dims(x)), alpha), bias)
        normalized = g.mul(wide, g.op("Pow", base, -beta))
    return g.cast(normalized, dtype(x))
