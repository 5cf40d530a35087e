"""What the simulator warns of: half values that saturate, and 64-bit numbers that do not fit."""

import logging

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.runtime.simulator import session
from tests.support import assert_close, assert_matches, normal, onnx_runtime, parse

pytestmark = pytest.mark.own_device


@pytest.fixture
def warnings(caplog):
    def logged():
        found = (r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)
        return [message for message in found if not message.startswith("Running on")]

    return logged


def compiled(text, weights=None, **options):
    return ipu_bridge.compile(parse(text, **(weights or {})), device="simulator", **options)


def reloaded(model, folder):
    model.save(folder / "m.ipub")
    return ipu_bridge.load(folder / "m.ipub", device="simulator")


SCORES = "g (float[N,64] q) => (y) { t = Transpose(q) [scores] s = MatMul(q, t) y = Mul(s, k) }"


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_overflowing_product_is_named_once_for_all_buckets(is_saved, warnings, tmp_path):
    model = compiled(SCORES, {"k": 0.125}, precision="fp16", buckets={"N": [4, 8]})
    model = reloaded(model, tmp_path) if is_saved else model
    small = model(normal(8, 64))
    assert not warnings()
    for rows in (8, 8, 3):
        np.testing.assert_array_equal(model(normal(rows, 64) + 50), np.float16(65504) / 8)
    (message,) = warnings()
    assert message.startswith("MatMul 'scores' saturated")
    np.testing.assert_array_equal(model(normal(8, 64)), small)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "after",
    [
        *(f"y = {op}(a)" for op in ("Relu", "Abs", "Softsign", "Softmax", "Neg", "ReduceMax")),
        *(f"y = {op}(a)" for op in ("Gelu", "ReduceSum", "GlobalAveragePool", "Transpose")),
        *(f"y = {op}(a, x)" for op in ("Add", "Sub", "Div", "Min", "MatMul")),
        "y = Slice(a, zero, two, last)",
        "y = Mul(a, zeros)",
        'y = Gelu<approximate = "tanh">(a)',
        "s = Sigmoid(a) y = Mul(a, s)",
        "y = LayerNormalization(a, ones)",
        "y = Conv(a, kernel)",
        "y = Conv<strides = [3, 3]>(a, kernel)",
        "f = Flatten<axis = 3>(a) y = Gemm(f, square, ones)",
    ],
)
def test_one_saturated_element_is_seen_whatever_follows(after, sign, warnings):
    weights = {"ones": [1.0] * 4, "zeros": [0.0, 1, 0, 0], "kernel": normal(1, 1, 1, 1) / 9}
    cut = {"zero": [0], "two": [2], "last": [3]}
    text = f"g (float[1,1,4,4] x, float[4,4] w) => (y) {{ [big] a = MatMul(x, w) {after} }}"
    model = compiled(text, weights | {"square": normal(4, 4) / 9} | cut, precision="fp16")
    x, w = normal(1, 1, 4, 4), np.diag(np.float32([1, 1, 300, 1]))
    model(x, w)
    assert not warnings()
    x[0, 0, 1, 2] = sign * 300
    assert np.isfinite(model(x, w)).all()
    (message,) = warnings()
    assert "'big' saturated" in message


def test_the_end_of_the_range_and_true_infinities_are_no_saturation(warnings):
    model = compiled("g (float[3] a, float[3] b) => (y) { y = Add(a, b) }", precision="fp16")
    y = model(np.float32([65504, -np.inf, np.nan]), np.float32([15, 1, 1]))
    np.testing.assert_array_equal(y, [65504, -np.inf, np.nan])
    assert not warnings()
    model(np.float32([65504, -np.inf, 0]), np.float32([16, 1, 1]))
    assert len(warnings()) == 1


@pytest.mark.parametrize("lowest", [-3.4e38, -np.inf])
def test_a_clamped_mask_is_no_saturation(lowest, warnings):
    model = parse(
        """g (float[4,8] x) => (y) {
        hidden = Less(x, zero) mask = Where(hidden, lowest, zero)
        s = Add(x, mask) y = Softmax(s) }""",
        zero=0.0,
        lowest=lowest,
    )
    x = np.round(normal(4, 8) * 50)
    x[:, 0] = 1
    assert_matches(model, {"x": x}, precision="fp16", tolerance=1e-2)
    assert not warnings()


