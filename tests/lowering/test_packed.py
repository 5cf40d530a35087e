"""Codes packed into words, and weights in GGUF's formats."""

import numpy as np
import pytest

import ipu_bridge
from ipu_bridge.dialect.values import operands, stored
from tests.support import Const, check_op, lowered_graph, one_node, onnx_reference

NEWEST = {"opset": 29, "reference": onnx_reference, "tolerance": 0}
BLOCK_BYTES = {
    "q4_0": 18,
    "q4_1": 20,
    "q5_0": 22,
    "q5_1": 24,
    "q8_0": 34,
    "iq4_nl": 18,
    "mxfp4": 17,
}


def octets(*shape, end=256):
    return np.random.default_rng(shape).integers(end, size=shape).astype(np.uint8)


@pytest.mark.parametrize("word", [2, 12])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(
    "attrs",
    [{"bits": 3}, {"bits": 8}, {"radix": 3, "group_size": 19}, {"radix": 2, "group_size": 31}],
)
def test_pack_and_unpack(attrs, axis, word):
    codes = octets(23, 41, end=attrs.get("radix") or 2 ** attrs["bits"])
    packing = check_op("Pack", codes, axis=axis, output_type=word, **attrs, **NEWEST)
    words = packing.run({"x0": codes})["y0"]
    back = {**NEWEST, "reference": lambda *_: [codes]}
    check_op("Unpack", words, Const(codes.shape[axis]), axis=axis, **attrs, **back)


def test_groups_wider_than_int32_are_refused():
    with pytest.raises(ipu_bridge.CompileError, match="20 codes in base 3"):
        ipu_bridge.compile(one_node("Pack", octets(20), opset=29, radix=3, group_size=20)[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes hold infinities
@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize(("name", "size"), BLOCK_BYTES.items())
def test_blocks_are_decoded_on_the_device(name, size, is_weight):
    x, attrs = octets(400 * size), {"format": f"gguf:{name}", "shape": [200, 64]}
    compiled = check_op("DequantizePacked", Const(x) if is_weight else x, **attrs, **NEWEST)
    held = [stored(value) for node in lowered_graph(compiled) for value in operands(node)]
    assert not is_weight or 0 < sum(d.nbytes for d in held if d is not None) < 2 * x.size


def test_other_formats_must_be_constant():
    x, attrs = octets(2 * 144, end=100), {"format": "gguf:q4_k", "shape": [2, 256]}
    check_op("DequantizePacked", Const(x), **attrs, **NEWEST)
    with pytest.raises(ipu_bridge.CompileError, match="Make the packed bytes a weight"):
        check_op("DequantizePacked", x, **attrs, **NEWEST)
