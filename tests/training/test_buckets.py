"""With buckets, a trainer gets what it would from each batch's own shape."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge import SGD, Trainer
from tests.support import assert_close, normal, parse

WEIGHTS = {"w": normal(4, 3), "b": normal(3)}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("loss", "last", "labels"),
    [
        ("cross_entropy", "Identity(a)", lambda n: np.arange(4 * n).reshape(4, n) % 3),
        ("cross_entropy", "Transpose<perm = [0, 2, 1]>(a)", lambda n: np.full((4, 3), n - 1)),
        ("mse", "Tanh(a)", lambda n: normal(4, n, 3)),
        ("output", "Mul(a, a)", lambda n: None),
    ],
)
def test_padding_changes_neither_loss_nor_weights(loss, last, labels, accumulation, caplog):
    text = f"g (float[N, T, 4] x) => (y) {{ p = MatMul(x, w) a = Add(p, b) y = {last} }}"
    options = {"loss": loss, "optimizer": SGD(0.1), "gradient_accumulation": accumulation}
    exact = Trainer(parse(text, **WEIGHTS), **options)
    padded = Trainer(parse(text, **WEIGHTS), buckets={"T": [4, 8]}, pad_values={"x": 5}, **options)
    for length in (3, 8, 5, 1):
        batch = normal(4, length, 4), labels(length)
        expected = exact.step(*batch), exact.evaluate(*batch)
        caplog.clear()
        assert (padded.step(*batch), padded.evaluate(*batch)) == pytest.approx(expected, rel=1e-5)
        assert "Compiling again" not in caplog.text
    assert_close(padded.weights["w"], exact.weights["w"])
    with pytest.raises(ipu_bridge.InputError, match="largest bucket is 8"):
        padded.step(normal(4, 9, 4), labels(9))


def test_a_checkpoint_decides_what_we_only_guess_to_be_a_weight(tmp_path, monkeypatch):
    source = parse("g (float[2, 4] x) => (y) { p = MatMul(x, w) y = Add(p, b) }", **WEIGHTS)
    options, x = {"loss": "output", "optimizer": SGD(0.1, momentum=0.5)}, normal(2, 4)
    for limit_then, limit_now in ((1e4, 0.5), (0.5, 1e4)):
        guess = "ipu_bridge.frontends.parameters._looks_like_a_weight"
        monkeypatch.setattr(guess, lambda _, data, limit=limit_then: data.ndim > 1 or limit > 1)
        earlier = Trainer(source, **options)
        earlier.step(x)
        earlier.save_checkpoint(tmp_path / "c.npz")
        monkeypatch.setattr(guess, lambda _, data, limit=limit_now: data.ndim > 1 or limit > 1)
        later = Trainer(source, **options)
        assert later.weights.keys() != earlier.weights.keys()
        later.load_checkpoint(tmp_path / "c.npz")
        assert [later.step(x), later.step(x)] == [earlier.step(x), earlier.step(x)]
