import numpy as np
import pytest

import ipu_bridge
from tests.support import (
    Const,
    assert_matches,
    check_op,
    lowered_ops,
    normal,
    one_node,
    onnx_reference,
    parse,
)

X = normal(3, 4, 5)
either_way = pytest.mark.parametrize("given", [Const, np.asarray])


@either_way
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [-1, [0, 1, 2], [[-2], [-1]], [2, -3, 2], [-1, 0], []])
def test_gather(given, axis, indices):
    check_op("Gather", X, given(np.array(indices, np.int64)), axis=axis, opset=11)


@pytest.mark.parametrize("dtype", ["float16", "int64", "int16", "uint8", "bool"])
def test_gather_at_each_dtype(dtype):
    check_op("Gather", abs(X * 3).round().astype(dtype), np.array([2, -3], np.int32))


def test_a_run_of_indices_is_a_slice():
    assert lowered_ops(check_op("Gather", X, Const([-3, -2]), axis=2)) == ["Slice"]


@pytest.mark.parametrize(("op", "wrapped"), [("Add", False), ("Sub", True)])
def test_positions_are_wrapped_only_if_they_may_be_negative(op, wrapped):
    text = (
        f"g (float[3,4,5] x) => (y) {{ a = ArgMax(x) i = {op}(a, two) y = Gather<axis=2>(x, i) }}"
    )
    assert ("Where" in lowered_ops(assert_matches(parse(text, two=2), {"x": X}))) == wrapped


@either_way
@pytest.mark.parametrize("seed", range(25))
def test_gather_elements(given, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4, rng.integers(1, 5))
    axis = int(rng.integers(-len(shape), len(shape)))
    taken = rng.integers(1, shape + 1)
    taken[axis] = rng.integers(1, 5)
    indices = rng.integers(-shape[axis], shape[axis], taken)
    check_op("GatherElements", normal(*shape.tolist()), given(indices), axis=axis)


@pytest.mark.parametrize("compact", [(3, 2, 1), (2, 1), (3, 1, 1), (1,), (5,)])
@pytest.mark.parametrize("width", [5, 1])
def test_gather_elements_with_repeated_indices(compact, width):
    text = f"""g (float[3,4,5] x, int64{list(compact)} i) => (y) {{
        j = Expand(i, shape)  y = GatherElements<axis=1>(x, j) }}"""
    indices = np.random.default_rng(0).integers(-4, 4, compact)
    assert_matches(parse(text, shape=[3, 2, width]), {"x": X, "i": indices})


@either_way
@pytest.mark.parametrize(("batch_dims", "depth"), [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (2, 1)])
@pytest.mark.parametrize("middle", [(), (2, 3)])
def test_gather_nd(given, batch_dims, depth, middle):
    sizes = np.array(X.shape[batch_dims : batch_dims + depth])
    shape = (*X.shape[:batch_dims], *middle, depth)
    indices = np.random.default_rng(0).integers(-sizes, sizes, shape)
    check_op("GatherND", X, given(indices), batch_dims=batch_dims)


@either_way
@pytest.mark.parametrize(
    ("op", "indices", "attrs"),
    [
        ("Gather", [3], {}),
        ("Gather", [-4], {}),
        ("GatherND", [[0, 4]], {}),
        ("GatherND", [[1, -5]], {}),
        ("GatherND", [[2**30, 0]], {}),
        ("GatherND", [[4], [0], [0]], {"batch_dims": 1}),
        ("GatherElements", [[[5]], [[0]]], {"axis": 2}),
        ("GatherElements", [[[0]], [[-6]]], {"axis": 2}),
    ],
)
def test_an_index_out_of_range_is_an_error(given, op, indices, attrs):
    model, feeds = one_node(op, X, given(indices), **attrs)
    with pytest.raises(ipu_bridge.Error, match=r"(?i)ind(ex|ices)"):
        ipu_bridge.compile(model).run(feeds)


@pytest.mark.parametrize("attrs", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("condition", [[True, False, True], [False, True], [False]])
def test_compress(attrs, condition):
    check_op("Compress", X, Const(condition), **attrs)


def test_compress_needs_a_constant_condition():
    with pytest.raises(ipu_bridge.Error, match="shape of its result"):
        ipu_bridge.compile(one_node("Compress", X, np.array([True]))[0])


@either_way
def test_reverse_sequence(given):
    check_op("ReverseSequence", X, given([3, 1, 2, 3]))
    check_op("ReverseSequence", X[..., 0], given([4, 1, 2]), batch_axis=0, time_axis=1)
    check_op("ReverseSequence", X[:, :1], given([2]))


@either_way
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(given, axis):
    labels = np.array([[0, 3, -1], [4, -4, -5]])
    check_op("OneHot", given(labels), Const(4), np.float32([-np.inf, 2]), axis=axis, opset=11)
    check_op("OneHot", given(np.float32([0, 2])), Const([3.0]), Const([0.0, 1.0]), axis=axis)


def test_one_hot_of_a_scalar():
    check_op("OneHot", np.int32(1), Const(3), Const([2, 5]), reference=onnx_reference)
