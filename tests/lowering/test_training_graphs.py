"""Graphs that PopART would refuse to differentiate, or get wrong, unless they are rewritten."""

import itertools

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.errors import InternalError
from ipu_bridge.lowering import pipeline
from tests.autodiff.differences import first_output_with, initial_weights, one_sided_slopes
from tests.support import assert_close, lowered_graph, lowered_ops, normal, parse

WEIGHTS = {
    "w": normal(8, 8),
    "u": normal(8, 8, seed=1) * 3,
    "k": normal(1, 1, 8, 5),
    "q": normal(1, 2, 1, 3, 5),
    "mix": normal(3, 4),
    "two": [2],
    "sizes": [1, 2, 1, 3, 1],
    "zero": 0.0,
    "scales": [2.0, 41.0],
    **{f"W{gates}": normal(1, 2 * gates, 8) / 2 for gates in (1, 3, 4)},
    **{f"R{gates}": normal(1, 2 * gates, 2) for gates in (1, 3, 4)},
}
ROWS, STEPS = (4, 8), (5, 4, 8)
RNN, GRU, LSTM = (
    f"{op_type}<hidden_size=2>(x, W{gates}, R{gates})"
    for op_type, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
)
DROPPED, NEEDED = "would pass none back", "which its own gradient needs"
WRONG_AXIS, ZERO = "summed over the wrong axis", "a gradient of zero"


def gated(value, gate):
    return f"above = Greater({gate}, zero) open = Cast<to=1>(above) y = Mul({value}, open)"


# The input's shape, the nodes, and what the verifier says if they are not rewritten.
CASES = {
    "router": (
        ROWS,
        "a = MatMul(x, w) v, i = TopK(a, two) c = Cast<to=1>(i) y = Mul(v, c)",
        DROPPED,
    ),
    "router of an input": (
        ROWS,
        "v, i = TopK(x, two) c = Cast<to=1>(i) a = Mul(v, c) y = MatMul(mix, a)",
        DROPPED,
    ),
    "unused part": (ROWS, "a = MatMul(x, w) y, z = Split<axis=1, num_outputs=2>(a)", NEEDED),
    "unused parts between": (
        ROWS,
        "a = MatMul(x, w) b, c, d, e, f = Split<axis=1>(a, sizes) y = Concat<axis=1>(e, b, c)",
        NEEDED,
    ),
    "compared part": (
        ROWS,
        f"a = MatMul(x, w) b, c = Split<axis=1, num_outputs=2>(a) {gated('b', 'c')}",
        NEEDED,
    ),
    "unused part of an input": (
        (8, 8),
        "a, b = Split<axis=0, num_outputs=2>(x) y = MatMul(a, w)",
        NEEDED,
    ),
    "LSTM's last state": (STEPS, f"s, y = {LSTM}", NEEDED),
    "GRU's last state": (STEPS, f"s, y = {GRU}", NEEDED),
    "LSTM's cell": (STEPS, f"s, h, y = {LSTM}", NEEDED),
    "LSTM's compared cell": (STEPS, f"s, h, c = {LSTM} {gated('s', 'c')}", DROPPED),
    "GRU's compared state": (STEPS, f"s, h = {GRU} {gated('s', 'h')}", DROPPED),
    "RNN's compared sequence": (STEPS, f"s, h = {RNN} {gated('h', 's')}", DROPPED),
    "shared keys": ((1, 8, 5, 8), "y = MatMul(x, k)", WRONG_AXIS),
    "both broadcast": ((1, 1, 4, 5, 2), "y = MatMul(q, x)", WRONG_AXIS),
    "one row": ((1, 3, 1, 8), "y = MatMul(x, k)", WRONG_AXIS),
    **{
        step: (ROWS, f"a = MatMul(x, w) s = {step}(u) y = MatMul(a, s)", ZERO)
        for step in ("Floor", "Ceil", "Round", "Sign")
    },
    "falling slope": (ROWS, "a = MatMul(x, w) y = LeakyRelu<alpha=-0.5>(a)", "positive alpha"),
    "falling ramp": (ROWS, "a = MatMul(x, w) y = HardSigmoid<alpha=-0.2>(a)", "positive alpha"),
    "Elu": (ROWS, "a = MatMul(x, w) y = Elu<alpha=0.5>(a)", "gradient of NaN"),
    "Selu": (ROWS, "a = MatMul(x, w) y = Selu(a)", "gradient of NaN"),
    "41 copies": (ROWS, "a = MatMul(x, w) y = Resize(a, , scales)", "wrong elements"),
    "Max of itself": (ROWS, "a = MatMul(x, w) y = Max(a, a)", "twice"),
}
MASKED = "a = MatMul(x, w) d, m = Dropout(a) c = Cast<to=1>(m) y = Sub(d, c)"


def model_of(shape, nodes):
    read = set(nodes.replace("(", " ").replace(")", " ").replace(",", " ").split())
    weights = {name: data for name, data in WEIGHTS.items() if name in read}
    return parse(f"g (float{list(shape)} x) => (y) {{ {nodes} }}", 18, **weights)


def trainer_of(model, optimizer=None, **options):
    return ipu_bridge.Trainer(
        model, loss="mse", optimizer=optimizer or ipu_bridge.SGD(1), **options
    )


def assert_has_the_gradients_of_the_source(model, x):
    trainer, labels = trainer_of(model), normal(*first_output_with(model, {"x": x}, {}).shape)
    weights = initial_weights(model, trainer.weights)

    def loss(changed):
        return np.mean((first_output_with(model, {"x": x}, changed) - labels) ** 2)

    assert trainer.step(x, labels) == pytest.approx(loss({}), rel=1e-5)
    for (name, before), seed in itertools.product(weights.items(), range(2)):
        gradient = np.float64(before) - trainer.weights[name]
        direction = np.sign(normal(*before.shape, seed=seed + 10))
        slope = np.mean(one_sided_slopes(loss, weights, {name: direction}, 2**-12))
        allowed = 5e-3 * np.linalg.norm(gradient)
        assert np.vdot(gradient, direction) == pytest.approx(slope, abs=allowed), name


