"""An ONNX BatchNormalization in training mode trains, whatever holds its statistics."""

import numpy as np
import pytest

from ipu_bridge import SGD, Trainer
from tests.support import assert_close, normal, parse

torch = pytest.importorskip("torch")
X, LABELS = normal(8, 2) * 3 + 1, normal(8, 2, seed=1)
ZEROS, ONES = np.zeros(2, "f4"), np.ones(2, "f4")
WEIGHTS = {"w": normal(2, 2), "scale": ONES, "bias": ZEROS}
CONSTANTS = "m = Constant<value = float[2] {0, 0}>() v = Constant<value = float[2] {1, 1}>()"
TRAINS = "y, m1, v1 = BatchNormalization<training_mode = 1>"


def trainer(body, tensors, **options):
    text = f"g (float[8, 2] x) => (y) {{ h = MatMul(x, w) {body} }}"
    return Trainer(parse(text, **WEIGHTS, **tensors), loss="mse", optimizer=SGD(0.1), **options)


def torch_step():
    """The loss, the new weights, and the new running mean."""
    weights = {name: torch.tensor(data, requires_grad=True) for name, data in WEIGHTS.items()}
    mean, h = torch.zeros(2), torch.tensor(X) @ weights["w"]
    y = torch.nn.functional.batch_norm(
        h, mean, torch.ones(2), weights["scale"], weights["bias"], training=True
    )
    loss = torch.nn.functional.mse_loss(y, torch.tensor(LABELS))
    loss.backward()
    return loss.item(), {n: (w - 0.1 * w.grad).detach().numpy() for n, w in weights.items()}, mean


@pytest.mark.parametrize(
    ("body", "tensors", "frozen", "running_mean"),
    [
        (f"{CONSTANTS} {TRAINS}(h, scale, bias, m, v)", {}, None, "y.running_mean"),
        (f"{TRAINS}(h, scale, bias, bias, scale)", {}, None, "y.running_mean"),
        ("y = BatchNormalization(h, scale, bias, bias, v)", {"v": ONES}, None, "y.running_mean"),
        (f"{TRAINS}(h, scale, bias, m, m)", {"m": ZEROS}, None, "y.running_mean"),
        (f"{TRAINS}(h, scale, bias, m, v)", {"m": ZEROS, "v": ONES}, "[mv]", None),
        (f"{TRAINS}(h, scale, bias, m, v)", {"m": ZEROS, "v": ONES}, "v", None),
        (f"{CONSTANTS} n = Neg(m) {TRAINS}(h, scale, bias, n, v)", {}, None, None),
    ],
)
def test_it_trains_as_in_torch(body, tensors, frozen, running_mean):
    learner, (loss, weights, mean) = trainer(body, tensors, frozen=frozen), torch_step()
    assert learner.step(X, LABELS) == pytest.approx(loss, rel=1e-5)
    for name, weight in weights.items():
        assert_close(learner.weights[name], weight)
    if running_mean:
        assert_close(learner.weights[running_mean], mean.numpy())


@pytest.mark.parametrize(
    ("constants", "tensors", "frozen"),
    [(CONSTANTS, {}, None), ("", {"m": ZEROS, "v": ONES}, "[mv]")],
)
def test_in_inference_mode_it_rests_on_statistics_that_cannot_change(constants, tensors, frozen):
    body = f"{constants} y = BatchNormalization(h, scale, bias, m, v)"
    expected = np.mean((X @ WEIGHTS["w"] - LABELS) ** 2)
    assert trainer(body, tensors, frozen=frozen).step(X, LABELS) == pytest.approx(expected, 1e-4)


def test_layers_that_share_statistics_get_their_own_also_from_an_older_checkpoint(tmp_path):
    body = (
        "n = BatchNormalization(h, scale, shift, m, v) y = BatchNormalization(n, scale, bias, m, v)"
    )
    tensors = {"shift": ONES * 5, "m": ZEROS, "v": ONES}
    learner = trainer(body, tensors)
    learner.step(X, LABELS)
    assert_close(learner.weights["m"], 0.1 * (X @ WEIGHTS["w"]).mean(0))
    assert_close(learner.weights["y.running_mean"], ONES * 0.5)
    assert trainer(body, tensors, frozen="[mv]").weights.keys() == {*WEIGHTS, "shift"}

    learner.save_checkpoint(tmp_path / "new.npz")
    shared = {key: x for key, x in np.load(tmp_path / "new.npz").items() if "running" not in key}
    np.savez(tmp_path / "old.npz", **shared)
    learner.load_checkpoint(tmp_path / "old.npz")
    assert_close(learner.weights["y.running_mean"], shared["weight/m"], 0)
