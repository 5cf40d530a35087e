import json

import numpy as np
import onnx
import pytest

import ipu_bridge
from ipu_bridge.cli import main
from tests.support import assert_close, normal, onnx_runtime, parse

X = normal(4, 8)
BLOCKS = 20


def planted(fault):
    """Blocks of MatMul and Tanh, with `fault`, from t9 to `faulty`, in the middle."""
    lines, weights, x = [], {}, "x"
    for i in range(BLOCKS):
        weights[f"w{i}"] = np.linalg.qr(normal(8, 8, seed=i))[0].astype(np.float32)
        lines += [f"[product{i}] p{i} = MatMul({x}, w{i})", f"[tanh{i}] t{i} = Tanh(p{i})"]
        x = f"t{i}"
        if i == 9:
            lines, x = [*lines, fault], "faulty"
    body = "\n".join(lines)
    text = f"g (float[4, 8] x) => (float[4, 8] {x}) {{ {body} }}"
    eye = np.eye(8, dtype=np.float32)
    return parse(text, up=eye * 1024, down=eye / 1024, offset=[500.0], **weights)


OVERFLOW = planted("""[gain] a = MatMul(t9, up) [blow_up] e = MatMul(a, up)
    [back] l = MatMul(e, down) [shrink] faulty = MatMul(l, down)""")
CANCELLATION = planted("""[lift] a = Add(t9, offset)
    [absolute] b = Abs(a) [drop] faulty = Sub(b, offset)""")


def checked(model, tmp_path, capsys, *more, x=X):
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    status = main(["check", str(tmp_path / "m.onnx"), "--input", str(tmp_path / "x.npy"), *more])
    return status, capsys.readouterr().out


def test_on_layer_gives_each_layer_in_order_with_the_sources_dtype():
    model = parse("""g (float[4, 8] x) => (int64[4] best) {
        [square] s = Mul(x, x)
        [halves] a, b = Split<axis = 1, num_outputs = 2>(s)
        d = Sub(a, b)
        [pick] best = ArgMax<axis = 1, keepdims = 0>(d) }""")
    seen = {}
    results = ipu_bridge.compile(model, precision="fp16").run({"x": X}, on_layer=seen.__setitem__)
    difference = X[:, :4] ** 2 - X[:, 4:] ** 2
    expected = [X * X, X[:, :4] ** 2, X[:, 4:] ** 2, difference, difference.argmax(1)]
    assert list(seen) == ["square", "halves", "b", "d", "pick"]
    for got, wanted in zip(seen.values(), expected, strict=True):
        assert_close(got, wanted, 2e-3)
    assert_close(results["best"], expected[-1])


@pytest.mark.parametrize(
    ("model", "layer", "status"),
    [(OVERFLOW, "blow_up", "overflows"), (CANCELLATION, "drop", "drifts")],
    ids=["overflow", "cancellation"],
)
def test_check_names_the_first_layer_at_fault(model, layer, status, tmp_path, capsys):
    code, text = checked(model, tmp_path, capsys, "--json", "--tolerance", "0.05")
    first = json.loads(text)["first"]
    assert (code, first["layer"], first["status"]) == (1, layer, status)
    assert repr(layer) in checked(model, tmp_path, capsys)[1]
    assert checked(model, tmp_path, capsys, "--precision", "fp32")[0] == 0


def test_a_clamped_attention_mask_is_no_fault(tmp_path, capsys):
    model = parse(
        """g (float[4, 8] x) => (y) {
        hidden = Less(x, zero) mask = Where(hidden, lowest, zero)
        s = Add(x, mask) y = Softmax(s) }""",
        zero=0.0,
        lowest=-3.4e38,
    )
    assert checked(model, tmp_path, capsys)[0] == 0


@pytest.mark.parametrize("model", [OVERFLOW, CANCELLATION], ids=["overflow", "cancellation"])
def test_auto_repairs_with_few_layers(model):
    (expected,) = onnx_runtime(model, {"x": X})
    with pytest.raises(AssertionError):
        assert_close(ipu_bridge.compile(model, precision="fp16")(X), expected, 0.01)
    compiled = ipu_bridge.compile(model, precision="auto", example_inputs=X)
    assert_close(compiled(X), expected, 0.01)
    assert 0 < len(compiled.keep_fp32) < len(model.graph.node) / 10


def test_auto_keeps_nothing_it_need_not_and_meets_any_tolerance():
    model = planted("faulty = Relu(t9)")
    assert not ipu_bridge.compile(model, precision="auto", example_inputs=X).keep_fp32
    exact = ipu_bridge.compile(model, precision="auto", example_inputs=X, tolerance=1e-5)
    assert_close(exact(X), onnx_runtime(model, {"x": X})[0], 1e-5)


def test_auto_needs_a_sample():
    with pytest.raises(ipu_bridge.OptionError, match="example_inputs"):
        ipu_bridge.compile(OVERFLOW, precision="auto")


@pytest.mark.parametrize(
    ("shape", "body", "weights"),
    [
        (
            (1, 4, 6, 6),
            "[big] a = Conv(x, w) r = Relu(a) y = InstanceNormalization(r, v, v)",
            {"w": normal(4, 4, 3, 3) * 1e4, "v": normal(4)},
        ),
        (
            (4, 64),
            "[big] a = Gemm(x, w) r = Relu(a) y = LayerNormalization(r, v)",
            {"w": normal(64, 64) * 1e4, "v": normal(64)},
        ),
        (
            (1, 8, 64),
            """q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(q) [big] a = MatMul(q, k)
            s = Mul(a, v) p = Softmax(s) y = MatMul(p, x)""",
            {"w": normal(64, 64) * 10, "v": [1e-4]},
        ),
    ],
    ids=["conv", "gemm", "attention"],
)
def test_an_overflowing_product_is_named_and_repaired(shape, body, weights, tmp_path, capsys):
    x = normal(*shape, seed=1)
    model = parse(f"g (float{list(shape)} x) => (y) {{ {body} }}", **weights)
    first = json.loads(checked(model, tmp_path, capsys, "--json", x=x)[1])["first"]
    assert (first["layer"], first["status"]) == ("big", "overflows")
    compiled = ipu_bridge.compile(model, precision="auto", example_inputs=x)
    assert_close(compiled(x), onnx_runtime(model, {"x": x})[0], 0.01)
