import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.dialect.values import origins
from tests.support import assert_close, assert_matches, lowered_graph, lowered_ops, normal, parse

X = normal(2, 3, 4)


def problems(model, **options):
    with pytest.raises(ipu_bridge.CompileError) as caught:
        ipu_bridge.compile(model, **options)
    return caught.value


def test_shape_arithmetic_folds_away():
    model = parse(
        """g (float[a,b,c] x) => (y) {
            s = Shape(x)  head = Slice(s, zero, one)  tail = Shape<start=1>(x)
            size = ReduceProd(tail)  target = Concat<axis=0>(head, size)
            y = Reshape(x, target) }""",
        zero=[0],
        one=[1],
    )
    assert lowered_ops(assert_matches(model, {"x": X})) == ["Reshape"]


def test_dead_and_duplicate_nodes_go_and_origins_stay():
    model = parse(
        """g (float[2,3,4] x) => (y) {
            [first] a = Exp(x)  [second] b = Exp(x)  unused = NonZero(x)  [sum] y = Add(a, b) }"""
    )
    graph = lowered_graph(assert_matches(model, {"x": X}))
    assert [[o.name for o in origins(node)] for node in graph] == [["first", "second"], ["sum"]]


def test_one_error_lists_every_node_and_the_cut_works():
    model = parse(
        """g (float[2,3,4] x) => (n, z, m) {
            r = Relu(x)  [where] n = NonZero(r)  [noise] u = RandomUniformLike(r)
            [bad_axis] z = Softmax<axis=7>(u)  [custom] m = acme.Thing(r) }"""
    )
    error = problems(model)
    assert [p.node for p in error.problems] == ["where", "noise", "bad_axis", "custom"]
    assert "depends on the data" in str(error)
    assert "outputs=['r']" in str(error)
    assert_close(ipu_bridge.compile(model, outputs=["r"])(X), np.maximum(X, 0))


def test_an_unknown_attribute_is_not_ignored():
    model = parse("g (float[2] x) => (y) { y = Relu<leak=0.5>(x) }")
    assert "leak=0.5" in str(problems(model))


def test_a_shape_from_an_input_can_be_bound():
    model = parse("g (float[2,3,4] x, int64[2] s) => (y) { t = Abs(s) y = Reshape(x, t) }")
    assert "['s'] with constant_inputs=" in str(problems(model))
    compiled = ipu_bridge.compile(model, constant_inputs={"s": np.array([6, -4])})
    assert_close(compiled(X), X.reshape(6, 4))


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape(big)",
        "c = Expand(one, big)",
        "c = Tile(one, big)",
        "n = ReduceProd<keepdims=0>(big) f = Cast<to=1>(n) c = Range(unit, f, unit)",
    ],
)
def test_a_huge_constant_is_refused_before_it_is_made(body):
    text = f"g (float[1] x) => (y) {{ {body} y = Add(x, c) }}"
    model = parse(text, big=[10**6, 10**6], one=[[1.0]], unit=1.0)
    assert "the limit is 1 GiB" in str(problems(model))


def test_a_constant_that_does_not_fit_32_bits_is_refused():
    model = parse("g (int64[2] x) => (y) { [grow] y = Add(x, c) }", c=[1, 2**40])
    assert "Add 'grow': a constant does not fit the device's int32" in str(problems(model))
    model = parse("g (double[1] x) => (y) { y = Mul(x, c) }", c=np.array([1e300]))
    assert "float32" in str(problems(model))
    assert "output 'c'" in str(problems(parse("g (float[1] x) => (c) { y = Neg(x) }", c=[2**40])))


def test_wide_constants_are_fine_where_they_never_reach_the_device():
    model = parse(
        """g (int64[4] x) => (y) {
            small = Div(huge, huge)  s = Slice(x, small, end)  y = Min(s, end) }""",
        huge=[2**40],
        end=[2**63 - 1],
    )
    assert_matches(model, {"x": np.array([5, -6, 7, 8])})


def test_one_constant_can_be_both_a_shape_and_data():
    model = parse("g (int64[1,2] x) => (y) { r = Expand(x, c) y = Add(r, c) }", c=[3, 2])
    assert_matches(model, {"x": np.array([[5, 6]])})


def test_doubles_are_computed_in_float32_and_come_back_as_doubles():
    model = parse("g (double[2,3,4] x) => (y) { y = Mul(x, c) }", c=np.float64(1 / 3))
    assert_matches(model, {"x": X.astype(np.float64)}, tolerance=1e-6)


def test_empty_inputs_and_outputs_stay_in_the_signature_and_leave_the_graph():
    model = parse(
        """g (float[2,n,4] past, float[2,3,4] x) => (none, y) {
            y = Concat<axis=1>(past, x)  none = Relu(past) }"""
    )
    graph = lowered_graph(assert_matches(model, {"past": normal(2, 0, 4), "x": X}))
    assert [len(graph.inputs), len(graph.outputs)] == [1, 1]


def test_names_that_popart_reserves_change_only_in_the_graph():
    model = parse(
        "g (float[2,3,4] Gradient___x) => (lossScaling_y) { lossScaling_y = Neg(Gradient___x) }"
    )
    graph = lowered_graph(assert_matches(model, {"Gradient___x": X}))
    assert [graph.inputs[0].name, graph.outputs[0].name] == ["Gradient.x", "lossScaling.y"]


def test_tied_weights_stay_one_tensor():
    model = parse(
        """g (int64[5] ids) => (y) {
            e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }""",
        table=normal(50, 8),
    )
    graph = lowered_graph(assert_matches(model, {"ids": np.arange(5)}))
    assert [name for name, v in graph.initializers.items() if len(v.shape) == 2] == ["table"]


@pytest.mark.parametrize("kind", ["string[2]", "seq(float[2])", "complex64[2]"])
def test_an_input_that_cannot_reach_the_device_is_named(kind):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g ({kind} x) => (y) {{ y = Identity(x) }}'
    )
    assert "input 'x'" in str(problems(model))
