import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.base.dtypes import F16, F32
from ipu_bridge.dialect.values import dtype
from tests.support import assert_matches, lowered_graph, normal, parse


def in_half(text, feeds, tolerance=4e-3, keep_fp32=None, **weights):
    model = parse(text, **weights)
    return assert_matches(model, feeds, tolerance=tolerance, precision="fp16", keep_fp32=keep_fp32)


def full_ops(compiled):
    graph = lowered_graph(compiled)
    return [n.op_type for n in graph if n.op_type != "Cast" and dtype(n.outputs[0]) == F32]


def test_weights_and_streams_are_half():
    text = "g (float[4,32] x) => (y) { m = MatMul(x, w) y = Tanh(m) }"
    graph = lowered_graph(in_half(text, {"x": normal(4, 32)}, w=normal(32, 8) / 6))
    values = [*graph.inputs, *graph.outputs, *graph.initializers.values()]
    assert {dtype(value) for value in values} == {F16}


@pytest.mark.parametrize("mask", [-1e9, float(np.finfo(np.float32).min)])
def test_an_attention_mask_is_clamped(mask):
    text = """g (float[2,5] x, float[2,5] hidden) => (y) {
        bias = Mul(hidden, mask)  scores = Add(x, bias)  y = Softmax(scores) }"""
    feeds = {"x": normal(2, 5), "hidden": np.float32([[0, 0, 0, 1, 1], [0, 1, 1, 1, 1]])}
    assert full_ops(in_half(text, feeds, mask=mask)) == []


def test_a_large_constant_that_is_no_mask_keeps_its_value():
    text = "g (float[8] x) => (y, big) { big = Mul(x, c) r = Relu(big) s = Div(r, c) y = Tanh(s) }"
    in_half(text, {"x": normal(8)}, c=3e6)


def test_a_huge_variance_is_folded_before_rounding():
    text = "g (float[2,3,4] x) => (y) { y = BatchNormalization(x, one, zero, zero, variance) }"
    feeds = {"x": normal(2, 3, 4) * 1e4}
    in_half(text, feeds, one=[1.0] * 3, zero=[0.0] * 3, variance=[9.8e7, 2e8, 1e8])


@pytest.mark.parametrize("scale", [0, 1e-4, 1, 3000])
@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(x, x) v = ReduceMean(p, last) e = Add(v, eps) s = Sqrt(e) y = Div(x, s)",
        "n = ReduceL2(x, last) s = Clip(n, eps) y = Div(x, s)",
        "y = LayerNormalization<epsilon=1e-12>(x, gain)",
    ],
    ids=["rms", "l2", "layer"],
)
def test_norms_survive_squares_and_tiny_epsilons(body, scale):
    x = (normal(3, 64) * scale).astype(np.float16).astype(np.float32)
    text = f"g (float[3,64] x) => (z) {{ {body} z = Tanh(y) }}"
    compiled = in_half(text, {"x": x}, eps=1e-12, last=[-1], gain=[1.0] * 64)
    assert "Tanh" not in full_ops(compiled)


CANCELLING = """g (float[1] x) => (y) {
    [up] a = Add(x, one)  [down] b = Sub(a, x)  y = Tanh(b) }"""


@pytest.mark.parametrize("keep", [["up", "down"], ["Add", "Sub"], {"up", "Sub"}])
def test_keep_fp32_takes_node_names_and_operator_types(keep):
    compiled = in_half(CANCELLING, {"x": np.float32([2048.25])}, keep_fp32=keep, one=1.0)
    assert full_ops(compiled) == ["Add", "Sub"]


def test_a_float_that_becomes_an_integer_is_not_rounded_first():
    in_half("g (float[2] x) => (y) { y = Cast<to=7>(x) }", {"x": np.float32([2049, 70001])})


def test_an_input_beyond_half_is_clamped_with_a_warning(caplog):
    model = ipu_bridge.compile(parse("g (float[1] x) => (y) { y = Neg(x) }"), precision="fp16")
    assert model(np.float32([1e6])) == -65504
    assert "'x' has values beyond half precision" in caplog.text


def test_a_tiny_bias_is_not_taken_for_an_epsilon():
    text = "g (float[8] x) => (y) { a = Add(x, tiny) y = Tanh(a) }"
    assert full_ops(in_half(text, {"x": normal(8)}, tiny=1e-6)) == []


@pytest.mark.parametrize("product", ["Mul", "MatMul"])
def test_rotary_angles_of_late_positions_are_not_rounded(product):
    text = f"""g (int64[3,1] position, float[3,4] x) => (y) {{
        p = Cast<to=1>(position)  angle = {product}(p, rates)  s = Sin(angle)  y = Mul(x, s) }}"""
    source = parse(text, rates=[[1.0, 0.3162, 0.1, 0.03162]])
    feeds = {"position": np.array([[777], [4097], [100_000]]), "x": normal(3, 4)}
    model = assert_matches(source, feeds, precision="fp16", tolerance=2e-3)
    assert lowered_graph(model).outputs[0].dtype.numpy() == np.float16


