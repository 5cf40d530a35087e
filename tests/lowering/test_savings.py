"""Every case is compared with ONNX Runtime on the source, and then its work is counted."""

from collections import Counter

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.dialect.values import attributes
from ipu_bridge.lowering.passes import savings
from tests.support import (
    assert_close,
    assert_matches,
    lowered_graph,
    lowered_ops,
    normal,
    onnx_runtime,
    parse,
)

VIEWS = {"Reshape", "Transpose", "Split", "Slice", "Identity", "Expand"}
LOWEST = float(np.finfo(np.float32).min)

SEPARATE = """
    q1 = MatMul(x, wq) q0 = Add(q1, bq) k0 = MatMul(x, wk)
    v1 = MatMul(x, wv) v0 = Add(v1, bv)
"""
PACKED = "p0 = MatMul(x, packed) p = Add(p0, bp) k0, q0, v0 = Split<axis=2, num_outputs=3>(p)"
HEADS = """
    q2 = Reshape(q0, heads) k2 = Reshape(k0, heads) v2 = Reshape(v0, heads)
    q = Transpose<perm=[0,2,1,3]>(q2) k = Transpose<perm=[0,2,1,3]>(k2)
    v = Transpose<perm=[0,2,1,3]>(v2)
    k3 = Reshape(k, merged) k4 = Transpose<perm=[0,2,1]>(k3) kt = Reshape(k4, swapped)
"""
HALVES = "a, b = Split<axis=3, num_outputs=2>(q) n = Neg(b) t = Concat<axis=3>(n, a)"
SCORES = {
    "after": "r = MatMul(q, kt) s = Div(r, root)",
    "queries": "r = Mul(scale, q) s = MatMul(r, kt)",
    "both": "r = Mul(q, part) u = Mul(kt, part) s = MatMul(r, u)",
    "rotated": f"""{HALVES} c = Mul(q, cos) d = Mul(t, sin) e = Add(c, d)
        r = Mul(e, part) u = Mul(kt, part) s = MatMul(r, u)""",
}
PLAIN = "w = Softmax(s) y = MatMul(w, v)"
GUARDED = "[softmax] o = Softmax(l) bad = IsNaN(o) w = Where(bad, zero, o) y = MatMul(w, v)"
MASKED = f"m = Where(seen, zero, fill) l = Add(s, m) {GUARDED}"


def attention(*parts, outputs="y", sizes=(2, 5, 3, 8), seed=0, opset=20, **given):
    """A model and its feeds. Only the weights that the text names are kept."""
    batch, length, heads, width = sizes
    body, features = " ".join(parts), heads * width
    weights = {
        **{
            name: normal(features, features, seed=seed + i) / np.float32(features**0.5)
            for i, name in enumerate(["wq", "wk", "wv"])
        },
        "packed": normal(features, 3 * features, seed=seed) / np.float32(features**0.5),
        "bq": normal(features, seed=1), "bv": normal(features), "bp": normal(3 * features),
        "cos": normal(length, width), "sin": normal(length, width, seed=1),
        "heads": [0, 0, heads, width], "merged": [-1, length, width],
        "swapped": [batch, heads, width, length],
        "root": width**0.5, "scale": width**-0.5, "part": width**-0.25, "zero": 0.0, "fill": LOWEST,
    }  # fmt: skip
    words = set(body.translate(str.maketrans("(),", "   ")).split())
    seen = np.tril(np.ones((batch, 1, length, length), bool))
    seen[0, 0, 0] = False
    feeds = {"x": normal(batch, length, features, seed=seed)}
    inputs = f"float[{batch},{length},{features}] x"
    if "seen" in words:
        feeds["seen"], inputs = seen, f"{inputs}, bool{list(seen.shape)} seen"
    used = {name: data for name, data in (weights | given).items() if name in words}
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **used), feeds


def work(compiled):
    return Counter(op for op in lowered_ops(compiled) if op not in VIEWS)


def weight_bytes(compiled):
    return sum(v.const_value.nbytes for v in lowered_graph(compiled).initializers.values())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("layers", [SEPARATE, PACKED], ids=["separate", "packed"])
