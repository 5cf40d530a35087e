"""Loops that stay loops on the device."""

import logging

import numpy as np
import onnx
import pytest

import ipu_bridge
from tests.popart_double.backend import Device
from tests.support import (
    assert_close,
    assert_matches,
    lowered_graph,
    lowered_ops,
    normal,
    onnx_runtime,
    parse,
)

X, W = normal(2, 8), normal(8, 8) / 4
CONSTANTS = {"yes": True, "no": False, "zero": 0, "one": 1, "w": W, "axis": [0]}


def on_device(model, feeds, **options):
    compiled = assert_matches(model, feeds, host_fallback=False, **options)
    assert "Loop" in lowered_ops(compiled)
    return compiled


def trips(compiled):
    (loop,) = (node for node in lowered_graph(compiled) if node.op_type == "Loop")
    return loop.inputs[0].const_value.numpy().item()


def recurrence(n=50, results="y, all"):
    """The body reads a weight and an input from outside, and has a part that never changes."""
    text = f"""g (float[2,8] x) => ({results}) {{
        y, all = Loop<body = b (int64 i, bool c, float[2,8] s) => (d, t, u) {{
            d = Identity(c)  f = Cast<to=1>(i)  wave = Sin(f)  e = Erf(x)  p = MatMul(s, w)
            q = Add(p, e)  r = Add(q, wave)  t = Tanh(r)  u = Neg(t) }}>(n, yes, x) }}"""
    return parse(text, n=n, **CONSTANTS)


def while_(test="Less(next, n)", step="next = Add(k, one)", start="zero", n=500):
    """`while k < n and sum(s) < limit`, with no trip count."""
    text = f"""g (float[2,8] x, float limit, bool go) => (y, count) {{
        y, count = Loop<body = b (int64 i, bool c, float[2,8] s, int64 k) => (d, t, next) {{
            a = Abs(x)  t = Add(s, a)  total = ReduceSum<keepdims=0>(t)  small = Less(total, limit)
            {step}  more = {test}  d = And(more, small) }}>("", go, x, {start}) }}"""
    return parse(text, n=n, three=3, **CONSTANTS)


