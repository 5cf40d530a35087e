"""What the device cannot run goes to the host, and the results are ONNX Runtime's."""

import html
import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import ipu_bridge
from ipu_bridge.base.user_rules import USER_RULES
from ipu_bridge.cli import main
from ipu_bridge.executable.executable import HostSegment
from ipu_bridge.lowering import registry
from tests.popart_double.backend import Device
from tests.support import assert_close, assert_matches, normal, onnx_runtime, parse

pytestmark = pytest.mark.uses_host
X = {"x": normal(4, 6)}
WEIGHTS = {"w": normal(6, 6), "v": normal(6, 6, seed=1), "zero": [0], "one": [1]}


def source(body, outputs="y", inputs="float[4, 6] x", **more):
    model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **WEIGHTS, **more)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model


def places(model):
    return ["host" if isinstance(s, HostSegment) else "device" for s in model._current().segments]


def on_host(model):
    return [layer.op_type for layer in model.report().on_host]


AFTER = source("h = MatMul(x, w) r = Relu(h) [find] y = NonZero(r)")
NORMALIZER = 'ai.onnx.ml.Normalizer<norm = "L2">'


@pytest.mark.parametrize(
    ("body", "expected", "hosted"),
    [
        ("h = MatMul(x, w) r = Relu(h) y = NonZero(r)", "device host", "NonZero"),
        (f"n = {NORMALIZER}(x) y = MatMul(n, w)", "host device", "Normalizer"),
        (
            f"h = MatMul(x, w) n = {NORMALIZER}(h) y = MatMul(n, v)",
            "device host device",
            "Normalizer",
        ),
        (f"h = MatMul(x, w) n = {NORMALIZER}(h) y = Relu(n)", "device host", "Normalizer Relu"),
        ("y = Unique(x)", "host", "Unique"),
        (
            "h = MatMul(x, w) u = Unique(h) m = ReduceMax(u) p = Mul(h, m) y = MatMul(p, v)",
            "device host device",
            "Unique ReduceMax",
        ),
        (
            "h = MatMul(x, w) t = Tile(h, nine) r = Relu(t) y = NonZero(r)",
            "device host",
            "Tile Relu NonZero",
        ),
        (
            "h = MatMul(x, w) s = SplitToSequence(h) i = NonZero(x) n = Size(i) k = Mod(n, two) "
            "y = SequenceAt(s, k)",
            "host device host",
            "SplitToSequence NonZero Size Mod SequenceAt",
        ),
    ],
)
def test_the_cut(body, expected, hosted, tmp_path):
    model = assert_matches(source(body, nine=[3, 3], two=2), X)
    assert (places(model), on_host(model)) == (expected.split(), hosted.split())
    model.save(tmp_path / "m.ipub")
    loaded = ipu_bridge.load(tmp_path / "m.ipub")
    assert_close(loaded.run(X)["y"], model.run(X)["y"], 0)
    assert (loaded.signature, loaded.report()) == (model.signature, model.report())


@pytest.mark.parametrize(
    ("element", "x"),
    [("double", 1 + np.arange(6) * 1e-12), ("int64", 2**40 + np.arange(6))],
)
def test_wide_values_reach_the_host_whole(element, x):
    body = "r = Reshape(ids, pairs) t = Transpose(r) y = Unique(t) z = MatMul(x, w)"
    model = source(body, "y, z", f"float[4, 6] x, {element}[6] ids", pairs=[3, 2])
    compiled = ipu_bridge.compile(model)
    assert compiled(X["x"], x)[0].tolist() == x.tolist()
    assert on_host(compiled) == ["Reshape", "Transpose", "Unique"]


def test_an_empty_sequence_can_be_filled_on_the_host():
    body = (
        "h = MatMul(x, w) e = SequenceEmpty<dtype = 7>() same = Identity(e) i = NonZero(h) "
        "s = SequenceInsert(same, i) y = ConcatFromSequence<axis = 0>(s)"
    )
    assert places(assert_matches(source(body), X)) == ["device", "host"]


def test_one_warning_and_the_report_say_what_and_why(caplog, tmp_path):
    model = ipu_bridge.compile(
        source("h = MatMul(x, w) [find] y = NonZero(h)", inputs="float[N, 6] x")
    )
    for rows in (4, 2):
        assert model(normal(rows, 6)).shape == (2, 6 * rows)
    said = "NonZero 'find': the shape of its result depends on the data"
    assert caplog.text.count(said) == 1
    assert said in str(model.report())
    model.report().to_html(tmp_path / "report.html")
    assert said in html.unescape((tmp_path / "report.html").read_text())


def test_without_fallback_it_is_refused_and_it_is_not_one_graph(tmp_path):
    with pytest.raises(ipu_bridge.CompileError, match=r"NonZero 'find'.*outputs=\['r'\]"):
        ipu_bridge.compile(AFTER, host_fallback=False)
    with pytest.raises(ipu_bridge.OptionError, match="not one graph"):
        ipu_bridge.compile(AFTER).export_onnx(tmp_path / "m.onnx")