def test_attention_becomes_three_products(layers, scores, seed):
    batch, length, heads, pairs = np.random.default_rng(seed).integers(1, 5, 4).tolist()
    sizes = (batch, length, heads, 2 * pairs)
    case = attention(layers, HEADS, SCORES[scores], MASKED, sizes=sizes, seed=seed)
    expected = Counter(Gemm=1, MatMul=2, Where=1, Add=1, Softmax=1)
    if scores == "rotated":
        expected += Counter(Concat=1, Mul=2, Add=1)
    assert work(assert_matches(*case)) == expected


@pytest.mark.parametrize("returned", ["q0", "q", "k", "kt", "r", "s", "l", "m", "o", "bad"])
@pytest.mark.parametrize("scores", ["after", "rotated"])
def test_a_value_that_is_also_returned_keeps_its_numbers(scores, returned):
    assert_matches(*attention(PACKED, HEADS, SCORES[scores], MASKED, outputs=f"y, {returned}"))


@pytest.mark.parametrize(
    "scores",
    [
        "qt = Transpose<perm=[0,1,3,2]>(q) r = MatMul(q, qt) s = Div(r, root)",
        "e = Mul(q, q) r = MatMul(e, kt) s = Div(r, root)",
        "e = Add(q, cos) r = MatMul(e, kt) s = Div(r, root)",
        "e = Add(q, v) r = MatMul(e, kt) s = Div(r, root)",
        "e = Mul(q, k) r = MatMul(e, kt) s = Div(r, root)",
        "e = Relu(q) r = Mul(e, part) u = Mul(kt, part) s = MatMul(r, u)",
        "r = MatMul(q, kt) s = Div(root, r)",
        "r = Mul(q, part) u = Transpose<perm=[0,1,3,2]>(r) s = MatMul(r, u)",
    ],
)
@pytest.mark.parametrize("layers", [SEPARATE, PACKED], ids=["separate", "packed"])
def test_a_scale_reaches_nothing_but_the_scores(layers, scores):
    assert_matches(*attention(layers, HEADS, scores, PLAIN), tolerance=1e-4)


@pytest.mark.parametrize("scores", SCORES)
def test_every_layer_that_is_shown_has_the_sources_numbers(scores):
    parts = (SEPARATE, HEADS, SCORES[scores], MASKED)
    model, feeds = attention(*parts)
    shown = {}
    ipu_bridge.compile(model).run(feeds, on_layer=shown.__setitem__)
    assert {"v", "softmax", "s"} <= shown.keys()
    tensors = {node.name or node.output[0]: node.output[0] for node in model.graph.node}
    source, _ = attention(*parts, outputs=", ".join(tensors[name] for name in shown))
    for got, expected in zip(shown.values(), onnx_runtime(source, feeds), strict=True):
        assert_close(got, expected)


def test_tiny_weights_are_not_scaled_further():
    case = attention(SEPARATE, HEADS, SCORES["both"], PLAIN, wq=normal(24, 24) * np.float32(1e-4))
    assert work(assert_matches(*case))["Mul"] == 1


def test_a_row_of_minus_infinity_keeps_its_guard():
    case = attention(SEPARATE, HEADS, SCORES["both"], MASKED, fill=-np.inf)
    assert work(assert_matches(*case))["IsNaN"] == 1


@pytest.mark.parametrize(("diagonal", "guards"), [(0, 0), (-1, 1)])
def test_a_constant_mask_shows_whether_a_row_is_hidden(diagonal, guards):
    mask = np.where(np.tri(5, k=diagonal), 0, -np.inf).astype(np.float32)
    case = attention(SEPARATE, HEADS, SCORES["both"], "l = Add(s, m)", GUARDED, m=mask)
    assert work(assert_matches(*case))["IsNaN"] == guards


