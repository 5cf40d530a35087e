import numpy as np
import pytest

import ipu_bridge
from tests.support import (
    Const,
    assert_close,
    assert_matches,
    check_op,
    lowered_ops,
    normal,
    one_node,
    onnx_reference,
)


def batch_parameters(*shape):
    scale, bias, mean, deviation = (normal(*shape, seed=seed) for seed in range(1, 5))
    return scale, bias, mean, deviation**2 + 0.1


@pytest.mark.parametrize("opset", [7, 9, 15])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (1, 3, 1, 5), (2, 3, 2, 2, 2)])
@pytest.mark.parametrize("wrap", [Const, np.asarray])
def test_batch_norm(opset, shape, wrap):
    parameters = map(wrap, batch_parameters(3))
    check_op("BatchNormalization", normal(*shape), *parameters, opset=opset, epsilon=0.01)


def test_batch_norm_with_parameters_for_each_position():
    parameters = map(Const, batch_parameters(3, 4))
    check_op("BatchNormalization", normal(2, 3, 4), *parameters, opset=7, spatial=0)


def test_batch_norm_of_a_vector_has_one_channel():
    check_op("BatchNormalization", normal(5), *map(Const, batch_parameters(1)))


@pytest.mark.parametrize(("element", "precision"), [(np.float16, "fp32"), (np.float32, "fp16")])
def test_huge_variance_never_meets_half_precision(element, precision):
    x = (normal(4, 3, 2) * 1e4).astype(element)
    scale, bias, mean, variance = batch_parameters(3)
    parameters = map(Const, (scale, bias, mean * 1e3, variance * 1e8))
    model, feeds = one_node("BatchNormalization", x, *parameters)
    assert_matches(model, feeds, reference=onnx_reference, tolerance=3e-3, precision=precision)


def test_batch_norm_in_training_mode():
    operands = (normal(4, 3, 5), *batch_parameters(3))
    check_op(
        "BatchNormalization",
        *operands,
        outputs=3,
        training_mode=1,
        momentum=0.7,
        reference=onnx_reference,
    )


def test_five_outputs_select_training_in_old_opsets():
    x, (scale, bias, mean, variance) = normal(6, 3), batch_parameters(3)
    model, feeds = one_node(
        "BatchNormalization", x, scale, bias, mean, variance, opset=9, outputs=5
    )
    expected = [
        (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * scale + bias,
        0.9 * mean + 0.1 * x.mean(0),
        0.9 * variance + 0.1 * x.var(0),
        x.mean(0),
        x.var(0),
    ]
    assert_matches(model, feeds, reference=lambda *_: expected)


def test_batch_norm_refuses_parameters_that_would_broadcast():
    model, _ = one_node("BatchNormalization", normal(2, 3), *batch_parameters(1))
    with pytest.raises(ipu_bridge.Error, match=r"'node'.*needs \(3,\)"):
        ipu_bridge.compile(model)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("count", [1, 2])
def test_layer_norm_is_one_node(axis, count):
    x = normal(2, 3, 4) + 5
    parameters = [Const(normal(*x.shape[axis:], seed=seed)) for seed in range(count)]
    compiled = check_op("LayerNormalization", x, *parameters, axis=axis, epsilon=0.01)
    assert [op for op in lowered_ops(compiled) if op != "Reshape"] == ["GroupNormalization"]


@pytest.mark.parametrize("scale", [(), (4,), (3, 1), (1, 1, 4), (2, 1, 4)])
@pytest.mark.parametrize("bias", [(1,), (2, 3, 4)])
def test_layer_norm_broadcasts_its_parameters(scale, bias):
    operands = normal(2, 3, 4, seed=1), normal(*scale), normal(*bias)
    check_op("LayerNormalization", *operands, axis=1, reference=onnx_reference)


def test_layer_norm_statistics():
    check_op("LayerNormalization", normal(2, 3, 4), normal(3, 4), axis=1, outputs=3)


def test_layer_norm_of_no_rows():
    check_op("LayerNormalization", normal(0, 4), normal(4), reference=onnx_reference)


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 5), (1, 6, 2, 3)])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("opset", [18, 21])
def test_group_norm(shape, groups, opset):
    x, size = normal(*shape), groups if opset == 18 else 6
    scale, bias = normal(size, seed=1), normal(size, seed=2)
    rows = x.reshape(shape[0], groups, -1)
    y = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
    y = (y.reshape(shape[0], size, -1) * scale[:, None] + bias[:, None]).reshape(shape)
    check_op(
        "GroupNormalization",
        x,
        scale,
        bias,
        num_groups=groups,
        opset=opset,
        reference=lambda *_: [y],
    )


@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 3, 2, 4), (2, 1, 2, 2, 3)])
def test_instance_norm(shape):
    scale, bias = normal(shape[1]), normal(shape[1], seed=1)
    check_op("InstanceNormalization", normal(*shape), scale, bias, opset=7, epsilon=0.1)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
def test_rms_norm_of_values_whose_squares_overflow_half(axis, precision, tolerance):
    x = normal(2, 3, 4) * 3000
    model, feeds = one_node("RMSNormalization", x, normal(*x.shape[axis:]), axis=axis, opset=23)
    assert_matches(model, feeds, tolerance=tolerance, precision=precision)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("axis", [0, -1])
def test_lp_norm_keeps_zero_vectors(p, axis):
    x = normal(3, 4)
    x[1], x[:, 2] = 0, 0
    check_op("LpNormalization", x, p=p, axis=axis)


def test_mean_variance_norm_far_from_zero():
    x = normal(4, 3, 4, 4) + 1000
    model, feeds = one_node("MeanVarianceNormalization", x)
    exact = x.astype(np.float64)
    exact = (exact - exact.mean((0, 2, 3), keepdims=True)) / exact.std((0, 2, 3), keepdims=True)
    assert_close(ipu_bridge.compile(model).run(feeds)["y0"], exact.astype(np.float32), 1e-3)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("shape", [(2, 5, 3), (1, 5, 2, 3)])
def test_lrn(size, shape):
    x = normal(*shape)
    windows = [x[:, max(0, c - (size - 1) // 2) : c + size // 2 + 1] for c in range(5)]
    sums = np.stack([(window**2).sum(1) for window in windows], 1)
    y = x / (2 + 0.5 / size * sums) ** 0.6
    check_op("LRN", x, size=size, alpha=0.5, beta=0.6, bias=2.0, reference=lambda *_: [y])


X, ROW, OTHER = normal(2, 3, 4), normal(4), normal(4, seed=1)


@pytest.mark.parametrize("opset", [11, 16])
def test_layer_norm_from_before_onnx_defined_it(opset):
    check_op("LayerNormalization", X, ROW, OTHER, epsilon=0.1, opset=opset)


def test_simplified_layer_norm():
    check_op("SimplifiedLayerNormalization", X, ROW, epsilon=0.1, opset=14)
