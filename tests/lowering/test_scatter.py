import math

import numpy as np
import pytest

import ipu_bridge
from tests.support import Const, check_op, lowered_ops, normal, one_node, onnx_reference

X = normal(3, 4, 5)
either_way = pytest.mark.parametrize("given", [Const, np.asarray])
each_reduction = pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])


@either_way
@each_reduction
@pytest.mark.parametrize(("axis", "shape"), [(0, (2, 4, 5)), (1, (2, 3, 4)), (-1, (3, 1, 5))])
def test_scatter_elements(given, reduction, axis, shape):
    # Distinct along the axis, unless a reduction gives repeats a meaning.
    indices = normal(*shape).argsort(axis) // (1 if reduction == "none" else 2) - 1
    check_op(
        "ScatterElements", X, given(indices), normal(*shape, seed=1), axis=axis, reduction=reduction
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "int8"])
def test_scatter_mean(dtype):
    x, updates = np.array([[100, -2], [5, 7]], dtype), np.array([[120, -3], [110, 0]], dtype)
    how = {"reduction": "mean", "opset": 29, "reference": onnx_reference}
    check_op("ScatterElements", x, np.array([[0, 0], [-2, 1]]), updates, **how)
    check_op("ScatterND", x, np.array([[0], [0]]), updates, **how)


def test_scatter_before_opset_11():
    check_op("Scatter", normal(2, 4), np.array([[3], [0]]), normal(2, 1), axis=1, opset=9)


@pytest.mark.parametrize("reduction", ["add", "mul"])
@pytest.mark.parametrize("dtype", ["int64", "int8", "bool"])
def test_scatter_at_each_dtype(reduction, dtype):
    x, updates = np.array([0, 1, 2, 0], dtype), np.array([3, 2, 0], dtype)
    check_op("ScatterElements", x, np.array([1, 1, 2]), updates, reduction=reduction)


@either_way
@each_reduction
@pytest.mark.parametrize(
    ("depth", "batch"), [(1, (2,)), (2, ()), (2, (2, 2)), (3, (6,)), (2, (0,))]
)
def test_scatter_nd(given, reduction, depth, batch):
    sizes, rng = X.shape[:depth], np.random.default_rng(depth)
    flat = rng.choice(math.prod(sizes), batch, replace=reduction != "none")
    indices = np.stack(np.unravel_index(flat, sizes), -1) - rng.integers(2, size=depth) * sizes
    check_op("ScatterND", X, given(indices), normal(*batch, *X.shape[depth:]), reduction=reduction)


@pytest.mark.parametrize(
    ("ranges", "is_box"),
    [
        (([1, 2], [1, 2, 3]), True),
        (([0, 1, 2], [2], [0, 1]), True),
        (([0, 1], [0, 2]), False),
        (([0, 1], [0, 2, 1, 3]), False),
    ],
)
def test_assigning_to_a_slice_needs_no_indices(ranges, is_box):
    indices = np.stack(np.meshgrid(*ranges, indexing="ij"), -1)
    updates = normal(*indices.shape[:-1], *X.shape[len(ranges) :])
    ops = lowered_ops(check_op("ScatterND", X, Const(indices), updates))
    assert {"Gather", "ScatterElements"}.isdisjoint(ops) == is_box


@either_way
@pytest.mark.parametrize("indices", [[[0, 4]], [[1, -5]], [[0, 4], [2, 2]]])
def test_an_index_out_of_range_is_an_error(given, indices):
    model, feeds = one_node("ScatterND", X, given(indices), normal(len(indices), 5))
    with pytest.raises(ipu_bridge.Error, match=r"(?i)ind(ex|ices)"):
        ipu_bridge.compile(model).run(feeds)


@either_way
@pytest.mark.parametrize(
    ("mode", "starts"),
    [
        ("linear", [0, 2, 1]),
        ("linear", [1, 1, 1]),
        ("circular", [3, 9, 0]),
        ("circular", [3, 3, 3]),
    ],
)
def test_tensor_scatter(given, mode, starts):
    how = {"mode": mode, "opset": 24, "reference": onnx_reference}
    check_op("TensorScatter", X, normal(3, 2, 5), given(starts), **how)
    check_op("TensorScatter", X, normal(3, 4, 2), given(starts), axis=-1, **how)
    check_op("TensorScatter", X, normal(3, 2, 5), **how)


@pytest.mark.parametrize("seed", range(15))
def test_col2im(seed):
    rng = np.random.default_rng(seed)
    spatial = seed % 3 + 1
    image, block = rng.integers(5, 8, spatial), rng.integers(1, 4, spatial)
    (gaps, strides), pads = rng.integers(1, 3, (2, spatial)), rng.integers(0, 3, (2, spatial))
    counts = (image + pads.sum(0) - gaps * (block - 1) - 1) // strides + 1
    x = normal(2, 2 * int(block.prod()), int(counts.prod()))
    attrs = {"dilations": gaps.tolist(), "strides": strides.tolist(), "pads": pads.ravel().tolist()}
    # ONNX Runtime is wrong for uneven pads, except in two dimensions.
    check_op("Col2Im", x, Const(image), Const(block), reference=onnx_reference, **attrs)
