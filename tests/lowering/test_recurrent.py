import numpy as np
import pytest

import ipu_bridge
from tests.support import Const, assert_close, check_op, lowered_ops, normal, one_node, onnx_runtime

STEPS, BATCH, FEATURES, HIDDEN = 5, 4, 2, 3
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LENGTHS = np.array([5, 2, 1, 0], np.int32)
each_kind = pytest.mark.parametrize(
    ("op", "attrs"), [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
)
each_direction = pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])


def layer(op, direction="forward", lengths=None, bare=False, peepholes=False, **attrs):
    """The operands and keywords of a node."""
    count, rows = 1 + (direction == "bidirectional"), GATES[op] * HIDDEN
    weights = [normal(count, rows, FEATURES), normal(count, rows, HIDDEN), normal(count, 2 * rows)]
    states = [normal(count, BATCH, HIDDEN, seed=seed) for seed in range(1 + (op == "LSTM"))]
    operands = [op, normal(STEPS, BATCH, FEATURES), *map(Const, weights), lengths, *states]
    operands += [Const(normal(count, 3 * HIDDEN))] * peepholes
    node = {"direction": direction, "hidden_size": HIDDEN, "outputs": 1 + len(states), **attrs}
    return operands[:4] if bare else operands, node


def check(*args, **kwargs):
    operands, node = layer(*args, **kwargs)
    return lowered_ops(check_op(*operands, tolerance=1e-4, **node))


@each_kind
@each_direction
@pytest.mark.parametrize("bare", [False, True])
def test_the_default_form_is_native(op, attrs, direction, bare):
    assert op in check(op, direction, bare=bare, opset=7, **attrs)


@each_kind
@each_direction
@pytest.mark.parametrize("lengths", [LENGTHS, Const(LENGTHS)])
def test_sequence_lengths(op, attrs, direction, lengths):
    check(op, direction, lengths, **attrs)


def test_lengths_keep_an_lstm_native_unless_its_memory_is_wanted():
    assert "LSTM" in check("LSTM", "bidirectional", LENGTHS, outputs=2)
    assert "LSTM" in check("LSTM", lengths=Const(np.full(BATCH, STEPS, np.int32)))


@each_kind
@each_direction
def test_clip(op, attrs, direction):
    check(op, direction, clip=0.7, **attrs)
    check(op, direction, clip=0.7, bare=True, **attrs)
    check(op, direction, LENGTHS, clip=0.7, **attrs)


@pytest.mark.parametrize("input_forget", [0, 1])
@pytest.mark.parametrize("peepholes", [False, True])
def test_lstm_variants(input_forget, peepholes):
    check("LSTM", "bidirectional", peepholes=peepholes, input_forget=input_forget)


@pytest.mark.parametrize(
    ("op", "names", "alphas", "betas"),
    [
        ("RNN", ["Relu", "Tanh"], [], []),
        ("RNN", ["Affine", "ScaledTanh"], [0.5, 1.5], [0.1, 0.7]),
        ("GRU", ["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"], [0.3, 0.2], [0.4]),
        (
            "LSTM",
            ["Sigmoid", "Elu", "Softplus", "Sigmoid", "ThresholdedRelu", "Tanh"],
            [0.8, 0.1],
            [],
        ),
    ],
)
def test_activations(op, names, alphas, betas):
    given = {"activation_alpha": alphas, "activation_beta": betas}
    check(op, "bidirectional", activations=names, **{k: v for k, v in given.items() if v})


@each_kind
def test_batch_first_layout(op, attrs):
    operands, node = layer(op, "bidirectional", LENGTHS, **attrs)
    expected = [np.moveaxis(y, -2, 0) for y in onnx_runtime(*one_node(*operands, **node))]
    swapped = [o.swapaxes(0, 1) if getattr(o, "ndim", 0) == 3 else o for o in operands]
    check_op(*swapped, layout=1, reference=lambda *_: expected, tolerance=1e-4, **node)


@pytest.mark.parametrize(
    ("variation", "message"),
    [
        ({"activations": ["Gelu"]}, "activation 'Gelu'"),
        ({"direction": "sideways"}, "direction"),
        ({"hidden_size": 7}, "W has shape"),
        ({"lengths": Const(LENGTHS + 1)}, "do not fit 5 steps"),
    ],
)
def test_refusals(variation, message):
    operands, node = layer("RNN", **variation)
    with pytest.raises(ipu_bridge.Error, match=message):
        ipu_bridge.compile(one_node(*operands, **node)[0])


def test_a_state_that_the_model_drops_can_be_chosen_as_an_output():
    operands, node = layer("LSTM", lengths=LENGTHS)
    model, feeds = one_node(*operands, **node)
    *_, memory = onnx_runtime(model, feeds)
    del model.graph.output[1:]
    assert_close(ipu_bridge.compile(model, outputs=["y2"]).run(feeds)["y2"], memory, 1e-4)
