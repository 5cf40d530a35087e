"""Every case is compared with ONNX Runtime on the source, and then its operators are counted."""

import re

import numpy as np
import onnx_ir as ir
import pytest

from ipu_bridge.base.dtypes import F32
from ipu_bridge.dialect.builder import Builder
from ipu_bridge.dialect.marks import Origin
from ipu_bridge.dialect.values import attributes, constant, is_pinned, new_value, origins
from ipu_bridge.lowering.passes import fusion
from tests.support import assert_matches, lowered_graph, lowered_ops, normal, parse

NUMBERS = {
    "zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "eps": 1e-3,
    "sixth": 1 / 6, "root2": 2**0.5, "rroot2": 0.5**0.5, "gain": 0.7978845608, "cubic": 0.044715,
    "gain3": 0.7978845608 * 0.044715, "mhalf": -0.5,
}  # fmt: skip


def check(body, x, outputs="y", options=None, **weights):
    """`body` is ONNX text over the input x, the weights and NUMBERS."""
    used = {
        name: v for name, v in {**NUMBERS, **weights}.items() if re.search(rf"\b{name}\b", body)
    }
    model = parse(f"g (float{list(x.shape)} x) => ({outputs}) {{ {body} }}", 17, **used)
    return assert_matches(model, {"x": x}, **(options or {}))


def work(compiled):
    return [op for op in lowered_ops(compiled) if op not in ("Reshape", "Identity")]


def commuted(body):
    return re.sub(r"(Add|Mul)\((\w+), (\w+)\)", r"\1(\3, \2)", body)


X = normal(2, 3, 4) * 2
GATES = [
    ("GeluErf", "u = Div(x, root2) t = Erf(u)"),
    ("GeluErf", "u = Mul(x, rroot2) t = Erf(u)"),
    ("Gelu", "c = Pow(x, three) d = Mul(c, cubic) e = Add(x, d) u = Mul(e, gain) t = Tanh(u)"),
    (
        "Gelu",
        "b = Mul(x, x) c = Mul(b, x) d = Mul(c, gain3) e = Mul(x, gain) u = Add(d, e) t = Tanh(u)",
    ),
    (
        "Gelu",
        "a = Mul(x, gain) b = Mul(x, cubic) c = Mul(b, x) d = Add(c, one) "
        "u = Mul(a, d) t = Tanh(u)",
    ),
]
HALVINGS = [
    "p = Add(t, one) q = Mul(x, p) y = Mul(q, half)",
    "p = Add(t, one) q = Mul(x, half) y = Mul(q, p)",
    "p = Add(t, one) q = Div(p, two) y = Mul(x, q)",
    "p = Mul(t, half) q = Add(p, half) y = Mul(x, q)",
]
GELU = f"{GATES[0][1]} {HALVINGS[0]}"
HARD_SWISH = "u = Add(x, three) t = Clip(u, zero, six) p = Mul(x, t) y = Div(p, six)"


@pytest.mark.parametrize("order", [str, commuted])
@pytest.mark.parametrize(
    ("body", "ops"),
    [
        *((f"{gate} {rest}", [op]) for op, gate in GATES for rest in HALVINGS),
        (
            "n = Neg(x) u = Mul(n, rroot2) t = Erf(u) p = Sub(one, t) "
            "q = Mul(x, half) y = Mul(q, p)",
            ["GeluErf"],
        ),
        ("t = Sigmoid(x) y = Mul(x, t)", ["Swish"]),
        ("a = Mul(x, two) t = Sigmoid(a) y = Mul(a, t)", ["Mul", "Swish"]),
        (HARD_SWISH, ["HardSigmoid", "Mul"]),
    ],
)
def test_activations(body, ops, order):
    assert work(check(order(body), X)) == ops


