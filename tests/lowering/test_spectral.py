"""Fourier transforms and the mel filter bank."""

import numpy as np
import pytest

import ipu_bridge
from tests.support import Const, assert_matches, check_op, normal, one_node, onnx_reference


@pytest.mark.parametrize("length", [None, 4, 5, 16])
@pytest.mark.parametrize("axis", [0, 1, -2])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"),
    [(1, 0, 0), (2, 0, 0), (1, 1, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)],
)
def test_dft(parts, inverse, onesided, axis, length):
    x = normal(3, 6, 7, parts)
    signal = x @ [1, 1j] if parts == 2 else x[..., 0].astype(np.float64)
    function = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    y = function(signal, length, axis + (axis < 0))
    y = np.stack([y] if inverse and onesided else [y.real, y.imag], -1).astype(np.float32)
    attrs = {"inverse": inverse, "onesided": onesided}
    check_op("DFT", x, length and Const(length), Const(axis), reference=lambda *_: [y], **attrs)


@pytest.mark.parametrize("opset", [17, 20])
def test_the_default_axis_depends_on_the_opset(opset):
    check_op("DFT", normal(2, 4, 8, 1), opset=opset)


@pytest.mark.parametrize("window", [None, normal(12), Const(normal(12))])
@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
def test_stft(window, parts, onesided):
    operands = normal(2, 50, parts), Const(5), window, Const(12)
    check_op("STFT", *operands, onesided=onesided, reference=onnx_reference)


def test_sums_may_pass_the_largest_half():
    model, feeds = one_node("DFT", np.full((1, 64, 1), 2000, np.float32))
    assert_matches(model, feeds, precision="fp16")


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 5000, 1), "5000 points"), ((1, 8, 2), "takes real input")]
)
def test_refusals(shape, message):
    with pytest.raises(ipu_bridge.CompileError, match=message):
        ipu_bridge.compile(one_node("DFT", normal(*shape), onesided=1)[0])


@pytest.mark.parametrize(
    "settings", [(80, 400, 16000, 0.0, 8000.0), (40, 511, 22050, 125.0, 7600.0)]
)
def test_mel_weight_matrix(settings):
    check_op("MelWeightMatrix", *map(Const, settings))