def test_a_large_integer_is_scaled_before_it_is_rounded():
    text = "g (int32[1,8] n) => (y) { f = Cast<to=1>(n)  s = Div(f, unit)  y = MatMul(s, w) }"
    source = parse(text, unit=1000.0, w=normal(8, 2))
    feeds = {"n": np.int32([[100_000, 4097] * 4])}
    model = assert_matches(source, feeds, precision="fp16", tolerance=2e-3)
    assert lowered_graph(model).outputs[0].dtype.numpy() == np.float16


def test_a_mask_of_integers_leaves_attention_in_half():
    text = """g (float[2,8] x, int64[2,8] seen) => (y) {
        m = Cast<to=1>(seen)  hidden = Sub(one, m)  bias = Mul(hidden, mask)
        p = MatMul(x, w)  kept = Mul(p, m)  scores = Add(kept, bias)  y = Softmax(scores) }"""
    feeds = {"x": normal(2, 8), "seen": np.tril(np.ones((2, 8), np.int64), 4)}
    assert full_ops(in_half(text, feeds, one=1.0, mask=-1e4, w=normal(8, 8) / 3)) == []


@pytest.mark.parametrize(
    "body",
    [
        "s = Sigmoid(a)  t = Mul(a, s)  h = Mul(t, b)",
        "r = Relu(a)  h = Mul(r, r)",
        "t = Mul(a, b)  u = Add(t, a)  h = LayerNormalization(u, gain)",
        "s = Sin(a)  t = Mul(s, s)  h = Add(a, t)",
        "above = Greater(a, third)  h = Where(above, a, b)",
    ],
    ids=["gate", "squared relu", "residual", "snake", "threshold"],
)
def test_activations_between_layers_stay_in_half(body):
    text = f"""g (float[2,16] x) => (y) {{
        a = MatMul(x, wa)  b = MatMul(x, wb)  {body}  y = MatMul(h, wy) }}"""
    weights = {name: normal(16, 16) / 4 for name in ("wa", "wb", "wy")}
    source = parse(text, gain=[1.0] * 16, third=0.3, **weights)
    assert full_ops(ipu_bridge.compile(source, precision="fp16")) == []


def test_a_stream_that_rms_norms_read_stays_in_half():
    block = """p{n} = Mul(x{n}, x{n})  v{n} = ReduceMean(p{n}, last)  e{n} = Add(v{n}, eps)
        s{n} = Sqrt(e{n})  r{n} = Reciprocal(s{n})  h{n} = Mul(x{n}, r{n})
        m{n} = MatMul(h{n}, w)  x{next} = Add(x{n}, m{n})  """
    body = "".join(block.format(n=n, next=n + 1) for n in range(80))
    source = parse(
        f"g (float[2,16] x0) => (x80) {{ {body} }}", last=[-1], eps=1e-6, w=normal(16, 16)
    )
    graph = lowered_graph(ipu_bridge.compile(source, precision="fp16"))
    streams = [v for node in graph for v in node.outputs if v.name.startswith("x")]
    assert len(streams) == 80
    assert {dtype(value) for value in streams} == {F16}


# Sums that leave half's range before they are divided.


def test_a_masked_mean_sums_before_it_divides():
    text = """g (float[80000] x, float[80000] m) => (y) {
        p = Mul(x, m)  s = ReduceSum(p)  n = ReduceSum(m)  y = Div(s, n) }"""
    in_half(text, {"x": normal(80000) * 0.1 + 0.3, "m": np.float32(np.arange(80000) < 79000)})


def test_a_count_of_booleans_divides():
    text = """g (float[70000] x) => (y) {
        b = Greater(x, zero)  m = Cast<to=1>(b)  n = ReduceSum(m)  y = Div(x, n) }"""
    in_half(text, {"x": np.abs(normal(70000)) * 100 + 1}, zero=0.0)


