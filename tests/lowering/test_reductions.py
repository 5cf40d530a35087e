import numpy as np
import pytest

from tests.support import Const, check_op, normal, onnx_reference

KINDS = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("kind", KINDS)
def test_reduction(kind):
    x = np.abs(normal(2, 1, 4)) + 0.1
    check_op(f"Reduce{kind}", x, axes=[-1, 0], keepdims=0, opset=11)
    check_op(f"Reduce{kind}", x, Const([1]))
    check_op(f"Reduce{kind}", x)
    check_op(f"Reduce{kind}", x, noop_with_empty_axes=1, reference=onnx_reference)
    if kind != "Mean":
        check_op(f"Reduce{kind}", normal(2, 0), Const([1]))


def test_log_sum_exp_is_stable():
    x = np.float32([[1000, 999], [-np.inf, -np.inf], [-np.inf, 3]])
    expected = np.logaddexp.reduce(x, 1, keepdims=True)
    check_op("ReduceLogSumExp", x, Const([1]), reference=lambda *_: [expected])


def test_integer_mean_truncates():
    check_op("ReduceMean", np.int64([[1, 2], [-3, -4]]), Const([1]))


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_position_of_ties(op_type, last):
    check_op(op_type, np.round(normal(4, 9)), axis=-1, select_last_index=last)


def test_top_k():
    check_op("TopK", normal(5, 4), k=2, opset=9, outputs=2)
    check_op("TopK", normal(5, 4), Const([3]), axis=-2, largest=0, outputs=2)


@pytest.mark.parametrize("op_type", ["CumSum", "CumProd"])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_running_totals(op_type, exclusive, reverse):
    flags = {"exclusive": exclusive, "reverse": reverse, "opset": 26, "reference": onnx_reference}
    check_op(op_type, normal(5, 2), Const(-2), **flags)
    check_op(op_type, np.int32([3, -1, 2, 7, 5]), Const(0), **flags)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("attrs", [{}, {"axis": 0}, {"axis": -2}])
def test_both_meanings_of_axis(op_type, opset, attrs):
    check_op(op_type, normal(2, 3, 4), opset=opset, **attrs)


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_loss(op_type, reduction):
    x, labels = normal(2, 4, 3), np.int64([[0, 3, -100], [2, -100, 1]])
    common = {"reduction": reduction, "reference": onnx_reference}
    check_op(op_type, x, labels.clip(0), **common)
    check_op(op_type, x, labels, np.abs(normal(4)), ignore_index=-100, **common)