def test_shapes_are_folded_and_fixed_outputs_are_given():
    body = "h = MatMul(x, w) s = Shape(h) m = ReduceMax(h) i = NonZero(m) y = Add(i, s)"
    model = assert_matches(source(body, "y, s, x, w"), X)
    assert model.report().transfer_bytes == 4 * 6 * 4 + 4


def test_random_numbers_are_drawn_before_the_device_runs():
    model = ipu_bridge.compile(
        source("h = MatMul(x, w) n = RandomNormalLike(h) s = Add(h, n) y = MatMul(s, v)")
    )
    assert places(model) == ["host", "device"]
    noise = [model(X["x"]) @ np.linalg.inv(WEIGHTS["v"]) - X["x"] @ WEIGHTS["w"] for _ in range(50)]
    assert (np.mean(noise), np.std(noise)) == pytest.approx((0, 1), abs=0.15)


def test_what_neither_can_run_is_refused():
    unknown = source("y = example.Mystery(x)")
    unknown.opset_import.add(domain="example", version=1)
    with pytest.raises(ipu_bridge.CompileError, match=r"Mystery.*host either"):
        ipu_bridge.compile(unknown)
    with pytest.raises(ipu_bridge.CompileError, match="do not broadcast"):
        ipu_bridge.compile(source("a = Add(x, w) y = NonZero(a)"))


def test_a_bug_in_a_rule_never_falls_back(monkeypatch):
    monkeypatch.setitem(registry.RULES, ("", "Relu"), [registry.Rule(lambda g, x: 1 / 0, 1)])
    with pytest.raises(ipu_bridge.InternalError, match="Relu"):
        ipu_bridge.compile(source(f"n = {NORMALIZER}(x) y = Relu(n)"))


def test_micro_batches_layers_and_half_precision():
    between = source(f"[first] h = MatMul(x, w) n = {NORMALIZER}(h) [last] y = MatMul(n, v)")
    model, x, layers = ipu_bridge.compile(between, batches_per_step=2), normal(8, 6), {}
    expected = np.concatenate([onnx_runtime(between, {"x": rows})[0] for rows in np.split(x, 2)])
    assert_close(model.run({"x": x}, on_layer=layers.__setitem__)["y"], expected)
    assert list(layers) == ["first", "last"]
    assert_matches(between, X, precision="auto", example_inputs=X, keep_fp32="last", tolerance=1e-2)
    with pytest.raises(ipu_bridge.CompileError, match="micro-batches cannot be joined"):
        ipu_bridge.compile(AFTER, batches_per_step=2)


def test_a_state_stays_on_the_device():
    body = "next = Add(sum, x) h = MatMul(next, w) y = NonZero(h)"
    stateful = source(body, "y, next", "float[4, 6] x, float[4, 6] sum")
    model = ipu_bridge.compile(stateful, state={"sum": "next"})
    assert [model(x).shape for x in (X["x"], -X["x"])] == [(2, 24), (2, 0)]


PICKED = "h = MatMul(x, w) c = Greater(keep, half) picked = Compress<axis = 0>(h, c) "


def picking(body):
    return source(
        PICKED + body, "float[K, 6] y", "float[4, 6] x, float[4] keep", half=0.5, row=[-1, 6]
    )


@pytest.mark.parametrize("key", ["K", "rows", 0])
def test_with_buckets_rows_return_to_the_device(key, tmp_path):
    model = picking(
        "p = MatMul(picked, v) s = Shape(p) r = Reshape(p, s) t = Tanh(r) y = CumSum(t, axis)"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "axis"))
    compiled = ipu_bridge.compile(model, buckets={key: [2, 3]})
    assert on_host(compiled) == ["Compress", "CumSum"]
    compiled.save(tmp_path / "m.ipub")
    for count in range(5):
        feeds = X | {"keep": np.float32(np.arange(4) < count)}
        (expected,) = onnx_runtime(model, feeds)
        assert_close(ipu_bridge.load(tmp_path / "m.ipub").run(feeds)["y"], expected)


def test_work_that_would_see_the_padding_stays_on_the_host(caplog):
    model = picking("p = MatMul(picked, v) n = Shape<end = 1>(p) f = Cast<to = 1>(n) y = Div(p, f)")
    feeds = X | {"keep": np.float32([1, 0, 1, 1])}
    assert "Div" in on_host(assert_matches(model, feeds, buckets={"K": [4]}))
    with pytest.raises(ipu_bridge.OptionError, match="depends on the data"):
        ipu_bridge.compile(source("y = Relu(x)"), buckets={"rows": [4]})