@pytest.mark.parametrize("case", CASES)
def test_the_rewritten_graph_has_the_gradients_of_the_source(case):
    shape, nodes, _ = CASES[case]
    assert_has_the_gradients_of_the_source(model_of(shape, nodes), normal(*shape))


@pytest.mark.parametrize("case", CASES)
def test_the_rewrites_hold_in_half_precision(case):
    shape, nodes, _ = CASES[case]
    model, x = model_of(shape, nodes), normal(*shape) / 4
    y = np.float32(first_output_with(model, {"x": x}, {}))
    loss = trainer_of(model, precision="fp16", loss_scale=1).step(x, np.zeros_like(y))
    assert loss == pytest.approx(np.mean(y**2), rel=1e-2)


@pytest.mark.parametrize(
    ("shape", "nodes", "fault"), [*CASES.values(), (ROWS, MASKED, DROPPED)], ids=[*CASES, "mask"]
)
def test_the_verifier_refuses_the_graph_as_it_was(shape, nodes, fault, monkeypatch):
    for name in ("avoid_wrong_gradients", "detach_steps", "complete_gradients"):
        monkeypatch.setattr(pipeline, name, lambda graph: None)
    with pytest.raises(InternalError, match=fault):
        trainer_of(model_of(shape, nodes))


def test_the_verifier_refuses_padding_that_has_no_gradient(monkeypatch):
    monkeypatch.setattr(pipeline, "differentiable_forms", lambda graph: None)
    text = 'g (float[4,6] x) => (y) { a = Pad<mode="edge">(x, pads) y = MatMul(a, w) }'
    with pytest.raises(InternalError, match="no gradient in mode 'edge'"):
        trainer_of(parse(text, pads=[0, 1, 0, 1], w=WEIGHTS["w"]))


def test_a_dropout_whose_mask_is_read_drops_by_that_mask():
    """With x the identity, each weight has one element of y, and its gradient shows the mask."""
    trainer, w = trainer_of(model_of((8, 8), MASKED)), WEIGHTS["w"]
    loss = trainer.step(np.eye(8, dtype="f4"), np.zeros_like(w))
    kept = trainer.weights["w"] != w
    y = np.where(kept, 2 * w - 1, 0)
    assert 16 < kept.sum() < 48
    assert loss == pytest.approx(np.mean(y**2), rel=1e-5)
    assert_close(w - trainer.weights["w"], 2 * y * 2 / y.size)


@pytest.mark.parametrize(
    "optimizer",
    [ipu_bridge.SGD(0.01, 0.9, weight_decay=0.5), ipu_bridge.AdamW(0.01, weight_decay=0.5)],
    ids=["SGD", "AdamW"],
)
def test_a_weight_behind_a_step_does_not_decay_and_is_still_saved(optimizer, tmp_path):
    model = model_of(*CASES["Floor"][:2])
    trainer, resumed = trainer_of(model, optimizer), trainer_of(model, optimizer)
    trainer.step(normal(*ROWS), normal(*ROWS, seed=1))
    trainer.save_checkpoint(tmp_path / "run.npz")
    resumed.load_checkpoint(tmp_path / "run.npz")
    for weights in (trainer.weights, resumed.weights):
        np.testing.assert_array_equal(weights["u"], WEIGHTS["u"])
        assert (weights["w"] != WEIGHTS["w"]).all()


@pytest.mark.parametrize(
    "nodes",
    [
        "b, c, d, e, f = Split<axis=1>(w, sizes) a = Concat<axis=1>(b, e)",
        "v, i = TopK(w, two) c = Cast<to=1>(i) a = Mul(v, c)",
        "a = Elu(w)",
    ],
    ids=["Split", "TopK", "Elu"],
)
def test_a_rewrite_leaves_a_weight_with_one_reader_so_that_any_pipeline_can_hold_it(nodes):
    model = model_of(ROWS, f"{nodes} y = MatMul(x, a)")
    graph = lowered_graph(trainer_of(model))
    assert sum(graph.initializers["w"] in node.inputs for node in graph) == 1
    assert_has_the_gradients_of_the_source(model, normal(*ROWS))


def test_an_exported_graph_with_a_detach_compiles_again(tmp_path):
    model, x = model_of(*CASES["Floor"][:2]), normal(*ROWS)
    trainer_of(model).export_training_onnx(tmp_path / "training.onnx")
    loss = ipu_bridge.compile(tmp_path / "training.onnx")(x, np.zeros_like(x))
    assert float(loss) == pytest.approx(np.mean(first_output_with(model, {"x": x}, {}) ** 2), 1e-5)


@pytest.mark.parametrize(
    ("shape", "nodes", "op_type"),
    [
        (ROWS, "a = MatMul(x, w) n = Constant<value_ints=[8]>() y, i = TopK(a, n)", "Sort"),
        (ROWS, "a = MatMul(x, w) b, c = Split<axis=1, num_outputs=2>(a) y = Mul(b, c)", "Split"),
        (STEPS, f"s, h, c = {LSTM} y = Sum(s, h, c)", "LSTM"),
    ],
)
def test_a_node_that_popart_differentiates_rightly_is_left_alone(shape, nodes, op_type):
    op_types = lowered_ops(trainer_of(model_of(shape, nodes)))
    assert op_types.count(op_type) == 1
    assert "Slice" not in op_types