def test_a_hidden_row_of_low_scores_stays_finite_in_half_precision():
    """Each score is about -280, and its sum with -65,504 would overflow."""
    weights = {"bq": np.full(24, 10, np.float32), "bv": np.full(24, -10, np.float32)}
    layers = SEPARATE.replace("k0 = MatMul(x, wk)", "k1 = MatMul(x, wk) k0 = Add(k1, bv)")
    model, feeds = attention(layers, HEADS, SCORES["both"], MASKED, **weights)
    feeds["x"] /= 100
    compiled = assert_matches(model, feeds, tolerance=1e-2, precision="fp16")
    assert "IsNaN" not in work(compiled)
    (choice,) = (node for node in lowered_graph(compiled) if node.op_type == "Where")
    assert np.isfinite(choice.inputs[2].const_value.numpy() + np.float16(-16000))


@pytest.mark.parametrize(("fill", "guards"), [(LOWEST / 2, 0), (-np.inf, 1)])
def test_the_attention_operator(fill, guards):
    body = "m = Where(seen, zero, fill) y = Attention(q, k, v, m)"
    found = work(assert_matches(*attention(SEPARATE, HEADS, body, opset=23, fill=fill)))
    assert (found["Gemm"], found["Mul"], found["Where"] - 1) == (1, 0, guards)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_the_rotary_operator(interleaved):
    body = f"y = RotaryEmbedding<interleaved={interleaved}>(q, cos, sin)"
    tables = {"cos": normal(2, 5, 4), "sin": normal(2, 5, 4, seed=1)}
    compiled = assert_matches(*attention(SEPARATE, HEADS, body, opset=23, **tables))
    assert interleaved or work(compiled) == Counter(Gemm=1, Concat=1, Mul=2, Add=1)


def products(body, size=8, rows=3, **options):
    weights = {name: normal(size, size, seed=i) / 4 for i, name in enumerate("uvw")}
    model = parse(f"g (float[{rows},{size}] x) => (y) {{ {body} }}", **weights)
    return assert_matches(model, {"x": normal(rows, size)}, **options)


GATED = "[gate] a = MatMul(x, u) s = Sigmoid(a) [up] b = MatMul(x, v) h = Mul(s, b)"


@pytest.mark.parametrize(
    ("rest", "count"),
    [
        ("y = MatMul(h, w)", 2),
        ("c = MatMul(h, u) d = MatMul(h, v) e = Mul(c, d) y = MatMul(e, w)", 3),
        ("c = MatMul(h, u) y = MatMul(c, w)", 4),
        ("t = Transpose(v) c = MatMul(h, t) y = MatMul(c, w)", 4),
    ],
    ids=["own", "both shared", "one shared", "tied"],
)
def test_joining_never_stores_a_weight_twice(rest, count):
    compiled = products(f"{GATED} {rest}", size=64)
    assert work(compiled)["Gemm"] == count
    assert weight_bytes(compiled) < 3.1 * 64 * 64 * 4


def test_results_that_meet_only_after_another_layer_are_not_made_to_live_together():
    body = "a = MatMul(x, u) b = MatMul(x, v) r = Relu(b) c = MatMul(r, w) y = Add(a, c)"
    assert work(products(body))["Gemm"] == 3


def test_a_product_is_not_moved_past_another_layer():
    body = "a = MatMul(x, u) b = MatMul(a, v) c = MatMul(x, w) y = Mul(b, c)"
    assert work(products(body))["Gemm"] == 3


def test_products_on_different_ipus_or_in_different_dtypes_stay_apart():
    body = f"{GATED} y = MatMul(h, w)"
    assert work(products(body, split_at="up"))["Gemm"] == 3
    compiled = products(body, precision="fp16", keep_fp32=["up"], tolerance=1e-2)
    gemms = [node for node in lowered_graph(compiled) if node.op_type == "Gemm"]
    assert [node.outputs[0].dtype.itemsize for node in gemms] == [2, 4, 2]


def test_every_shape_gets_the_same_weights():
    def matrices(batch, length):
        case = attention(SEPARATE, HEADS, SCORES["rotated"], PLAIN, sizes=(batch, length, 3, 8))
        gemms = [n for n in lowered_graph(assert_matches(*case)) if n.op_type == "Gemm"]
        return [node.inputs[1].const_value.tobytes() for node in gemms]

    assert matrices(1, 1) == matrices(2, 1) == matrices(3, 7)