def test_steps_that_saturate_without_harm_are_not_reported(warnings):
    text = "g (float[2,4] x) => (a, b) { a = Elu(x) b = LayerNormalization<epsilon=1e-12>(x, s) }"
    x = np.full((2, 4), 20, np.float32)
    assert_matches(parse(text, s=[1.0] * 4), {"x": x}, precision="fp16", tolerance=1e-2)
    assert not warnings()


@pytest.mark.parametrize("cube", ["c = Pow(x, three)", "s = Mul(x, x) c = Mul(s, x)"])
@pytest.mark.parametrize(("factor", "is_harmless"), [(0.05, True), (-0.002, False)])
def test_a_cube_may_saturate_where_tanh_flattens_it(cube, factor, is_harmless, warnings):
    text = f"g (float[3] x) => (y) {{ {cube} m = Mul(c, factor) a = Add(x, m) y = Tanh(a) }}"
    source, x = parse(text, three=3.0, factor=factor), np.float32([-300, 0.5, 50])
    y = ipu_bridge.compile(source, precision="fp16", device="simulator")(x)
    is_right = np.allclose(y, onnx_runtime(source, {"x": x})[0], atol=1e-2)
    assert is_right == (not warnings())
    assert is_right or not is_harmless


def test_a_stateful_call_is_watched_in_its_only_run(warnings, monkeypatch):
    monkeypatch.delattr(session, "FallingBack")
    text = """g (float[1,1] x, float[1,1] calls) => (y, next) {
        [grow] y = MatMul(x, x) next = Add(calls, one) }"""
    model = compiled(text, {"one": 1.0}, precision="fp16", state={"calls": "next"})
    assert model(np.float32([[16]])) == 256
    assert not warnings()
    assert model(np.float32([[300]])) == model(np.float32([[400]])) == 65504
    assert model.read_state()["calls"] == 3
    (message,) = warnings()
    assert "'grow' saturated" in message


@pytest.mark.parametrize(
    ("size", "loss_scale", "expected"),
    [(1, 1, None), (3e4, 1, "MatMul 'layer' saturated"), (1, 1e6, "Lower loss_scale")],
)
def test_training_is_watched(size, loss_scale, expected, warnings):
    text = "g (float[4,8] x) => (float[4,2] y) { [layer] a = MatMul(x, w) y = Tanh(a) }"
    trainer = ipu_bridge.Trainer(
        parse(text, w=np.ones((8, 2), np.float32)),
        loss="mse",
        optimizer=ipu_bridge.SGD(1e-3),
        precision="fp16",
        loss_scale=loss_scale,
        device="simulator",
    )
    for _ in range(2):
        trainer.step(np.float32(np.tanh(normal(4, 8)) * size), normal(4, 2))
    assert [expected in message for message in warnings()] == ([True] if expected else [])


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("element", "body", "fitting", "wrapping"),
    [
        ("int64", "[wide] a = Mul(x, prime) y = Mod(a, prime)", [2147, -2147], [3000, 1]),
        ("int64", "[wide] y = Add(x, x)", [2**30 - 1, -(2**30)], [2**30, 0]),
        ("int64", "[wide] y = Neg(x)", [2**31 - 1, 0], [-(2**31), 0]),
        ("int64", "[wide] y = ReduceSum(x)", [2**30, 2**30 - 1], [2**30, 2**30]),
        ("int64", "[wide] y = ReduceProd(x)", [-65536, 32768], [65536, 65536]),
        ("int64", "[wide] y = CumSum(x, zero)", [2**30, -5], [2**30, 2**30]),
        ("int64", "[wide] y = Pow(x, x)", [9, 3], [10, 3]),
        ("int64", "[wide] y = MatMul(x, x)", [-1, -40000], [65536, 0]),
        ("int64", "[wide] y = MatMul(x, matrix)", [-1, -4000], [2**20, 0]),
        (
            "int64",
            '[wide] y = ScatterElements<reduction = "add">(x, zeros, x)',
            [2**29, 5],
            [2**30, 5],
        ),
        ("uint64", "[wide] y = Add(x, x)", [2**31 - 1, 0], [2**31, 0]),
        ("float32", "[wide] y = Cast<to = 7>(x)", [2e9, -2.5], [3e9, 0]),
    ],
)
def test_a_64_bit_integer_that_wraps(
    element, body, fitting, wrapping, is_saved, warnings, tmp_path
):
    text = f"g ({element.replace('float32', 'float')}[2] x) => (y) {{ {body} }}"
    source = parse(text, prime=[1000003], zero=0, zeros=[0, 0], matrix=[[-70000, 1], [-3, 2]])
    model = ipu_bridge.compile(source, device="simulator")
    model = reloaded(model, tmp_path) if is_saved else model
    x = np.array(fitting, element)
    assert_close(model(x), onnx_runtime(source, {"x": x})[0])
    assert not warnings()
    for _ in range(2):
        model(np.array(wrapping, element))
    (message,) = warnings()
    assert "'wide' wrapped around" in message


