"""Every operator has a whole record, and the traits in it are true."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ipu_bridge.autodiff.backward import differentiate
from ipu_bridge.autodiff.registry import RULES
from ipu_bridge.base.dtypes import BOOL, F32, HALF_MAX, I32
from ipu_bridge.base.options import Options
from ipu_bridge.dialect import operators
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.evaluate import evaluate
from ipu_bridge.dialect.operators import MIXED, OPERATORS, Gradient, Operator, Results
from ipu_bridge.dialect.rows import RowProof
from ipu_bridge.dialect.values import attributes, constant, dims, dtype, new_value
from ipu_bridge.planner.kernels import backward_kernels, forward_kernels
from ipu_bridge.planner.plan import Plan
from ipu_bridge.planner.stages import TrainingLoad

# Operands and attributes. A tuple is the shape of a data operand that the graph takes as an input.
X, IMAGE, ROWS = (3, 4), (3, 2, 4, 4), np.array([[2, 0, 1, 1]], I32)
WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [0] * 4}
REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
EXAMPLES = {
    **{name: [*[X] * len(OPERATORS[name].roles), {}] for name in operators.ELEMENTWISE},
    "Cast": [X, {"to": onnx.TensorProto.FLOAT16}],
    "Clip": [X, -0.5, 0.5, {}],
    "Mod": [X, X, {"fmod": 1}],
    "Where": [np.eye(3, 4, dtype=BOOL), X, X, {}],
    "Identity": [X, {}],
    "Detach": [X, {}],
    "Reshape": [X, [2, 6], {}],
    "Expand": [X, [2, 3, 4], {}],
    "Tile": [X, [1, 2], {}],
    "Transpose": [X, {"perm": [1, 0]}],
    "Split": [X, {"axis": 1, "split": [1, 3]}],
    "Slice": [X, [1], [3], [1], {}],
    "Reverse": [X, {"dimensions": [1]}],
    "Subsample": [X, {"strides": [1, 2]}],
    "Concat": [X, X, {"axis": 1}],
    "Pad": [X, [0, 1, 0, 2], {}],
    "Gather": [X, ROWS, {"axis": 0}],
    "ScatterElements": [X, ROWS, (1, 4), {"axis": 0}],
    "ScatterReduce": [(1, 4), ROWS, X, {"axis": 0, "axis_size": 3, "reduction": "sum"}],
    **{name: [X, {"axes": [0], "keepdims": 0}] for name in REDUCTIONS},
    **{name: [X, {"axis": 1, "keepdims": 1}] for name in ("ArgMax", "ArgMin")},
    **{name: [X, {"axis": 1}] for name in ("Softmax", "LogSoftmax")},
    "TopK": [X, [2], {"axis": 1}],
    "Sort": [X, {"axis": 1, "descending": 1, "stable": 1}],
    "CumSum": [X, 1, {}],
    "MatMul": [(2, 3, 4), (4, 5), {}],
    "Gemm": [X, (5, 4), (5,), {"transB": 1}],
    **{
        name: [(3, 2, 4), (1, 5 * gates, 4), (1, 5 * gates, 5), {"hidden_size": 5}]
        for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    },
    "Conv": [IMAGE, (5, 2, 2, 2), {**WINDOW, "dilations": [1, 1], "group": 1}],
    "ConvTranspose": [IMAGE, (2, 5, 2, 2), {**WINDOW, "output_padding": [0, 0], "group": 1}],
    **{name: [IMAGE, WINDOW] for name in ("MaxPool", "AveragePool")},
    **{name: [IMAGE, {}] for name in ("GlobalMaxPool", "GlobalAveragePool")},
    "Resize": [IMAGE, [], [1, 1, 2, 2], {"mode": "nearest"}],
    "GroupNormalization": [IMAGE, (2,), (2,), {"num_groups": 1, "epsilon": 1e-5}],
    "BatchNormalization": [IMAGE, *[(2,)] * 4, {"epsilon": 1e-5, "momentum": 0.9}],
    "Dropout": [X, {"ratio": 0.5}],
}
PURE = sorted(operators.operators_where(lambda op: op.pure))


def example(op_type):
    """A graph of one node. An operator without an entry in EXAMPLES fails here."""
    *given, attrs = EXAMPLES[op_type]
    element = next(e for e in (F32, I32, BOOL) if e in OPERATORS[op_type].dtypes)
    inputs = [new_value(element, o, "x") if isinstance(o, tuple) else o for o in given]
    graph = ir.Graph([v for v in inputs if isinstance(v, ir.Value)], [], nodes=[])
    graph.outputs.append(Builder(graph).op(op_type, *inputs, **attrs))
    return graph, graph[0]


def random_operands(node, low=0.1, high=0.9):
    rng = np.random.default_rng(0)

    def drawn(value):
        if dtype(value) == F32:
            return rng.uniform(low, high, dims(value)).astype(F32)
        return rng.integers(0, 2 if dtype(value) == BOOL else 99, dims(value)).astype(dtype(value))

    return [drawn(v) if constant(v) is None else constant(v) for v in node.inputs]


def first_result(node, data):
    results = [(dtype(y), dims(y)) for y in node.outputs]
    return evaluate(node.op_type, data, attributes(node), results)[0]


def test_no_field_of_a_record_has_a_default():
    for field in dataclasses.fields(Operator):
        assert field.default is field.default_factory is dataclasses.MISSING, field.name


@pytest.mark.parametrize(
    "op_type", sorted(OPERATORS.keys() - {"Loop"})
)  # see lowering/test_loops.py
def test_an_operator_has_a_gradient_rule_or_says_why_not_and_has_a_cost(op_type):
    (graph, node), gradient = example(op_type), OPERATORS[op_type].gradient
    y = node.outputs[0]
    assert (op_type in RULES) == (gradient is Gradient.RULE)
    assert (dtype(y).kind != "f") == (gradient is Gradient.NONE)
    backward = differentiate(graph, {y: new_value(dtype(y), dims(y))}, graph.inputs[:1])
    assert bool(backward.gradients) == (gradient is Gradient.RULE)
    report = Plan(graph, Options(), backward, TrainingLoad()).report()
    is_view = OPERATORS[op_type].kernel is operators.KernelKind.VIEW or op_type == "Resize"
    assert any(x.phase == "forward" and x.cycles > 0 for x in report.layers) != is_view


def test_the_planner_refuses_a_kind_that_it_cannot_cost(monkeypatch):
    _, node = example("Relu")
    monkeypatch.setitem(OPERATORS, "Relu", dataclasses.replace(OPERATORS["Relu"], kernel="new"))
    with pytest.raises(NotImplementedError, match="Relu"):
        forward_kernels(node)
    with pytest.raises(NotImplementedError, match="Relu"):
        backward_kernels(node, [0])


@pytest.mark.parametrize("op_type", PURE)
def test_numpy_and_onnx_runtime_agree_with_the_shape_rule_and_each_other(op_type, monkeypatch):
    _, node = example(op_type)
    data = random_operands(node)
    folded = first_result(node, data)
    assert folded.shape == dims(node.outputs[0])
    # ONNX Runtime is given integers for truth values when it folds, so NumPy must do these.
    takes_bools = any(dtype(value) == BOOL for value in (*node.inputs, *node.outputs))
    if takes_bools or op_type == "Cast":
        assert OPERATORS[op_type].numpy is not None
    else:
        monkeypatch.setitem(OPERATORS, op_type, dataclasses.replace(OPERATORS[op_type], numpy=None))
        np.testing.assert_allclose(folded, first_result(node, data), rtol=1e-5)


@pytest.mark.parametrize(
    "op_type", [name for name in PURE if OPERATORS[name].results is not Results.MAY_OVERFLOW]
)
def test_results_keep_the_range_and_exactness_that_the_record_promises(op_type):
    _, node = example(op_type)
    data = [
        x.astype("f2").astype(F32) if x.dtype == F32 else x
        for x in random_operands(node, -HALF_MAX, HALF_MAX)
    ]
    y, results = first_result(node, data).astype("f8"), OPERATORS[op_type].results
    assert np.nanmax(np.abs(y)) <= (1 if results is Results.BOUNDED else HALF_MAX)
    if results is Results.EXACT:
        np.testing.assert_array_equal(y.astype("f2"), y)


@pytest.mark.parametrize("op_type", PURE)
def test_a_change_at_one_position_of_an_axis_stays_where_the_axis_rule_says(op_type):
    _, node = example(op_type)
    data, y = random_operands(node), node.outputs[0]
    before = first_result(node, data)
    for index, operand in enumerate(node.inputs):
        for axis, size in enumerate(dims(operand) if constant(operand) is None else ()):
            moved = OPERATORS[op_type].axes(node, index, axis, y)
            if moved in (None, MIXED) or dims(y)[moved : moved + 1] != (size,):
                continue
            changed = [x.copy() for x in data]
            np.moveaxis(changed[index], axis, 0)[0] = 0
            after = first_result(node, changed)
            np.testing.assert_allclose(*(np.moveaxis(r, moved, 0)[1:] for r in (after, before)))


@pytest.mark.parametrize(("group", "mixes"), [(1, True), (3, False)])
def test_a_convolution_over_a_batch_in_its_channels_mixes_rows_unless_grouped(group, mixes):
    x = new_value(F32, (3, 4, 4), "x")
    graph = ir.Graph([x], [], nodes=[])
    g, weights = Builder(graph), np.ones((3, 3 // group, 2, 2), F32)
    y = g.op("Conv", g.reshape(x, [1, 3, 4, 4]), weights, **WINDOW, dilations=[1, 1], group=group)
    graph.outputs.append(y)
    assert RowProof(graph, 3).doubts[y] == (y.producer(), mixes)