@pytest.mark.parametrize(
    ("rest", "divisor", "divisions"),
    [
        ("y = Softmax(d)", 49.0, 0),
        ("y = Floor(d)", 49.0, 1),
        ("e = Relu(d) y = Cast<to=6>(e)", 49.0, 1),
        ("y = Relu(d)", 49.0, 1),
        ("y = Floor(d)", 8.0, 0),
        ("y = Softmax(d)", 2.0**20, 1),
    ],
)
def test_a_division_stays_where_its_last_digit_shows(rest, divisor, divisions):
    model = parse(f"g (float[1,40] x) => (y) {{ d = Div(x, c) {rest} }}", c=divisor)
    x = np.arange(40, dtype=np.float32)[None] * 49
    assert work(assert_matches(model, {"x": x}))["Div"] == divisions


@pytest.mark.parametrize(
    ("indices", "lookups"),
    [([[[0, 4]], [[1, 0]]], 0), ([[1, -2], [1, -1]], 0), ([[0, 1], [0, 3]], 1), ([[1], [0]], 1)],
)
def test_a_lookup_of_a_range_is_a_view(indices, lookups):
    model = parse("g (float[2,5,3] x) => (y) { y = GatherND(x, i) }", i=indices)
    assert work(assert_matches(model, {"x": normal(2, 5, 3)}))["Gather"] == lookups


def test_the_keys_two_transposes_become_one():
    compiled = assert_matches(*attention(SEPARATE, HEADS, outputs="kt"))
    assert lowered_ops(compiled).count("Transpose") == 1


def test_repetition_takes_poparts_cheap_path():
    body = 'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , s)'
    model = parse(f"g (float[1,2,5,7] x) => (y) {{ {body} }}", s=[1.0, 1.0, 3.0, 2.0])
    (resize,) = lowered_graph(assert_matches(model, {"x": normal(1, 2, 5, 7)}))
    assert attributes(resize) == {"mode": "nearest", "coordinate_transformation_mode": "half_pixel"}


@pytest.mark.parametrize(
    "sizes", [(1, 1, 2, 16), (2, 16, 12, 32), (1, 256, 6, 64), (8, 128, 8, 64)]
)
def test_each_pass_lowers_the_estimate(sizes, monkeypatch):
    def cycles():
        return ipu_bridge.compile(model, precision="fp16").report().cycles

    rest = "i = Div(y, three) j = GatherND(i, first) z = Softmax(j)"
    parts = (SEPARATE, HEADS, SCORES["rotated"], MASKED, rest)
    model, _ = attention(*parts, outputs="z", sizes=sizes, three=3.0, first=[[0, 0], [0, 1]])
    with_all = cycles()
    for name in set(savings.__all__) - {"choose_rms_norm_forms"}:
        with monkeypatch.context() as patch:
            patch.setattr(savings, name, lambda graph, **options: None)
            assert cycles() > with_all, name


@pytest.mark.parametrize(
    ("rows", "body", "reciprocals"),
    [
        (1024, "y = RMSNormalization(x, w)", 1),
        (
            4,
            "p = Mul(x, x) m = ReduceMean(p, last) a = Add(m, eps) r = Sqrt(a) "
            "i = Reciprocal(r) n = Mul(x, i) y = Mul(w, n)",
            0,
        ),
    ],
)
def test_rms_norm_takes_its_cheaper_form(rows, body, reciprocals, monkeypatch):
    model = parse(
        f"g (float[{rows},256] x) => (y) {{ {body} }}", 23, w=normal(256), last=[-1], eps=1e-6
    )
    x = normal(rows, 256) * np.logspace(-4, 4, rows, dtype=np.float32)[:, None]
    compiled = assert_matches(model, {"x": x})
    assert work(compiled)["Reciprocal"] == reciprocals
    cycles = compiled.report().cycles
    monkeypatch.setattr(savings, "choose_rms_norm_forms", lambda graph: None)
    assert ipu_bridge.compile(model).report().cycles > cycles