def feeds(limit, go=True):
    return {"x": X, "limit": np.array(limit, "f"), "go": np.array(go)}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_a_long_fixed_loop(precision, tolerance):
    compiled = on_device(recurrence(), {"x": X}, precision=precision, tolerance=tolerance)
    assert "Erf" in lowered_ops(compiled)
    weights = [v for v in lowered_graph(compiled).initializers.values() if v.shape == [8, 8]]
    assert [w.dtype.itemsize for w in weights] == [int(precision[2:]) // 8]


def test_a_short_loop_is_unrolled():
    assert "Loop" not in lowered_ops(assert_matches(recurrence(32), {"x": X}))


@pytest.mark.parametrize(
    ("form", "bound"),
    [
        ({}, 500),
        ({"n": 3}, 3),
        ({"test": "LessOrEqual(next, n)"}, 501),
        ({"test": "Less(i, n)"}, 501),
        ({"step": "next = Add(k, three)"}, 167),
        ({"step": "next = Sub(k, one)", "test": "Greater(next, zero)", "start": "n"}, 500),
        ({"step": "later = Add(k, one)  next = Where(small, later, k)"}, 500),
    ],
)
def test_a_counter_in_the_condition_bounds_a_loop(form, bound):
    model = while_(**form)
    compiled = on_device(model, feeds(60))
    assert trips(compiled) == bound
    for given in (feeds(-99), feeds(1e9), feeds(60, go=False)):
        for got, expected in zip(
            compiled.run(given).values(), onnx_runtime(model, given), strict=True
        ):
            assert_close(got, expected)


@pytest.mark.parametrize(
    "step",
    [
        "big = Greater(total, limit)  later = Add(k, one)  next = Where(big, later, k)",
        "later = Add(k, one)  next = Mod(later, three)",
    ],
)
def test_what_only_looks_like_a_counter_bounds_nothing(step):
    with pytest.raises(ipu_bridge.CompileError, match="number of trips"):
        ipu_bridge.compile(while_(step=step), host_fallback=False)


@pytest.mark.uses_host
def test_a_stack_whose_length_depends_on_the_data_is_made_on_the_host():
    text = """g (float[2,8] x) => (all) {
        y, all = Loop<body = b (int64 i, bool c, float[2,8] s) => (d, t, u) {
            t = Add(s, s)  u = Neg(t)  top = ReduceMax<keepdims=0>(t)  d = Less(top, k)
        }>(n, yes, x) }"""
    model = parse(text, n=99, k=50.0, yes=True)
    with pytest.raises(ipu_bridge.CompileError, match="number of trips"):
        ipu_bridge.compile(model, host_fallback=False)
    assert_matches(model, {"x": X})


def windows(width, n):
    text = """g (float[40,4] x) => (y) {
        first = ReduceSum<keepdims=0>(x, axis)
        y = Loop<body = b (int64 i, bool c, float[4] s) => (d, t) {
            d = Identity(c)  start = Unsqueeze(i, axis)  end = Add(start, width)
            part = Slice(x, start, end, axis)  a = ReduceSum<keepdims=0>(part, axis)
            stop = Add(i, width)  places = Range(i, stop, one)  rows = Gather(w, places)
            m = ReduceMax<keepdims=0>(rows, axis)  p = Mul(a, m)  t = Add(s, p)
        }>(n, yes, first) }"""
    return parse(text, **{**CONSTANTS, "w": normal(50, 4), "width": width, "n": n})


def test_a_slice_and_a_range_may_move_with_the_counter():
    on_device(windows(3, 38), {"x": normal(40, 4)})


def test_a_slice_that_gets_shorter_at_the_end_is_unrolled():
    assert "Loop" not in lowered_ops(assert_matches(windows(3, 39), {"x": normal(40, 4)}))


@pytest.mark.parametrize("update", ["Add(k, one)", "Add(k, i)"])
def test_a_result_that_needs_no_input_can_still_be_a_shape(update):
    text = f"""g (float[2,8] x) => (z) {{
        y, count = Loop<body = b (int64 i, bool c, float[2,8] s, int64 k) => (d, t, next) {{
            d = Identity(c)  t = Sin(s)  next = {update} }}>(n, yes, x, zero)
        r = Range(zero, count, one)  f = Cast<to=1>(r)  m = ReduceSum(y)  z = Mul(f, m) }}"""
    assert_matches(parse(text, n=40, **CONSTANTS), {"x": X}, host_fallback=False)


@pytest.mark.parametrize("direction", [0, 1])
@pytest.mark.parametrize("axis", [0, -1])
def test_a_long_scan(direction, axis):
    text = f"""g (float[3] h, float[40,3] a, float[3,40] b) => (y, z) {{
        y, z = Scan<num_scan_inputs = 2, scan_input_axes = [0, -1],
            scan_input_directions = [{direction}, 1],
            scan_output_axes = [{axis}], scan_output_directions = [{direction}],
            body = step (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] u) {{
                m = Mul(s, p)  t = Add(m, q)  u = Neg(t) }}>(h, a, b) }}"""
    on_device(parse(text, 11), {"h": normal(3), "a": normal(40, 3), "b": normal(3, 40)})


@pytest.mark.parametrize(
    ("read", "write", "stays_a_loop"),
    [("last", '""', True), ("i", "next", True), ("zero", '""', False), ("last", "zero", False)],
)
def test_a_sequence_that_grows_at_its_end_is_stacked(read, write, stays_a_loop):
    text = f"""g (float[2,8] x) => (y) {{
        first = SequenceConstruct(x)
        all = Loop<body = b (int64 i, bool c, seq(float[2,8]) s) => (d, t) {{
            d = Identity(c)  next = Add(i, one)  h = SequenceAt(s, {read})  p = MatMul(h, w)
            q = Cos(p)  t = SequenceInsert(s, q, {write}) }}>(n, yes, first)
        y = ConcatFromSequence<axis = 1>(all) }}"""
    compiled = assert_matches(parse(text, n=40, last=-1, **CONSTANTS), {"x": X})
    assert ("Loop" in lowered_ops(compiled)) == stays_a_loop


def nested():
    text = """g (float[2,8] x) => (y) {
        y = Loop<body = outer (int64 i, bool c, float[2,8] s) => (d, t) {
            d = Identity(c)
            t = Loop<body = inner (int64 j, bool e, float[2,8] u) => (f, v) {
                f = Identity(e)  p = MatMul(u, w)  q = Add(p, x)  r = Add(q, s)  v = Tanh(r)
            }>(n, yes, s) }>(n, yes, x) }"""
    return parse(text, n=40, **{**CONSTANTS, "w": W / 4})


@pytest.mark.parametrize("taken", [True, False])
def test_a_loop_in_a_branch_that_is_not_taken_meets_no_bad_index(taken):
    text = """g (float[4] x, int64 k, bool go) => (y) {
        y = If<then_branch = a () => (p) {
            last, all = Loop<body = b (int64 i, bool c, float[4] s) => (d, t, u) {
                d = Identity(c)  j = Add(i, k)  row = Gather(w, j)  t = Add(s, row)  u = Neg(t)
            }>(n, yes, x)
            p = ReduceSum<keepdims=0>(all, axis) },
            else_branch = e () => (q) { q = Neg(x) }>(go) }"""
    model = parse(text, n=40, **{**CONSTANTS, "w": normal(40, 4)})
    on_device(model, {"x": normal(4), "k": np.array(0 if taken else 99), "go": np.array(taken)})


MODELS = [(recurrence(), {"x": X}), (while_(), feeds(60)), (nested(), {"x": X})]


@pytest.mark.parametrize(("model", "given"), MODELS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_saved_exported_and_driven_loops_give_the_same(model, given, precision, machine, tmp_path):
    machine.devices.append(Device(1))
    compiled = on_device(model, given, precision=precision, tolerance=1e-2, dump=tmp_path / "dump")
    compiled.save(tmp_path / "m.ipub")
    compiled.export_onnx(tmp_path / "m.onnx")
    assert b"captured" not in onnx.load(tmp_path / "m.onnx").SerializeToString()
    copies = (
        ipu_bridge.load(tmp_path / "m.ipub", device="simulator"),
        ipu_bridge.load(tmp_path / "m.ipub", device="ipu"),
        ipu_bridge.compile(tmp_path / "m.onnx", device="simulator", host_fallback=False),
    )
    for copy in copies:
        assert "Loop" in lowered_ops(copy)
        pairs = zip(copy.run(given).values(), compiled.run(given).values(), strict=True)
        for got, expected in pairs:
            assert_close(got.astype(expected.dtype), expected, 1e-3)


def test_a_running_total_is_not_rounded_to_half_precision():
    text = """g (float[2,8] x) => (y) {
        y = Loop<body = b (int64 i, bool c, float[2,8] s) => (d, t) {
            d = Identity(c)  t = Add(s, x) }>(n, yes, x) }"""
    on_device(parse(text, n=5000, yes=True), {"x": X}, precision="fp16", tolerance=1e-3)


def test_saturating_in_a_body_is_reported(caplog):
    text = """g (float[2,8] x) => (y) {
        y = Loop<body = b (int64 i, bool c, float[2,8] s) => (d, t) {
            d = Identity(c)  [product] p = MatMul(s, w)  t = Tanh(p) }>(n, yes, x) }"""
    model = ipu_bridge.compile(
        parse(text, n=40, yes=True, w=np.ones((8, 8), "f")), precision="fp16"
    )
    with caplog.at_level(logging.WARNING, "ipu_bridge"):
        model(X)
        assert "saturated" not in caplog.text
        model(np.full((2, 8), 3e4, "f"))
    assert "'product' saturated" in caplog.text


def test_wrapping_around_in_a_body_is_reported_by_a_loaded_model(caplog, tmp_path):
    text = """g (int64[2] x) => (y) {
        y = Loop<body = b (int64 i, bool c, int64[2] s) => (d, t) {
            d = Identity(c)  [twice] t = Add(s, s) }>(n, yes, x) }"""
    ipu_bridge.compile(parse(text, n=40, yes=True)).save(tmp_path / "m.ipub")
    with caplog.at_level(logging.WARNING, "ipu_bridge"):
        ipu_bridge.load(tmp_path / "m.ipub")(np.array([0, 1]))
    assert "'twice' wrapped around" in caplog.text


def test_the_plan_counts_code_and_weights_once_and_cycles_for_every_trip():
    few, many = (ipu_bridge.compile(recurrence(n, "y")).report().ipus[0] for n in (100, 1000))
    assert few.code_bytes == many.code_bytes
    assert W.nbytes <= few.weight_bytes == many.weight_bytes < 2 * W.nbytes
    assert many.cycles == pytest.approx(10 * few.cycles, rel=0.02)


def test_rows_that_end_a_loop_together_are_not_split_into_batches():
    text = """g (float[N,8] x) => (float[N,8] y) {
        y = Loop<body = b (int64 i, bool c, float[N,8] s) => (d, t) {
            t = Add(s, s)  top = ReduceMax<keepdims=0>(t)  d = Less(top, k) }>(n, yes, x) }"""
    with pytest.raises(ipu_bridge.Error, match="rows"):
        ipu_bridge.compile(parse(text, n=40, k=1e30, yes=True), batch_size=2)(normal(5, 8))


def test_a_fixed_loop_takes_any_number_of_rows():
    text = """g (float[N,8] x) => (float[N,8] y) {
        y = Loop<body = b (int64 i, bool c, float[N,8] s) => (d, t) {
            d = Identity(c)  p = MatMul(s, w)  q = Add(p, x)  t = Tanh(q) }>(n, yes, x) }"""
    on_device(parse(text, n=40, **CONSTANTS), {"x": normal(5, 8)}, batch_size=2)


def test_the_host_checks_the_indices_that_a_body_takes_from_an_input():
    text = """g (float[8] h, int64[40] ids) => (y) {
        y = Scan<num_scan_inputs = 1, body = b (float[8] s, int64 id) => (float[8] t) {
            [lookup] row = Gather(w, id)  t = Add(s, row) }>(h, ids) }"""
    ids = np.arange(40) % 8
    compiled = on_device(parse(text, w=W), {"h": X[0], "ids": ids})
    ids[-1] = 8
    with pytest.raises(ipu_bridge.InputError, match=r"'lookup'.*axis of 8.*'ids', from 0 to 8"):
        compiled(X[0], ids)


def test_a_loop_is_placed_on_one_of_several_ipus(machine):
    machine.devices += [Device(1), Device(2)]
    text = """g (float[2,8] x) => (y) {
        h = MatMul(x, w)
        [second] y = Loop<body = b (int64 i, bool c, float[2,8] s) => (d, t) {
            d = Identity(c)  p = MatMul(s, w)  q = Add(p, h)  t = Tanh(q) }>(n, yes, x) }"""
    model = parse(text, n=40, **CONSTANTS)
    compiled = on_device(model, {"x": X}, num_ipus=2, split_at=["second"], device="ipu")
    (loop,) = (node for node in lowered_graph(compiled) if node.op_type == "Loop")
    nodes = [loop, *loop.attributes["body"].value]
    assert {node.attributes.get_int("__ipu_number") for node in nodes} == {1}


def test_a_loop_reads_and_writes_state(machine):
    machine.devices.append(Device(1))
    source, x = recurrence(results="y"), np.zeros_like(X)
    model = ipu_bridge.compile(source, state={"x": "y"}, outputs=["y", "all"], device="ipu")
    for _ in range(2):
        (x,) = onnx_runtime(source, {"x": x})
        assert_close(model.run({})["all"][-1], -x)