@pytest.mark.parametrize(
    ("body", "outputs", "weights", "gate"),
    [
        (GELU, "y", {"root2": 1.414}, "Erf"),
        (GELU, "y", {"one": 1.001}, "Erf"),
        (GELU, "y", {"half": np.full((2, 1, 1, 1), 0.5, np.float32)}, "Erf"),
        (GELU, "y", {"half": [0.5, 0.4, 0.5, 0.5]}, "Erf"),
        *((GELU, f"y, {shared}", {}, "Erf") for shared in "utpq"),
        (GELU.replace("Div(x, root2)", "Div(root2, x)"), "y", {}, "Erf"),
        ("a = Mul(x, two) t = Sigmoid(a) y = Mul(x, t)", "y", {}, "Sigmoid"),
        (HARD_SWISH.replace("zero", "one"), "y", {}, "Clip"),
    ],
)
def test_near_activations_are_left(body, outputs, weights, gate):
    assert gate in work(check(body, X, outputs, **weights))


def decomposed_norm(square="Pow(d, two)", division="r = Sqrt(e) n = Div(d, r)", axes="[-1]"):
    return (
        f"m = ReduceMean<axes={axes}>(x) d = Sub(x, m) s = {square} "
        f"v = ReduceMean<axes={axes}>(s) e = Add(v, eps) {division} "
    )


AFFINE = "a = Mul(n, scale) y = Add(a, bias)"
PARAMETERS = {"scale": normal(4), "bias": normal(4, seed=1)}


@pytest.mark.parametrize("order", [str, commuted])
@pytest.mark.parametrize(
    "body",
    [
        decomposed_norm() + AFFINE,
        decomposed_norm() + "y = Identity(n)",
        decomposed_norm() + "y = Add(n, bias)",
        decomposed_norm(axes="[2, 1]") + AFFINE,
        decomposed_norm("Mul(d, d)", "r = Sqrt(e) i = Reciprocal(r) n = Mul(d, i)") + AFFINE,
        decomposed_norm(division="r = Sqrt(e) i = Div(one, r) n = Mul(d, i)") + AFFINE,
        decomposed_norm(division="i = Pow(e, mhalf) n = Mul(d, i)") + AFFINE,
        decomposed_norm(division="r = Sqrt(e) i = Reciprocal(r) k = Mul(i, scale)")
        + "a = Mul(x, k) b = Mul(m, k) c = Sub(bias, b) y = Add(a, c)",
    ],
)
def test_layer_norm(body, order):
    assert work(check(order(body), X, **PARAMETERS)) == ["GroupNormalization"]


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (decomposed_norm(axes="[1]"), "y"),
        (decomposed_norm("Mul(x, x)"), "y"),
        (decomposed_norm("Pow(d, six)"), "y"),
        (decomposed_norm(division="r = Sqrt(e) n = Div(x, r)"), "y"),
        (decomposed_norm().replace("Sub(x, m)", "Sub(m, x)"), "y"),
        (decomposed_norm().replace("[-1]", "[1, 2]", 1), "y"),
        (decomposed_norm(axes="[-1], keepdims=0"), "y"),
        *((decomposed_norm(), f"y, {shared}") for shared in "mdvr"),
    ],
)
def test_near_layer_norms_are_left(body, outputs):
    assert "GroupNormalization" not in work(
        check(body + AFFINE, normal(4, 4, 4), outputs, **PARAMETERS)
    )


@pytest.mark.parametrize(
    ("tail", "outputs", "scale", "rest"),
    [
        (AFFINE, "y, n", (4,), ["Mul", "Add"]),
        (AFFINE, "y", (3, 1), ["Mul", "Add"]),
        (AFFINE, "y", (2, 1, 1, 4), ["Mul", "Add"]),
        ("a = Add(n, bias) y = Mul(a, scale)", "y", (4,), ["Mul"]),
    ],
)
def test_what_is_no_parameter_stays_after_the_norm(tail, outputs, scale, rest):
    compiled = check(decomposed_norm() + tail, X, outputs, scale=normal(*scale), bias=normal(4))
    assert work(compiled) == ["GroupNormalization", *rest]


