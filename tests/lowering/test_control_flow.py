import numpy as np
import pytest

import ipu_bridge
from tests.support import assert_matches, lowered_ops, normal, parse

X = normal(2, 3)


def branches(otherwise, condition="c", inputs=", bool c"):
    return f"""g (float[2,3] x{inputs}) => (y) {{
        y = If<then_branch = a () => (p) {{ p = Exp(x) }},
               else_branch = b () => (q) {{ q = {otherwise} }}>({condition}) }}"""


def test_a_constant_condition_lowers_only_its_branch():
    model = parse(branches("Det(x)", inputs=""), c=[True])
    compiled = assert_matches(model, {"x": X}, reference=lambda *_: [np.exp(X)])
    assert lowered_ops(compiled) == ["Exp"]


@pytest.mark.parametrize("condition", [True, False])
def test_a_run_time_condition_selects(condition):
    assert_matches(parse(branches("Log(x)")), {"x": X, "c": np.array(condition)})


def test_branches_of_different_shapes_are_refused():
    with pytest.raises(ipu_bridge.Error, match=r"\(2, 3\) and the shape \(3, 2\).*constant_inputs"):
        ipu_bridge.compile(parse(branches("Transpose(x)")))


def loop(go_on, operands="n, yes", results="y, all", inputs="", **constants):
    text = f"""g (float[2,3] x{inputs}) => ({results}) {{
        y, all = Loop<body = b (int64 i, bool c, float[2,3] s)
                       => (bool d, float[2,3] t, float[2,3] u) {{
            f = Cast<to=1>(i)  a = Abs(x)  m = Add(a, f)  t = Add(s, m)  u = Neg(t)
            top = ReduceMax<keepdims=0>(t)
            d = {go_on}
        }}>({operands}, x) }}"""
    return parse(text, **{"yes": True, **constants})


@pytest.mark.parametrize("trips", [0, 1, 4])
@pytest.mark.parametrize("operands", ["n, yes", 'n, ""'])
def test_counted_loop(trips, operands):
    assert_matches(loop("Identity(c)", operands, n=trips), {"x": X})


@pytest.mark.parametrize("operands", ["n, yes", '"", yes'])
def test_loop_whose_condition_folds(operands):
    assert_matches(loop("Less(i, k)", operands, n=2**63 - 1, k=3), {"x": X})


@pytest.mark.parametrize("bound", [-1.0, 9.0, 1e6])
@pytest.mark.parametrize("start", [True, False])
def test_loop_with_a_run_time_condition_is_masked(bound, start):
    model = loop("Less(top, k)", "n, go", "y", ", bool go", n=6, k=bound)
    assert_matches(model, {"x": X, "go": np.array(start)})


def test_a_stopped_loop_stays_stopped():
    model = loop("Greater(top, k)", results="y", n=6, k=6.0)
    assert_matches(model, {"x": X})


@pytest.mark.parametrize("bound", [0.0, 1.5, 99.0])
def test_a_masked_loop_counts_only_real_trips(bound):
    text = """g (float x) => (count) {
        count = Loop<body = b (int64 i, bool c, float k) => (bool d, float next) {
            next = Add(k, one)  d = Less(k, x) }>(n, yes, zero) }"""
    assert_matches(parse(text, n=5, yes=True, zero=0.0, one=1.0), {"x": np.array(bound, "f")})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (loop("Identity(c)", n=10**9), "1,000,000,000 trips"),
        (loop("Identity(c)", '"", yes'), "unbounded"),
        (loop("Identity(c)", inputs=", int64 n"), "trip count"),
        (loop("Less(top, k)", n=4, k=1.0), "number of trips"),
        (loop("Less(top, k)", '"", yes', "y", k=1.0), "number of trips"),
    ],
)
def test_loops_without_a_static_form_are_refused(model, message):
    with pytest.raises(ipu_bridge.Error, match=message):
        ipu_bridge.compile(model)


SCAN_BODY = """num_scan_inputs = 2,
    body = b (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] u) {
        m = Mul(s, p)  t = Add(m, q)  u = Neg(t) }"""


@pytest.mark.parametrize("direction", [0, 1])
@pytest.mark.parametrize("axis", [0, -1])
def test_scan(direction, axis):
    text = f"""g (float[3] h, float[4,3] a, float[3,4] b) => (y, z) {{
        y, z = Scan<{SCAN_BODY}, scan_input_axes = [0, -1],
            scan_input_directions = [{direction}, 1],
            scan_output_axes = [{axis}], scan_output_directions = [{direction}]>(h, a, b) }}"""
    assert_matches(parse(text, 11), {"h": normal(3), "a": normal(4, 3), "b": normal(3, 4)})


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_with_a_batch_axis(lengths):
    text = f"""g (float[2,3] h, float[2,4,3] a) => (y, z) {{
        y, z = Scan<{SCAN_BODY}, directions = [0, 1]>({lengths}, h, a, a) }}"""
    assert_matches(parse(text, 8, lengths=[2, 4]), {"h": X, "a": normal(2, 4, 3)})