@pytest.mark.parametrize("scale", [1e-4, 30, 900])
@pytest.mark.parametrize(
    "body",
    [
        """xz = Mul(x, z)  dot = ReduceSum(xz, last)  a = ReduceSumSquare(x, last)
        b = ReduceSumSquare(z, last)  ab = Mul(a, b)  n = Sqrt(ab)  y = Div(dot, n)""",
        """m = ReduceMean(x, last)  d = Sub(x, m)  p = Pow(d, two)  s = ReduceSum(p, last)
        v = Div(s, count)  y = Sqrt(v)""",
        """m = ReduceMean(z, last)  mm = Mul(m, m)  p = Mul(z, z)  s = ReduceMean(p, last)
        v = Sub(s, mm)  y = Sqrt(v)""",
        "a = Mul(x, x)  b = Mul(z, z)  s = Add(a, b)  y = Sqrt(s)",
    ],
    ids=["cosine", "variance", "difference of squares", "hypotenuse"],
)
def test_squares_and_dot_products_keep_their_range(body, scale):
    x = normal(3, 128)
    feeds = {"x": x * scale, "z": (x + 10) * scale}
    text = f"g (float[3,128] x, float[3,128] z) => (y) {{ {body} }}"
    in_half(text, feeds, last=[-1], two=2.0, count=127.0)


# Poles.


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y = Log(x)", [1e-9, 1e-6, 1]),
        ("y = Reciprocal(x)", [1e-7, 3e-6, 1]),
        ("p = Sigmoid(x)  y = Log(p)", [-30, -14, 2]),
        ("p = Sigmoid(x)  q = Sub(one, p)  y = Log(q)", [9, 7, -2]),
        ("p = Softmax(x)  q = Add(p, eps)  y = Log(q)", [-10, 0, 9]),
        ("e = Exp(x)  s = ReduceSum(e)  y = Div(e, s)", [20, 21, 19]),
        ("y = Acos(x)", [0.9999, 0.99995, 0.9997]),
    ],
)
def test_functions_near_their_poles(body, x):
    in_half(f"g (float[3] x) => (y) {{ {body} }}", {"x": np.float32(x)}, one=1.0, eps=1e-12)


def tone(samples):
    """A loud tone over faint noise, so the quiet bins are far below half precision's error."""
    return np.float32(0.9 * np.sin(0.3 * np.arange(samples)) + 1e-4 * normal(samples))[None]


@pytest.mark.parametrize(
    "spectrum",
    [
        """a = Unsqueeze(audio, last)  f = STFT(a, hop, window)  p = Mul(f, f)
        power = ReduceSum<keepdims=0>(p, last)""",
        """a = Unsqueeze(audio, first)  re = Conv<strides=[160]>(a, cosines)
        im = Conv<strides=[160]>(a, sines)  rr = Pow(re, two)  ii = Pow(im, two)  s = Add(rr, ii)
        power = Transpose<perm=[0,2,1]>(s)""",
    ],
    ids=["STFT", "convolution"],
)
@pytest.mark.parametrize("gain", [1, 3000])
def test_a_log_mel_spectrogram_is_float32_and_the_network_after_it_half(spectrum, gain):
    text = f"""g (float[1,2000] audio) => (mel, y) {{ {spectrum}
        bands = MatMul(power, bank)  c = Clip(bands, floor)  mel = Log(c)  y = MatMul(mel, w) }}"""
    window = np.hanning(400)
    angles = 2 * np.pi * np.outer(np.arange(201), np.arange(400))[:, None] / 400
    bank = np.maximum(0, 1 - np.abs(np.arange(201)[:, None] / 10 - np.arange(20))) / 10
    constants = {"window": window, "bank": bank, "w": normal(20, 8)}
    constants |= {"cosines": np.cos(angles) * window, "sines": np.sin(angles) * window}
    constants = {name: np.float32(data) for name, data in constants.items()}
    source = parse(text, hop=np.int64(160), last=[-1], first=[1], two=2.0, floor=1e-10, **constants)
    audio = tone(2000) * gain
    frames = np.lib.stride_tricks.sliding_window_view(audio, 400, -1)[:, ::160]
    expected = np.log(np.abs(np.fft.rfft(frames * window)) ** 2 @ bank)
    compiled = ipu_bridge.compile(source, precision="fp16")
    np.testing.assert_allclose(compiled.run({"audio": audio})["mel"], expected, atol=0.02)
    assert dtype(lowered_graph(compiled).outputs[1]) == F16


# Whole numbers and coordinates.


@pytest.mark.parametrize(
    "body",
    [
        "f = Floor(x)  y = Sub(x, f)",
        "f = Floor(x)  n = Add(f, one)  y = Sub(n, x)",
        "i = Cast<to=7>(x)  f = Cast<to=1>(i)  y = Sub(x, f)",
        "q = Div(x, seven)  f = Floor(q)  m = Mul(f, seven)  y = Sub(x, m)",
    ],
)
def test_the_fraction_of_a_coordinate_keeps_its_digits(body):
    feeds = {"x": np.float32([700.3, 901.76, 515.1])}
    in_half(f"g (float[3] x) => (y) {{ {body} }}", feeds, one=1.0, seven=7.0)


