"""`StandardGraph` merges what is repeated, and nothing else."""

import numpy as np
import pytest

from ipu_bridge.base.dtypes import F32, I32
from ipu_bridge.dialect.standard import StandardGraph
from tests.support import assert_close, normal

X = normal(3, 3)


def test_constants_are_merged_only_if_bytes_dtype_and_shape_are_equal():
    graph = StandardGraph()
    constants = [(0, F32), (-0.0, F32), (0, I32), ([0], F32)]
    names = [graph.constant(*constant) for constant in constants]
    assert len(set(names)) == len(constants)
    assert [graph.constant(*constant) for constant in constants] == names


def test_nodes_that_differ_in_an_attribute_or_the_order_of_operands_stay_apart():
    graph = StandardGraph()
    x, one = graph.input(F32, X.shape), graph.constant(1, F32)
    expected = {
        graph.op("Sub", x, one): X - 1,
        graph.op("Sub", one, x): 1 - X,
        graph.op("Trilu", x, upper=0): np.tril(X),
        graph.op("Trilu", x, upper=1): np.triu(X),
        graph.op("Transpose", x, perm=[0, 1]): X,
        graph.op("Transpose", x, perm=[1, 0]): X.T,
    }
    assert len(expected) == 6
    outputs = [graph.output(name, F32, X.shape) for name in expected]
    for got, value in zip(graph.session().run(outputs, {x: X}), expected.values(), strict=True):
        assert_close(got, value)


def test_a_repeated_node_is_merged_but_each_output_has_its_own_array():
    graph = StandardGraph()
    x = graph.input(F32, X.shape)
    first, second = graph.op("Neg", x), graph.op("Neg", x)
    assert first == second
    outputs = [graph.output(name, F32, X.shape) for name in (first, second)]
    outputs += [graph.output(graph.unshared(name), F32, X.shape) for name in (first, x)]
    *negated, same = graph.session().run(outputs, {x: X})
    assert_close(np.stack(negated), np.stack([-X] * 3), 0)
    assert_close(same, X, 0)
    assert len({array.ctypes.data for array in (*negated, same, X)}) == 5


def test_a_run_with_a_missing_input_fails():
    graph = StandardGraph()
    x, y = graph.input(F32, X.shape), graph.input(F32, X.shape)
    total = graph.output(graph.op("Add", x, y), F32, X.shape)
    with pytest.raises(Exception, match=f"Missing Input: {y}"):
        graph.session().run([total], {x: X})
