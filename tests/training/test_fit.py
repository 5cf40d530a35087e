"""The batches that `step` shares with `fit`, and how `fit` looks after its checkpoint."""

import signal

import pytest

import ipu_bridge
from ipu_bridge import Adam
from tests.support import normal, parse
from tests.training.test_trainer import LABELS, X, assert_same_weights, trainer

BATCHES = [(normal(8, 4, seed=seed), LABELS) for seed in range(5)]


def two_inputs(second="z"):
    body = f"p = MatMul(x, w) y = Add(p, {second})"
    text = f"g (float[8, 4] x, float[8, 3] {second}) => (y) {{ {body} }}"
    return parse(text, w=normal(4, 3))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, z: (x, z, LABELS),
        lambda x, z: [(x, z), LABELS],
        lambda x, z: ({"x": x, "z": z}, LABELS),
        lambda x, z: {"labels": LABELS, "z": z, "x": x},
    ],
)
def test_step_and_evaluate_take_what_fit_takes(form):
    inputs = (X, normal(8, 3))
    apart, whole, fitted = (trainer(two_inputs()) for _ in range(3))
    assert whole.evaluate(form(*inputs)) == apart.evaluate(inputs, LABELS)
    assert whole.step(form(*inputs)) == apart.step(inputs, LABELS) == fitted.fit([form(*inputs)])[0]
    assert_same_weights(whole, apart)


def test_an_input_is_never_taken_for_the_labels():
    z = normal(8, 3)
    with pytest.raises(ipu_bridge.InputError, match="needs labels"):
        trainer(two_inputs(), loss="mse").step((X, z))
    learner = trainer(two_inputs("labels"), loss="output")
    assert learner.evaluate({"x": X, "labels": z}) == learner.evaluate((X, z))


@pytest.mark.parametrize("name", ["missing/state.npz", "."])
def test_a_checkpoint_that_cannot_be_written_is_found_first(name, tmp_path):
    learner = trainer()
    with pytest.raises(ipu_bridge.FileError, match="Cannot write"):
        learner.fit(BATCHES, checkpoint=tmp_path / name)
    assert learner.steps == 0


def test_trying_the_path_leaves_no_file(tmp_path):
    with pytest.raises(ipu_bridge.InputError):
        trainer().fit([X], checkpoint=tmp_path / "state.npz")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def ctrl_c():
    """A test that runs in the background inherits a SIGINT that is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupted_in_step_3(interrupt):
    def rate(steps):
        if steps == 2:
            interrupt()
        return 0.01

    return trainer(optimizer=Adam(rate))


@pytest.mark.parametrize("during", ["step", "loading"])
def test_ctrl_c_saves_between_steps(during, ctrl_c, tmp_path):
    def loader():
        yield from BATCHES[:3]
        ctrl_c()
        pytest.fail("The loader went on after Ctrl-C.")

    broken = interrupted_in_step_3(ctrl_c) if during == "step" else trainer()
    with pytest.raises(KeyboardInterrupt):
        broken.fit(BATCHES if during == "step" else loader(), checkpoint=tmp_path / "state")
    resumed, unbroken = trainer(), trainer()
    assert resumed.fit(BATCHES, checkpoint=tmp_path / "state") == unbroken.fit(BATCHES)[3:]
    assert_same_weights(resumed, unbroken)


def test_a_second_ctrl_c_stops_at_once_and_saves_nothing(ctrl_c, tmp_path):
    learner = interrupted_in_step_3(lambda: (ctrl_c(), ctrl_c()))
    with pytest.raises(KeyboardInterrupt):
        learner.fit(BATCHES, checkpoint=tmp_path / "state")
    assert not list(tmp_path.iterdir())
