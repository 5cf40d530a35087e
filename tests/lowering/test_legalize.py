import numpy as np
import onnx_ir as ir
import pytest

from ipu_bridge.base.dtypes import BOOL, I32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.operators import ELEMENTWISE, MOVEMENT, OPERATORS
from ipu_bridge.dialect.values import new_value, stored
from tests.support import Const, assert_matches, check_op

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]


def full_range(dtype, *shape, seed=0):
    """Numbers of every magnitude, with both extremes."""
    rng, info = np.random.default_rng(seed), np.iinfo(dtype)
    data = rng.integers(info.min, info.max, shape, endpoint=True)
    data >>= rng.integers(0, info.bits, shape)
    data.flat[seed : seed + 2] = info.min, info.max
    return data.astype(dtype)


def expect(*results):
    return lambda model, feeds: results


@pytest.mark.parametrize("dtype", INTEGERS)
def test_elementwise_integers_are_exact(dtype):
    a, b = full_range(dtype, 300), full_range(dtype, 300, seed=2)
    b[b == 0] = 3
    b[0] = 7
    for op_type, expected in {
        "Add": a + b,
        "Sub": a - b,
        "Mul": a * b,
        "Div": (a - np.fmod(a, b)) // b,
        "Mod": a % b,
        "Max": np.maximum(a, b),
        "Min": np.minimum(a, b),
        "Less": a < b,
        "GreaterOrEqual": a >= b,
        "BitwiseXor": a ^ b,
    }.items():
        check_op(op_type, a, b, reference=expect(expected))
    check_op("Abs", a, reference=expect(np.abs(a)))
    check_op("Sign", a, reference=expect(np.sign(a)))
    check_op("Where", a < b, a, b, reference=expect(np.minimum(a, b)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_reductions_and_padding_are_exact(dtype):
    x, axis = full_range(dtype, 3, 11), Const([1])
    check_op("ReduceMax", x, axis, keepdims=0, reference=expect(x.max(1)))
    check_op("ArgMin", x, axis=1, keepdims=0, reference=expect(x.argmin(1)))
    check_op("TopK", x, Const([2]), reference=expect(np.sort(x)[:, :-3:-1]))
    check_op("CumSum", x, Const(1), reference=expect(x.cumsum(1, dtype)))
    padded = np.pad(x, [(0, 1), (2, 0)], constant_values=7)
    check_op("Pad", x, Const([0, 2, 1, 0]), Const(np.array(7, dtype)), reference=expect(padded))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_sums_wrap_around(dtype):
    x, axis = full_range(dtype, 3, 11) | 1, Const([1])
    if dtype != "int32":  # which is left to the device's own ReduceSum
        check_op("ReduceSum", x, axis, keepdims=0, reference=expect(x.sum(1, dtype)))
    check_op("ReduceProd", x, axis, keepdims=0, reference=expect(x.prod(1, dtype)))


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
@pytest.mark.parametrize("inner", [5, 601])
def test_integer_matmul_is_exact(dtype, inner):
    a, b = full_range(dtype, 2, 3, inner), full_range(dtype, inner, 4)
    check_op("MatMul", a, b, reference=expect(a @ b))
    check_op("MatMul", a, Const(b % 200), reference=expect(a @ (b % 200)))


def test_integer_power():
    base, exponent = np.int32([3, -7, 0, 1, -1, 5, 3]), np.int32([19, 11, 0, -4, -3, -1, 0])
    expected = expect(np.int32([3**19, -(7**11), 1, 1, -1, 0, 1]))
    check_op("Pow", base, exponent, reference=expected)
    check_op("Pow", base, Const(exponent), reference=expected)
    for constant in (0, 1, 10):
        check_op("Pow", base, Const(constant), reference=expect(base**constant))


def test_where_on_truth_values():
    c, a, b = np.indices((2, 2, 2)).astype(bool)
    check_op("Where", c, a, b, reference=expect(np.where(c, a, b)))


_POSITIONS = np.zeros((2, 3), I32)
_REDUCED = ([], {"axes": [1], "keepdims": 0})
# The operands after the first, and the attributes.
_FORMS = {
    "Cast": ([], {"to": 1}),
    "Clip": ([0, 1], {}),
    "Reshape": ([[3, 2]], {}),
    "Expand": ([[2, 2, 3]], {}),
    "Tile": ([[2, 1]], {}),
    "Transpose": ([], {"perm": [1, 0]}),
    "Concat": (["x"], {"axis": 0}),
    "Split": ([], {"axis": 1, "split": [1, 2]}),
    "Slice": ([[0], [1], [1]], {}),
    "Pad": ([[0, 1, 0, 1]], {}),
    "Gather": ([_POSITIONS], {"axis": 0}),
    "ScatterElements": ([_POSITIONS, "x"], {"axis": 0}),
    "Mod": (["x"], {"fmod": 1}),
    "TopK": ([[1]], {"axis": 1}),
    "CumSum": ([1], {}),
    **dict.fromkeys(["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean"], _REDUCED),
    **dict.fromkeys(["ArgMax", "ArgMin"], ([], {"axis": 1, "keepdims": 0})),
    **dict.fromkeys(["Softmax", "LogSoftmax"], ([], {"axis": 1})),
}


@pytest.mark.parametrize(
    "op_type", sorted(n for n in {*ELEMENTWISE, *MOVEMENT, *_FORMS} if not OPERATORS[n].domain)
)
def test_listed_dtypes_run_in_onnx_runtime_and_the_simulator(op_type):
    for element in OPERATORS[op_type].dtypes:
        x = new_value(element, (2, 3), "x")
        graph = ir.Graph([x], [], nodes=[], opset_imports={"": 11}, name="g")
        g = Builder(graph)
        rest, attrs = _FORMS.get(op_type, (["x"] * (len(OPERATORS[op_type].roles) - 1), {}))
        condition = [np.eye(2, 3, dtype=BOOL)] * (op_type == "Where")
        operands = [*condition, x, *(x if isinstance(o, str) else o for o in rest)]
        graph.outputs.extend(g.multi(op_type, *operands[: 3 if condition else None], **attrs))
        for index, value in enumerate(graph[0].inputs):
            if stored(value) is not None:
                value.name = f"c{index}"
                graph.register_initializer(value)
        model, feeds = ir.to_proto(ir.Model(graph, ir_version=6)), {"x": np.ones((2, 3), element)}
        assert_matches(model, feeds, tolerance=1e-3)
