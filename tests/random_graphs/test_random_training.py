"""Random training graphs pass the training verifier, and their gradients are the source's.

`pytest -m slow tests/random_graphs` runs 1,000.
"""

import functools

import numpy as np
import onnx
import pytest

import ipu_bridge
from tests.autodiff.differences import first_output_with, initial_weights, one_sided_slopes
from tests.random_graphs.generator import generate_for_training
from tests.support import lowered_ops, normal

QUICK, ALL = 60, 1000
STEP = 2**-10


def check(seed):
    """Returns the lowered operators, and the number of weights whose gradient was compared."""
    model, feeds = generate_for_training(seed)
    print(onnx.printer.to_text(model))  # pytest shows it with a failure
    trainer = ipu_bridge.Trainer(model, loss="loss", optimizer=ipu_bridge.SGD(1))
    weights, op_types = initial_weights(model, trainer.weights), set(lowered_ops(trainer))
    loss = functools.partial(first_output_with, model, feeds)
    assert trainer.evaluate(feeds) == pytest.approx(loss({}), rel=1e-3, abs=1e-3)
    trainer.step(feeds)
    if op_types & {"BatchNormalization", "Dropout"}:  # ONNX Runtime runs them as in inference
        return op_types, 0
    compared, rounding = 0, 2e-3 * max(1, abs(loss({})))
    for name, before in weights.items():
        direction = np.sign(normal(*before.shape))
        left, right = one_sided_slopes(loss, weights, {name: direction}, STEP)
        # A jump that is centred here, as Sign's at 0, shows only in a step of another size.
        farther = np.mean(one_sided_slopes(loss, weights, {name: direction}, 2 * STEP))
        allowed = rounding + 0.02 * min(abs(left), abs(right))
        if np.ptp([left, right, farther]) < allowed:  # otherwise there is a kink or a jump here
            slope = np.vdot(np.float64(before) - trainer.weights[name], direction)
            assert slope == pytest.approx((left + right) / 2, abs=allowed), name
            compared += 1
    return op_types, compared


sample = functools.cache(check)


@pytest.mark.parametrize("seed", range(QUICK))
def test_sample(seed):
    sample(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ALL))
def test_many(seed):
    check(seed)


def test_the_sample_is_varied_and_mostly_compared():
    op_types, counts = zip(*map(sample, range(QUICK)), strict=True)
    assert set().union(*op_types) >= {"Sort", "Split", "LSTM", "GRU", "RNN", "MatMul", "Detach"}
    assert sum(counts) > 3 * QUICK
