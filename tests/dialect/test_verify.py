import numpy as np
import onnx_ir as ir
import pytest

import ipu_bridge
from ipu_bridge.dialect.verify import verify
from tests.support import parse


def graph(text, **weights):
    return ir.from_proto(parse(text, 11, **weights)).graph


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2] x) => (float[2] y) { y = Round(x) }", "not in the PopART dialect"),
        ("(int64[2] x) => (int64[2] y) { y = Neg(x) }", "int64 cannot be streamed"),
        ("(int32[2] x) => (int32[2] y) { y = Relu(x) }", "float16, float32 as operand 0"),
        ("(float[n] x) => (float[n] y) { y = Relu(x) }", "static"),
        ("(float[2] x) => (float[3] y) { y = Relu(x) }", "is declared to give"),
        ("(float[2] x) => (float[2] y) { y = Elu<alpha=1>(x) }", "does not take alpha=1"),
        ("(float[2,2] x) => (float[2,2] y) { y = Softmax<axis=0>(x) }", "must be the last"),
        ("(float[2,2] x) => (float[1,2] y) { y = Gather<axis=-1>(x, i) }", "do not fit"),
        ("(float[2] x) => (float[1] y) { y = Gather<axis=0>(x, minus) }", "index -1"),
        ("(float[2] x, int64[1] s) => (float[2] y) { y = Reshape(x, s) }", "must be a constant"),
        ("(float[2] Accl___x) => (float[2] y) { y = Relu(Accl___x) }", "reserves"),
    ],
)
def test_each_fault_is_found(text, message):
    with pytest.raises(ipu_bridge.CompileError, match=message):
        verify(graph(f"g {text}", i=np.int32([0]), minus=np.int32([-1])))


def test_all_faults_are_listed_together():
    text = """g (float[2] x) => (float[2] a, float[2] b, float[2] c) {
        [one] a = Round(x)  [fine] b = Relu(x)  [two] c = Mish(x) }"""
    with pytest.raises(ipu_bridge.CompileError) as caught:
        verify(graph(text))
    assert [problem.node for problem in caught.value.problems] == ["one", "two"]