@pytest.mark.parametrize(
    "body",
    [
        "n = Shape<end = 1>(p) c3 = Equal(n, three) y = Where(c3, p, picked)",
        "n = Shape<end = 1>(p) c3 = Equal(n, three) y = If(c3) <"
        "then_branch = a () => (t) { t = Relu(p) }, else_branch = b () => (e) { e = Neg(p) }>",
        "y = Slice(p, zero, twenty, zero)",
        "y = Slice(p, last_twenty, end)",
    ],
)
def test_work_that_depends_on_the_number_of_rows_stays_on_the_host(body):
    model = source(
        f"{PICKED} p = MatMul(picked, v) {body}",
        inputs="float[30, 6] x, float[30] keep",
        half=0.5,
        three=[3],
        twenty=[20],
        last_twenty=[-20],
        end=[2**31],
    )
    compiled = ipu_bridge.compile(model, buckets={"rows": [2, 4]})
    assert "MatMul" not in on_host(compiled)
    for count in (3, 30):
        feeds = {"x": normal(30, 6), "keep": np.float32(np.arange(30) < count)}
        assert_close(compiled.run(feeds)["y"], onnx_runtime(model, feeds)[0])


def test_a_users_operator_can_follow_the_host(monkeypatch):
    monkeypatch.setitem(USER_RULES, ("", "Abs"), {1: lambda g, x: g.op("Neg", x)})
    body = f"n = {NORMALIZER}(x) a = Abs(n) r = Relu(a) y = NonZero(r)"
    (expected,) = onnx_runtime(source(body.replace("Abs", "Neg")), X)
    assert_close(ipu_bridge.compile(source(body))(X["x"]), expected)


def test_strings_can_be_constant_inputs():
    encoder = 'ai.onnx.ml.LabelEncoder<keys_strings = ["a", "é"], values_int64s = [0, 1]>'
    model = source(f"i = {encoder}(s) e = Gather(w, i) y = MatMul(e, v)", inputs="string[2] s")
    words = {"s": np.array(["é", "a"], object)}
    assert_close(ipu_bridge.compile(model, constant_inputs=words)(), onnx_runtime(model, words)[0])


@pytest.mark.parametrize("precision", ["fp16", "auto"])
def test_half_precision_is_compared_on_sequences_and_strings(precision):
    model = source(
        "h = MatMul(x, w) y = SplitToSequence(h) i = ArgMax<axis = 1>(h) z = Gather(names, i)",
        "seq(float[1, 6]) y, z",
    )
    names = onnx.numpy_helper.from_array(np.array(list("abcdef"), object), "names")
    model.graph.initializer.append(names)
    rows, labels = ipu_bridge.compile(model, precision=precision, example_inputs=X)(X["x"])
    expected = onnx_runtime(model, X)
    assert_close(np.array(rows), np.array(expected[0]), 1e-2)
    assert labels.tolist() == expected[1].tolist()


def test_check_takes_strings(tmp_path, capsys):
    encoder = 'ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [0, 1]>'
    model = source(f"i = {encoder}(s) e = Gather(w, i) y = MatMul(e, v)", inputs="string[2] s")
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "s.npy", ["b", "a"])
    assert main(["check", str(tmp_path / "m.onnx"), "-i", str(tmp_path / "s.npy")]) == 0
    assert "layers with the source model" in capsys.readouterr().out


def test_check_does_not_take_random_numbers_for_drift(tmp_path, capsys):
    body = "h = MatMul(x, w) r = RandomNormalLike(h) a = Max(h, r) y = MatMul(a, v)"
    onnx.save(source(body), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X["x"])
    assert main(["check", str(tmp_path / "m.onnx"), "-i", str(tmp_path / "x.npy")]) == 0
    assert "Compared 1 layers" in capsys.readouterr().out


def test_strings_and_maps():
    model = source(
        """i = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [0, 1]>(words)
        e = Gather(w, i) h = MatMul(e, v) best = ArgMax<axis = 1, keepdims = 0>(h)
        y = Cast<to = 8>(best) z = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2, 3, 4, 5]>(h)""",
        "y, z",
        "string[3] words",
    )
    by_label = helper.make_map_type_proto(
        TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    )
    model.graph.output[1].type.CopyFrom(helper.make_sequence_type_proto(by_label))
    compiled, words = ipu_bridge.compile(model), np.array(["b", "a", "b"], object)
    (labels, scores), expected = compiled(words.astype(str)), onnx_runtime(model, {"words": words})
    assert places(compiled) == ["host", "device", "host"]
    assert labels.tolist() == expected[0].tolist()
    assert scores[1] == pytest.approx(expected[1][1], rel=1e-5)
    with pytest.raises(ipu_bridge.InputError, match="must hold strings"):
        compiled([1, 2, 3])


@pytest.mark.parametrize(
    ("options", "cause"), [({"batch_size": 2}, "split and pad"), ({"buckets": {0: [2]}}, "padding")]
)
def test_the_host_is_never_given_padding(options, cause):
    with pytest.raises(ipu_bridge.CompileError, match=cause):
        ipu_bridge.compile(source("y = NonZero(x)", inputs="float[N, 6] x"), **options)


@pytest.mark.own_device
def test_on_an_ipu(machine, caplog):
    machine.devices.append(Device(1))
    with caplog.at_level(logging.WARNING):
        assert_matches(source(f"h = MatMul(x, w) n = {NORMALIZER}(h) y = MatMul(n, v)"), X)
    assert len(machine.sessions) == 2
    assert "load each in turn" in caplog.text