@pytest.mark.parametrize(
    ("bias", "ops"),
    [
        *((shape, ["Gemm"]) for shape in [(), (3,), (1, 1, 3), (1, 1, 1, 3)]),
        *((shape, ["Gemm", "Add"]) for shape in [(3, 1), (2, 3, 3), (2, 1, 1, 3)]),
    ],
)
def test_linear(bias, ops):
    assert work(check("p = MatMul(x, w) y = Add(b, p)", X, w=normal(4, 3), b=normal(*bias))) == ops


@pytest.mark.parametrize("flags", ["transA=0", "transA=1", "transB=1", "transA=1, transB=1"])
@pytest.mark.parametrize("bias", [(), (4,), (4, 1), (4, 4)])
@pytest.mark.parametrize("operands", ["x, w, c", "w, x, c", "x, w, x"])
def test_every_gemm_has_one_form(flags, bias, operands):
    body = f"y = Gemm<alpha=0.3, beta=2.0, {flags}>({operands})"
    compiled = check(body, normal(4, 4), w=normal(4, 4, seed=1), c=normal(*bias, seed=2))
    assert work(compiled)[-1] == "Gemm"


def test_a_tied_embedding_stays_one_tensor():
    body = (
        "i = ArgMax<axis=-1, keepdims=0>(x) e = Gather(w, i) t = Transpose(w) "
        "p = MatMul(e, t) y = Mul(p, half)"
    )
    graph = lowered_graph(check(body, X, w=normal(300, 64)))
    nodes = {node.op_type: node for node in graph}
    assert nodes["Gemm"].inputs[1] is nodes["Gather"].inputs[0]


def statistics(channels):
    names = ("scale", "bias", "mean", "variance")
    return {name: normal(channels, seed=seed) ** 2 + 0.1 for seed, name in enumerate(names)}


BATCH_NORM = "y = BatchNormalization(c, scale, bias, mean, variance)"


@pytest.mark.parametrize("operands", ["x, w", "x, w, b"])
@pytest.mark.parametrize(
    ("layer", "x", "w"),
    [
        ("Conv", (2, 4, 5), (6, 4, 3)),
        ("Conv<group=2>", (2, 4, 5, 5), (6, 2, 3, 3)),
        ("ConvTranspose", (2, 4, 3, 3), (4, 6, 2, 2)),
        ("ConvTranspose<group=2>", (2, 4, 3, 3), (4, 3, 2, 2)),
        ("Gemm", (2, 6), (6, 6)),
        ("Gemm<transB=1>", (2, 6), (6, 6)),
    ],
)
def test_batch_norm_folds_into_its_layer(layer, x, w, operands):
    weights = {"w": normal(*w), "b": normal(6), **statistics(6)}
    compiled = check(f"c = {layer}({operands}) {BATCH_NORM}", normal(*x), **weights)
    assert work(compiled) == [layer.split("<")[0]]


@pytest.mark.parametrize("factor", [1e6, 1e-7])
def test_weights_stay_in_the_range_of_half(factor):
    compiled = check("c = MatMul(x, w) y = Mul(c, k)", X, w=normal(4, 5), k=factor)
    assert work(compiled) == ["Gemm", "Mul"]


@pytest.mark.parametrize(("size", "ops"), [(4, []), (200, ["Mul"])])
def test_only_a_small_shared_weight_is_copied(size, ops):
    body = "c = MatMul(x, w) d = Mul(c, half) y = MatMul(d, w)"
    assert work(check(body, normal(2, size), w=normal(size, size))) == ["Gemm", *ops, "Gemm"]


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("a = Mul(one, x) b = Div(a, one) c = Add(zeros, b) d = Sub(c, zero)", []),
        ("d = Sub(zero, x)", ["Sub"]),
        ("d = Div(one, x)", ["Div"]),
        ("d = Add(x, wide)", ["Add"]),
        ("n = Neg(x) d = Where(yes, x, n)", []),
        ("n = Neg(x) no = Not(yes) d = Where(no, x, n)", ["Neg"]),
        ("a = Cast<to=11>(x) d = Cast<to=1>(a)", []),
        ("a = Cast<to=6>(x) d = Cast<to=1>(a)", ["Cast", "Cast"]),
        ("a = Less(x, one) b = Not(a) c = Not(b) d = Cast<to=1>(c)", ["Less", "Cast"]),
    ],
)
def test_no_ops(body, ops):
    weights = {"zeros": [0.0] * 4, "wide": np.zeros((2, 1, 1, 1), np.float32), "yes": [True] * 4}
    assert work(check(f"{body} y = Abs(d)", X, **weights)) == [*ops, "Abs"]


