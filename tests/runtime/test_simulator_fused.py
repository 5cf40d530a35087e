"""ONNX Runtime's fused kernels give what the simulator gives node by node."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.dialect.standard import StandardGraph
from ipu_bridge.runtime.simulator import session
from ipu_bridge.runtime.simulator.translation import Translation
from tests.support import assert_close, normal, onnx_runtime, parse

LOWEST = np.finfo(np.float32).min


def run(source, feeds, on_layer=None, **options):
    """The results, and the operators that ONNX Runtime was given for them."""
    operators, open_session = Counter(), StandardGraph._open

    def recording(graph, model, settings):
        operators.clear()
        operators.update(node.op_type for node in model.graph.node)
        return open_session(graph, model, settings)

    with mock.patch.object(StandardGraph, "_open", recording):
        results = ipu_bridge.compile(source, **options).run(feeds, on_layer=on_layer)
    return [np.asarray(result) for result in results.values()], operators


def run_unfused(*arguments, **options):
    with mock.patch.object(session, "FusingTranslation", Translation):
        return run(*arguments, **options)[0]


def checked_operators(source, feeds):
    got, operators = run(source, feeds)
    for wanted in (run_unfused(source, feeds), onnx_runtime(source, feeds)):
        for result, expected in zip(got, wanted, strict=True):
            assert_close(result, expected, 3e-6)
    return operators


def attending(scores, mask_shape=(1,), axis=3, outputs="y"):
    """Three heads, in which five queries meet seven keys whose values have another size."""
    source = parse(
        f"""g (float[2, 5, 3, 4] q, float[2, 7, 3, 4] k, float[2, 7, 3, 6] v,
               float{list(mask_shape)} mask) => ({outputs}) {{
        queries = Transpose<perm = [0, 2, 1, 3]>(q)
        keys = Transpose<perm = [0, 2, 3, 1]>(k)
        values = Transpose<perm = [0, 2, 1, 3]>(v)
        {scores}
        weights = Softmax<axis = {axis}>(scores)
        y = MatMul(weights, values) }}""",
        c=np.float32(0.7),
    )
    shapes = {"q": (2, 5, 3, 4), "k": (2, 7, 3, 4), "v": (2, 7, 3, 6), "mask": mask_shape}
    return source, {name: normal(*shape) for name, shape in shapes.items()}


PLAIN = "scores = MatMul(queries, keys)"
MASKED = "p = MatMul(queries, keys) s = Div(p, c) scores = Add(mask, s)"


@pytest.mark.parametrize(
    ("scores", "mask_shape"),
    [
        (PLAIN, (1,)),
        ("a = Mul(queries, c) b = Mul(c, keys) scores = MatMul(a, b)", (1,)),
        *((MASKED, shape) for shape in [(7,), (5, 1), (3, 5, 7), (2, 1, 1, 7), (2, 3, 5, 7)]),
    ],
)
def test_attention(scores, mask_shape):
    operators = checked_operators(*attending(scores, mask_shape))
    assert (operators["MultiHeadAttention"], operators["Softmax"]) == (1, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"scores": PLAIN, "axis": 2},
        {"scores": PLAIN, "outputs": "y, weights"},
        {"scores": "p = MatMul(queries, keys) scores = Div(c, p)"},
    ],
)
def test_what_only_resembles_attention(change):
    assert not checked_operators(*attending(**change))["MultiHeadAttention"]


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e4])
def test_a_wholly_masked_row(fill):
    source, feeds = attending(MASKED, (5, 7))
    feeds["mask"] = np.triu(np.full((5, 7), fill, np.float32))
    (got,), operators = run(source, feeds)
    assert operators["MultiHeadAttention"]
    # Beside -1e4, a score keeps three decimals.
    assert_close(got, run_unfused(source, feeds)[0], 1e-3 if fill == -1e4 else 3e-6)


@pytest.mark.parametrize("scores", [PLAIN, MASKED])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", "qkv")
def test_attention_hides_no_value_that_is_not_finite(scores, poison, name):
    source, feeds = attending(scores)
    feeds[name][0, 1, 2, 3] = poison
    assert_close(run(source, feeds)[0][0], run_unfused(source, feeds)[0], 3e-6)


def normalising(last, axis=-1):
    return parse(
        f"""g (float[2, 6, 6] x, float[2, 6, 6] other) => (y) {{
        squares = Pow(x, two)
        mean = ReduceMean(squares, axes)
        padded = Add(mean, epsilon)
        root = Sqrt(padded)
        {last} }}""",
        two=np.float32(2),
        axes=np.array([axis]),
        epsilon=np.float32(0.01),
        w=normal(6),
        column=normal(6, 1),
    )


@pytest.mark.parametrize(
    ("last", "axis", "fused"),
    [
        ("y = Div(x, root)", -1, 1),
        ("r = Reciprocal(root) n = Mul(r, x) y = Mul(w, n)", -1, 1),
        ("n = Div(x, root) y = Mul(n, column)", -1, 1),
        ("y = Div(x, root)", 1, 0),
        ("y = Div(other, root)", -1, 0),
        ("y = Div(root, x)", -1, 0),
    ],
)
def test_rms_norm(last, axis, fused):
    feeds = {"x": normal(2, 6, 6), "other": normal(2, 6, 6, seed=1)}
    assert (
        checked_operators(normalising(last, axis), feeds)["SimplifiedLayerNormalization"] == fused
    )


def test_rms_norm_of_extreme_rows():
    x = normal(2, 6, 6)
    x[0] *= np.array([0, 1e-30, 1e15, 1e25, 1, 1], np.float32)[:, None]
    x[0, 4:, 0] = np.inf, np.nan
    source, feeds = normalising("y = Div(x, root)"), {"x": x, "other": x}
    assert_close(run(source, feeds)[0][0], run_unfused(source, feeds)[0], 3e-6)


def rotating(angles, turn="n = Neg(b) turned = Concat<axis = 3>(n, a)", second_angles=None):
    both = np.concatenate([angles, angles if second_angles is None else second_angles], -1)
    return parse(
        f"""g (float[2, 3, 5, 8] x) => (y) {{
        a = Slice(x, start, middle, last)
        b = Slice(x, middle, end, last)
        {turn}
        straight = Mul(x, cos)
        across = Mul(turned, sin)
        y = Add(straight, across) }}""",
        start=np.array([0]),
        middle=np.array([4]),
        end=np.array([99]),
        last=np.array([-1]),
        cos=np.cos(both),
        sin=np.sin(both),
    )


@pytest.mark.parametrize(
    ("source", "fused"),
    [
        *((rotating(normal(*s)), 1) for s in [(4,), (5, 4), (3, 1, 4), (2, 1, 5, 4), (2, 3, 1, 4)]),
        (rotating(normal(3, 5, 4)), 0),
        (rotating(normal(5, 4), second_angles=normal(5, 4, seed=1)), 0),
        (rotating(normal(5, 4), "turned = Concat<axis = 3>(b, a)"), 0),
        (rotating(normal(5, 4), "n = Neg(a) turned = Concat<axis = 3>(n, b)"), 0),
    ],
)
def test_rotary_embedding(source, fused):
    assert checked_operators(source, {"x": normal(2, 3, 5, 8)})["RotaryEmbedding"] == fused


def decoder_layer():
    angles = normal(2, 5, 4)
    source = parse(
        """g (float[2, 5, 16] x) => (y) {
        n = RMSNormalization(x, gain)
        q = MatMul(n, wq)
        k = MatMul(n, wk)
        v = MatMul(n, wv)
        queries = RotaryEmbedding<num_heads = 2>(q, cos, sin)
        keys = RotaryEmbedding<num_heads = 2>(k, cos, sin)
        y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(queries, keys, v) }""",
        opset=23,
        gain=normal(16),
        cos=np.cos(angles),
        sin=np.sin(angles),
        **{name: normal(16, 16, seed=i) / 4 for i, name in enumerate(["wq", "wk", "wv"])},
    )
    return source, {"x": normal(2, 5, 16)}


def test_the_operators_of_opset_23_are_fused_again():
    operators = checked_operators(*decoder_layer())
    kernels = ("SimplifiedLayerNormalization", "RotaryEmbedding", "MultiHeadAttention")
    assert [operators[kernel] for kernel in kernels] == [1, 2, 1]


def test_half_precision_keeps_every_rounding():
    (got,), _ = run(*decoder_layer(), precision="fp16")
    assert_close(got, run_unfused(*decoder_layer(), precision="fp16")[0], 0)


def test_on_layer_sees_the_same_layers():
    got, wanted = {}, {}
    run(*attending(MASKED), on_layer=got.__setitem__)
    run_unfused(*attending(MASKED), on_layer=wanted.__setitem__)
    assert "weights" in got
    np.testing.assert_equal(got, wanted)


@pytest.mark.parametrize("shape", [(), (16, 1, 1), (6,)])
@pytest.mark.parametrize(("pad", "group", "bias"), [(0, 1, ", bias"), (0, 4, ""), (1, 16, "")])
def test_scale_and_shift_before_a_convolution(shape, pad, group, bias):
    source = parse(
        f"""g (float[2, 16, 5, 6] x) => (y) {{
        first = Conv(x, w1)
        active = Relu(first)
        scaled = Mul(scale, active)
        shifted = Add(scaled, shift)
        y = Conv<pads = {[pad] * 4}, group = {group}>(shifted, w2 {bias}) }}""",
        w1=normal(16, 16, 1, 1),
        w2=normal(32, 16 // group, 3, 3),
        scale=normal(*shape),
        shift=normal(*shape, seed=1),
        bias=normal(32),
    )
    operators = checked_operators(source, {"x": normal(2, 16, 5, 6)})
    is_per_channel = shape != (6,)
    assert operators["Mul"] == (not is_per_channel)
    assert operators["BatchNormalization"] == (is_per_channel and pad)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(("bias", "products"), [("", 2), (", bias", 2), (", x", 1)])
def test_a_product_whose_columns_are_split(transposed, bias, products):
    source = parse(
        f"""g (float[4, 6] x) => (y, z) {{
        both = Gemm<transB = {transposed}>(x, w {bias})
        y, z = Split<axis = 1>(both, widths) }}""",
        w=normal(6, 6),
        bias=normal(6),
        widths=np.array([2, 4]),
    )
    assert checked_operators(source, {"x": normal(4, 6)})["Gemm"] == products


@pytest.mark.parametrize(("shape", "fused"), [((2, 3, 5), 1), ((6, 1, 5), 1), ((2, 5, 3), 0)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_a_product_that_is_returned_in_another_shape(shape, fused, transposed):
    source = parse(
        f"g (float[6, 4] x) => (y) {{ p = Gemm<transB = {transposed}>(x, w) y = Reshape(p, s) }}",
        w=normal(5, 4) if transposed else normal(4, 5),
        s=np.array(shape),
    )
    assert checked_operators(source, {"x": normal(6, 4)})["FusedMatMul"] == fused


@pytest.mark.parametrize(("kept", "clamps"), [(0, 0), (0.3, 1)])
def test_a_half_sum_with_a_mask_is_rounded_unless_it_is_exact(kept, clamps):
    mask = np.where(np.tri(6), kept, -np.inf).astype(np.float32)
    text = "g (float[2, 6, 6] x) => (y) { scores = Add(x, mask) y = Softmax(scores) }"
    source, feeds = parse(text, mask=mask), {"x": 30 * normal(2, 6, 6)}
    (got,), operators = run(source, feeds, precision="fp16")
    with mock.patch.object(session.Tripwire, "saturated", session.Watch.saturated):
        (wanted,), _ = run(source, feeds, precision="fp16")
    assert operators["Clip"] == clamps
    assert_close(got, wanted, 0)
