"""Models written here from the format's description, against the runtime's arithmetic in NumPy."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu_bridge
from tests.support import assert_close

SCALE, ZERO = 0.02, -100


def build(quantized):
    """A file with every layer type, an input, and the output."""
    rng, layers = np.random.default_rng(0), []

    def parameters(shape, scale_count, header_size):
        weight, bias = rng.integers(-20, 20, shape), rng.integers(-900, 900, shape[0])
        scales = np.float32(rng.uniform(0.01, 0.02, scale_count))
        real = np.float32(weight.T * scales).T, np.float32(bias * scales * SCALE)
        folded = bias - ZERO * weight.reshape(shape[0], -1).sum(1)
        arrays = (
            (scales, weight.astype("i1"), folded.astype("i4")) if quantized else (scales, *real)
        )
        blobs = [array.tobytes() + bytes(-array.nbytes % 8) for array in arrays]
        return *real, header_size + np.cumsum([0, *map(len, blobs[:2])]), b"".join(blobs)

    def layer(kind, x, y, source, result, body=b"", is_output=0):
        shapes = (3, *x.shape, *((3, *y.shape) if y.size > 4 else (1, 1, 1, y.size)))
        quantization = (SCALE, ZERO) * 2 if quantized else (1, 0) * 2
        layers.append(
            struct.pack(
                "<HHIII8Hfifi",
                kind,
                is_output,
                48 + len(body),
                source,
                result,
                *shapes,
                *quantization,
            )
            + body
        )
        return y

    def conv(x, source, result, filters, multiplier, kernel, strides, pads, activation):
        (kh, kw), (sh, sw) = kernel, strides
        weight, bias, offsets, blob = parameters(
            (filters, 1 if multiplier else x.shape[2], kh, kw), filters, 80
        )
        padded = np.pad(x, (pads[:2], pads[2:], (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, kernel, (0, 1))[::sh, ::sw]
        if multiplier:
            y = np.einsum("hwfij,fij->hwf", windows.repeat(multiplier, 2), weight[:, 0]) + bias
        else:
            y = np.einsum("hwcij,fcij->hwf", windows, weight) + bias
        y = y.clip(0, 6 if quantized and activation == 3 else None) if activation else y
        body = struct.pack(
            "<6BH4BI4x3I", kw, kh, sw, sh, 1, 1, activation, *pads, multiplier, *offsets
        )
        return layer(5 if multiplier else 0, x, y, source, result, body + blob)

    image = np.float32(rng.normal(0, 9, (6, 8, 2)))
    a = conv(image, 0, 1000, 3, 0, (3, 2), (1, 2), (1, 0, 0, 1), 3)
    b = conv(a, 1000, 0, 6, 2, (2, 2), (1, 1), (0, 0, 0, 0), 0)
    c = conv(b, 0, 2000, 6, 0, (1, 1), (1, 1), (0, 0, 0, 0), 1)
    d = layer(6, c, c + b, 2000, 1000, struct.pack("<IfiI", 0, SCALE, ZERO, 0))
    e = layer(4, d, d.reshape(2, 3, 12), 1000, 1000)
    f = layer(1, e, e.mean((0, 1), keepdims=True), 1000, 0)
    weight, bias, offsets, blob = parameters((4, 12), 1, 64)
    g = layer(2, f, f @ weight.T + bias, 0, 1000, struct.pack("<3I4x", *offsets) + blob)
    y = layer(3, g, np.exp(g) / np.exp(g).sum(), 1000, 0, is_output=1)
    header = struct.pack(
        "<4sBBHHHII8H28x",
        b"MAIX",
        0 if quantized else 2,
        1,
        1,
        1,
        len(layers),
        3000,
        0,
        3,
        6,
        8,
        2,
        1,
        1,
        1,
        4,
    )
    return header + b"".join(layers), image[None], np.float32(y).reshape(1, 4)


def compiled(data, folder, **options):
    (folder / "m.tmdl").write_bytes(data)
    return ipu_bridge.compile(folder / "m.tmdl", **options)


@pytest.mark.parametrize("quantized", [False, True])
def test_every_layer_type(quantized, tmp_path):
    data, image, expected = build(quantized)
    assert str(compiled(data, tmp_path).signature.inputs[0]) == "image: float32 (1, 6, 8, 2)"
    assert_close(compiled(data, tmp_path)(image), expected)
    assert_close(compiled(data, tmp_path, batch_size=2)(image.repeat(3, 0)), expected.repeat(3, 0))


def test_bytes_in_the_models_own_quantisation(tmp_path):
    data, pixels = build(True)[0], np.arange(96, dtype=np.uint8).reshape(1, 6, 8, 2)
    real = np.float32((pixels - 128.0 - ZERO) * SCALE)
    assert_close(
        compiled(data, tmp_path, preprocess="quantized")(pixels), compiled(data, tmp_path)(real)
    )


@pytest.mark.parametrize(
    ("offset", "patch", "cause"),
    [
        (0, b"MAIY", "magic"),
        (4, b"\x03", "fp16"),
        (6, b"\x00\x01", "big-endian"),
        (10, b"\x07", "follow the last layer"),
        (10, b"\x09", "layer 8.*cut short"),
        (64, b"\x09", "layer 0 at offset 64.*type 9"),
        (72, b"\x08", "offset 8, which no layer wrote"),
        (76, b"\xff\xff", "outside the activation memory"),
        (136, b"\xff\xff", "array at its offset"),
    ],
)
def test_a_bad_field_is_named(offset, patch, cause, tmp_path):
    data = build(True)[0]
    with pytest.raises(ipu_bridge.FileError, match=cause):
        compiled(data[:offset] + patch + data[offset + len(patch) :], tmp_path)


@settings(max_examples=300)
@given(st.booleans(), st.integers(0, 2**16), st.integers(0, 255))
def test_any_damage_gives_only_our_errors(tmp_path_factory, quantized, position, byte):
    data = bytearray(build(quantized)[0])
    data[position % len(data)] = byte
    try:
        model = compiled(data, tmp_path_factory.mktemp("damaged"))
    except ipu_bridge.Error:
        return
    assert model.signature.outputs[0].shape[-1] == 4