def test_a_where_that_chooses_a_constant():
    check("d = Where(yes, two, x) y = Sqrt(d)", X, yes=[True])


def empty_graph(*shape):
    x = new_value(F32, shape)
    graph = ir.Graph([x], [], nodes=[])
    return graph, Builder(graph), x


def test_a_fused_node_keeps_origins_and_pinning():
    graph, g, x = empty_graph(3)
    g.origins = (Origin("gate", "Sigmoid"),)
    gate = g.op("Sigmoid", x)
    g.origins = (Origin("product", "Mul"),)
    with g.full_precision():
        graph.outputs.append(g.mul(gate, x))
    fusion.fuse_activations(graph)
    (node,) = graph
    assert origins(node) == (("gate", "Sigmoid"), ("product", "Mul"), ("gate", "Swish"))
    assert is_pinned(node)


def test_a_trainable_weight_is_neither_transposed_nor_scaled():
    graph, g, x = empty_graph(2, 4)
    g.origins = (Origin("layer", "MatMul"),)
    weight = g.const(normal(5, 4), name="weight")
    weight.meta["trainable"] = True
    graph.outputs.append(g.mul(g.op("MatMul", x, g.transpose(weight, [1, 0])), 2))
    fusion.fuse_linear(graph)
    fusion.fold_into_weights(graph)
    gemm, product = graph
    assert (gemm.inputs[1], attributes(gemm)) == (weight, {"transB": 1})
    assert constant(product.inputs[1]) == 2


@pytest.mark.parametrize("seed", range(80))
def test_fusion_never_changes_results(seed):
    """Patterns and stray arithmetic in a row, on a cube, where a wrong axis would still fit."""
    rng = np.random.default_rng(seed)
    layers = ["y = MatMul(x, w)", "y = Conv(x, kernel)", "y = ConvTranspose<group=2>(x, narrow)"]
    patterns = [GELU, HARD_SWISH, decomposed_norm() + "y = Identity(n)", *layers, *layers]
    shapes = [(), (4,), (4, 1), (4, 1, 1), (1, 4, 1), (4, 4)]
    weights = {"w": normal(4, 4), "kernel": normal(4, 4, 1), "narrow": normal(4, 2, 1)}
    body, last, names = "", "x", []
    for step in range(8):
        block = rng.choice(patterns)
        if rng.random() < 0.55:
            shape = shapes[rng.integers(len(shapes))]
            weights[f"k{step}"] = rng.choice([-1.5, 0.5, 1, 2], shape).astype(np.float32)
            operation = rng.choice(["Add", "Sub", "Mul", "Div"])
            block = f"y = {operation}(x, k{step})"
            if operation != "Div" and rng.random() < 0.5:
                block = f"y = {operation}(k{step}, x)"
        block = commuted(block) if rng.random() < 0.5 else block
        block = re.sub(r"\b([a-vy])\b", rf"\1_{step}", block)
        body += re.sub(r"\bx\b", last, block) + " "
        last = f"y_{step}"
        names += re.findall(r"(\w+) = ", block)
    outputs = dict.fromkeys([last, *(name for name in names if rng.random() < 0.08)])
    check(body, normal(4, 4, 4), ", ".join(outputs), {"tolerance": 1e-4}, **weights)
