"""Audio features, CRF decoding, inverses and PyLayers in live layers, against eager Paddle."""

import numpy as np
import pytest

import ipu_bridge
from tests.support import assert_close, normal

paddle = pytest.importorskip("paddle")
features = paddle.audio.features


class Calling(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def both(layer, *inputs, **options):
    options.setdefault("host_fallback", False)
    model = ipu_bridge.compile(layer, example_inputs=inputs, **options)
    return model(*inputs), layer(*map(paddle.to_tensor, inputs))


def speech(loudness):
    """A tone over noise that is 60 dB quieter, and then silence."""
    wave = np.sin(np.arange(2048) * 0.2) + 1e-3 * normal(2, 2048)
    wave[:, 1400:] = 0
    return (wave * loudness).astype(np.float32)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("loudness", [1e-3, 1, 3e4])
@pytest.mark.parametrize("name", ["Spectrogram", "MelSpectrogram", "LogMelSpectrogram", "MFCC"])
def test_audio_features(name, loudness, precision):
    layer = getattr(features, name)(n_fft=512, hop_length=160, power=2.0)
    got, wanted = both(layer, speech(loudness), precision=precision)
    assert_close(got, wanted.numpy(), 2e-3 if precision == "fp16" else 1e-4)


def test_a_complex_output_is_refused_with_the_way_out():
    with pytest.raises(ipu_bridge.CompileError, match=r"complex.*paddle\.as_real"):
        both(Calling(lambda x: paddle.signal.stft(x, 16)), normal(1, 64))


def test_an_operator_without_a_complex_rule_is_refused():
    with pytest.raises(ipu_bridge.CompileError, match=r"tanh.*not supported on complex"):
        both(Calling(lambda x: paddle.tanh(paddle.as_complex(x)).real()), normal(3, 2))


def test_a_signal_shorter_than_a_frame_is_refused(tmp_path):
    layer, prefix = Calling(lambda x: paddle.signal.frame(x, 8, 2)), str(tmp_path / "model")
    paddle.jit.save(paddle.nn.Sequential(layer), prefix, [paddle.static.InputSpec([None])])
    with pytest.raises(ipu_bridge.CompileError, match="frame"):
        ipu_bridge.compile(prefix)(normal(7))


@pytest.mark.uses_host
def test_a_crf_path_is_exact_in_half_precision():
    inputs = normal(3, 20, 6) + 50, normal(6, 6), np.array([17, 4, 9])
    decoder = Calling(paddle.text.viterbi_decode)
    got, wanted = both(decoder, *inputs, precision="fp16", host_fallback=True)
    assert_close(got[0], wanted[0].numpy(), 1e-5)
    assert_close(got[1], wanted[1].numpy())


def test_an_inverse_keeps_float32():
    hilbert = (1 / (np.add.outer(range(3), range(3)) + 1)).astype(np.float32)
    got, wanted = both(Calling(paddle.inverse), hilbert, precision="fp16")
    assert_close(got, wanted.numpy(), 1e-3)


class StraightThrough(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return paddle.round(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Rounding(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.before, self.after = paddle.nn.Linear(3, 3), paddle.nn.Linear(3, 2)

    def forward(self, x):
        return self.after(StraightThrough.apply(self.before(x)))


def test_a_py_layer_runs_its_forward():
    got, wanted = both(Rounding(), normal(4, 3))
    assert_close(got, wanted.numpy())


def test_training_stops_at_a_py_layer():
    layer, x, y = Rounding(), normal(4, 3), normal(4, 2)
    settings = {"example_inputs": [x], "loss": "mse", "optimizer": ipu_bridge.SGD(0.1)}
    with pytest.raises(ipu_bridge.CompileError, match="backward function of its own"):
        ipu_bridge.Trainer(layer, **settings)
    for parameter in layer.before.parameters():
        parameter.stop_gradient = True
    trainer = ipu_bridge.Trainer(layer, **settings)
    losses = [trainer.step(x, y) for _ in range(2)]
    assert_close(np.float32(losses[0]), np.mean((layer(paddle.to_tensor(x)).numpy() - y) ** 2))
    assert losses[1] < losses[0]


class Filter(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gain = self.create_parameter([32], default_initializer=paddle.nn.initializer.Normal())

    def forward(self, x):
        spectrum = paddle.signal.stft(x * self.gain, 8)
        return spectrum.abs().mean([1, 2]).unsqueeze(1)


def test_gradients_through_a_spectrum_with_silence():
    paddle.seed(0)
    layer, x, y = Filter(), normal(2, 32) * (np.arange(32) < 16), normal(2, 1)
    ((layer(paddle.to_tensor(x)) - paddle.to_tensor(y)) ** 2).mean().backward()
    expected = (layer.gain - layer.gain.grad).numpy()
    trainer = ipu_bridge.Trainer(layer, example_inputs=[x], loss="mse", optimizer=ipu_bridge.SGD(1))
    trainer.step(x, y)
    trainer.write_back()
    assert_close(layer.gain.numpy(), expected)
