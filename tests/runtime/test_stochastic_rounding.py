import numpy as np
import pytest

from ipu_bridge import SGD, Trainer
from ipu_bridge.runtime.simulator.stochastic import StochasticWatch
from tests.support import normal, parse

pytestmark = pytest.mark.own_device
F16, F32 = np.dtype("f2"), np.dtype("f4")


def rounded(x, seed=0, write=StochasticWatch.rounded):
    watch = StochasticWatch(set())
    name = watch.out.input(F32, x.shape)
    result = watch.out.output(write(watch, name), F32, x.shape)
    return watch.out.session().run([result], {name: x, **watch.noise([seed])})[0]


def gaps():
    """The two ends of every gap between finite halves."""
    halves = np.arange(2**16).astype(np.uint16).view(F16)
    ordered = np.unique(halves[np.isfinite(halves)]).astype(F32)
    return ordered[:-1], ordered[1:]


@pytest.mark.parametrize("share", [1 / 64, 0.25, 0.5, 0.75, 63 / 64])
def test_in_every_gap_the_upper_end_is_taken_with_its_share(share):
    low, high = gaps()
    found = np.stack([rounded(low + F32.type(share) * (high - low), seed) for seed in range(4)])
    assert ((found == low) | (found == high)).all()
    is_subnormal = abs(low) < 2**-14
    begins_a_power_of_two = (np.frexp(low)[0] == -0.5) | (np.frexp(high)[0] == 0.5)
    for chosen in (low < 0, low >= 0, is_subnormal, begins_a_power_of_two):
        ups = (found == high)[:, chosen]
        assert abs(ups.mean() - share) < 4 * np.sqrt(share * (1 - share) / ups.size)


def test_halves_and_special_values_stay():
    x = np.concatenate([gaps()[1], [np.inf, -np.inf, np.nan]], dtype=F32)
    np.testing.assert_array_equal(rounded(x), x)


def test_a_long_sum_does_not_stall():
    """To nearest, each of these additions would be lost."""

    def summed(watch, name):
        for _ in range(128):
            name = watch.rounded(watch.out.op("Add", name, watch.out.constant(2**-13, F32)))
        return name

    ulps = (rounded(np.ones(4096, F32), write=summed) - 1) * 2**10
    variance = 128 * (1 / 8) * (7 / 8)  # of independent roundings
    assert abs(ulps.mean() - 16) < 4 * np.sqrt(variance / ulps.size)
    assert ulps.var() == pytest.approx(variance, rel=0.15)


def learner(**options):
    model = parse(
        "g (float[64, 64] x) => (y) { y = MatMul(x, w) }", w=np.full((64, 64), 1 + 2**-12, F32)
    )
    options = {"precision": "fp16", "stochastic_rounding": True, **options}
    return Trainer(
        model, loss="mse", optimizer=SGD(0), keep_outputs=True, device="simulator", **options
    )


def outputs(trainer):
    trainer.step(np.eye(64, dtype=F32), np.ones((64, 64), F32))
    return trainer.outputs["y"]


def test_a_trainer_rounds_without_bias_only_when_asked():
    assert (outputs(learner(stochastic_rounding=False)) == 1).all()
    assert (outputs(learner(precision="fp32")) == 1 + 2**-12).all()
    assert (outputs(learner()) > 1).mean() == pytest.approx(0.25, abs=0.03)


def test_the_draws_follow_from_the_seed_and_the_step(tmp_path):
    unbroken, resumed = learner(seed=3), learner()
    first = outputs(unbroken)
    unbroken.save_checkpoint(tmp_path / "state")
    resumed.load_checkpoint(tmp_path / "state")
    second = outputs(unbroken)
    np.testing.assert_array_equal(outputs(resumed), second)
    assert (first != second).any()
    assert (first != outputs(learner(seed=4))).any()
    x = normal(64, 64)
    assert unbroken.evaluate(x, x) == learner(stochastic_rounding=False).evaluate(x, x)