def test_an_index_computed_in_floats():
    text = """g (float[2] x, float[2] z) => (y) {
        a = Floor(x)  b = Floor(z)  c = Mul(b, width)  d = Add(c, a)  i = Cast<to=7>(d)
        y = Gather(image, i) }"""
    feeds = {"x": np.float32([3.5, 101.99]), "z": np.float32([100.5, 64.5])}
    compiled = in_half(text, feeds, width=128.0, image=normal(16384))
    assert "Gather" not in full_ops(compiled)


@pytest.mark.parametrize(
    "body",
    [
        "v, i = TopK(x, one)  c = Cast<to=1>(i)  y = Concat<axis=1>(v, c)",
        "i = ArgMax<axis=1>(x)  y = Gather(labels, i)",
        "b = Less(x, half)  m = Cast<to=1>(b)  y = CumSum(m, axis)",
        "s = Mul(x, large)  y = Round(s)",
    ],
    ids=["class beside score", "table", "running count", "rounded"],
)
def test_whole_numbers_are_returned_whole(body):
    feeds = {"x": np.float32(np.arange(6625) == 4097)[None]}
    constants = {"one": [1], "axis": np.int64(1), "half": 0.5, "large": 4097.0}
    text = f"g (float[1,6625] x) => (y) {{ {body} }}"
    in_half(text, feeds, 1e-6, labels=np.arange(6625, dtype=F32), **constants)


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(t, rates)  y = Cos(a)",
        "y = Mod<fmod=1>(t, rates)",
        "b = Greater(t, limit)  y = Cast<to=1>(b)",
        "i = Cast<to=6>(t)  f = Cast<to=1>(i)  d = Sub(f, limit)  y = Tanh(d)",
    ],
    ids=["angle", "remainder", "comparison", "difference"],
)
def test_time_steps_given_as_floats_are_not_rounded(body):
    text = f"g (float[3,1] t) => (y) {{ {body} }}"
    feeds = {"t": np.float32([[999.3], [4097], [4096.5]])}
    in_half(text, feeds, rates=[[1.1, 0.3162]], limit=4096.0)


def test_a_sampling_grid_that_a_layer_shifts():
    text = """g (float[1,1,2,1500] image, float[1,1,64,8] features) => (y) {
        flow = MatMul(features, w)  grid = Add(flow, regular)
        y = GridSample<align_corners=1>(image, grid) }"""
    feeds = {"image": normal(1, 1, 2, 1500), "features": normal(1, 1, 64, 8)}
    regular = np.float32(np.linspace(-0.9, 0.9, 128).reshape(1, 1, 64, 2))
    compiled = in_half(text, feeds, w=normal(8, 2) * 2e-4, regular=regular)
    assert "MatMul" not in full_ops(compiled)


def test_a_position_in_the_state_keeps_counting():
    text = (
        "g (float[1] x, float[1] at) => (y, next) { s = Sin(at) y = Mul(x, s) next = Add(at, one) }"
    )
    options = {"state": {"at": "next"}, "initial_state": {"at": np.float32([2047])}}
    model = ipu_bridge.compile(parse(text, one=1.0), precision="fp16", **options)
    results = [model(np.float32([1])).item() for _ in range(4)]
    np.testing.assert_allclose(results, np.sin(np.arange(2047, 2051)), atol=1e-3)


def test_training_differentiates_through_a_float32_region():
    text = """g (float[4,64] x) => (float[4,8] y) {
        h = MatMul(x, w)  p = Mul(h, h)  v = ReduceSum(p, last)  s = Sqrt(v)  y = Div(h, s) }"""
    source = parse(text, w=normal(64, 8), last=[-1])
    x, target = normal(4, 64) * 40, normal(4, 8, seed=1)
    losses = {}
    for precision in ("fp32", "fp16"):
        optimizer = ipu_bridge.SGD(10)
        trainer = ipu_bridge.Trainer(source, loss="mse", optimizer=optimizer, precision=precision)
        losses[precision] = [trainer.step(x, target) for _ in range(4)]
    assert losses["fp32"][-1] < 0.95 * losses["fp32"][0]
    np.testing.assert_allclose(losses["fp16"], losses["fp32"], rtol=5e-3)


def test_a_sum_of_rounded_activations_is_returned_whole():
    text = """g (float[2] x, float[2] z) => (y) {
        a = Tanh(x)  b = Tanh(z)  c = Mul(a, scale)  d = Mul(b, scale)  e = Floor(c)  f = Floor(d)
        s = Add(e, f)  t = Add(s, s)  u = Add(t, t)  y = Add(u, e) }"""
    in_half(text, {"x": np.float32([2.5, 3]), "z": np.float32([2, 4])}, 1e-6, scale=500.0)