def test_an_infinity_that_is_cast_and_discarded_is_no_wrapping(warnings):
    source = parse(
        """g (float[2] x) => (y) {
        l = Log(x) c = Cast<to = 7>(l) far = Greater(x, one) y = Where(far, c, zero) }""",
        one=1.0,
        zero=0,
    )
    assert_matches(source, {"x": np.float32([0, 100])})
    assert not warnings()


def test_a_transposed_integer_product_can_be_watched(warnings):
    source = parse(
        """g (int64[2,3,4] x) => (y) {
        t = Transpose<perm = [0, 2, 1]>(x) s = Mul(t, t) y = MatMul(s, w) }""",
        w=[[1], [-2], [3]],
    )
    assert_matches(source, {"x": np.arange(24).reshape(2, 3, 4)})
    assert not warnings()


def test_a_32_bit_integer_wraps_as_in_the_source(warnings):
    source = parse("g (int32[1] x) => (y) { y = Mul(x, x) }")
    assert_matches(source, {"x": np.int32([100000])})
    assert not warnings()


def test_a_counter_in_the_state_wraps(warnings):
    text = "g (int64[1] x, int64[1] n) => (y, next) { [count] next = Add(n, x) y = Neg(x) }"
    model = compiled(text, state={"n": "next"})
    model(np.array([2**30]))
    assert not warnings()
    model.run({"x": np.array([2**30])}, on_layer=lambda *_: None)
    assert "'count' wrapped around" in warnings()[0]


DIFFERENCE = "g (double[2] x) => (y) { [since] y = Sub(x, t) }"


@pytest.mark.parametrize(
    ("x", "warns"),
    [([0.1, -123.456], False), ([1.7e9 + 1, 1.7e9 + 30.5], True), ([50.000001, 50.000002], True)],
)
def test_a_float64_input_that_float32_blurs(x, warns, warnings, caplog):
    caplog.set_level(logging.INFO, "ipu_bridge")
    model = compiled(DIFFERENCE, {"t": np.array(0.1)})
    assert "computes in float32" in caplog.text
    for _ in range(2):
        model(np.array(x))
    assert ["'x' is float64" in message for message in warnings()] == ([True] if warns else [])


def test_a_float64_constant_that_float32_blurs(warnings):
    compiled(DIFFERENCE, {"t": np.array(1.7e9 + 1)})
    (message,) = warnings()
    assert "Sub 'since' by up to 1" in message


def test_a_float64_result_past_the_range_of_float32(warnings):
    model = compiled("g (double[1] x) => (y) { y = Exp(x) }")
    assert_close(model(np.array([80.0])), np.exp([80.0]))
    assert not warnings()
    assert model(np.array([100.0])) == model(np.array([200.0])) == np.inf
    (message,) = warnings()
    assert "output 'y' is not finite" in message
