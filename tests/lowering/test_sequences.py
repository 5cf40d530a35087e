import numpy as np
import pytest

import ipu_bridge
from tests.support import assert_matches, normal, parse

X = normal(3, 5)


def model(body, inputs="", **constants):
    return parse(f"g (float[3,5] x{inputs}) => (y) {{ {body} }}", **constants)


@pytest.mark.parametrize("insert", ["", ", zero", ", back"])
@pytest.mark.parametrize("erase", ["", ", zero", ", back"])
def test_insert_and_erase(insert, erase):
    body = f"""a = Neg(x)  b = Exp(x)  c = Abs(x)  s = SequenceConstruct(x, a, b)
        t = SequenceInsert(s, c{insert})  u = SequenceErase(t{erase})
        y = ConcatFromSequence<axis=-1, new_axis=1>(u)"""
    assert_matches(model(body, zero=0, back=-2), {"x": X})


@pytest.mark.parametrize(
    "split", ["<axis=1>(x)", "<axis=-1, keepdims=0>(x)", "<axis=1>(x, two)", "(x, parts)"]
)
@pytest.mark.parametrize("read", ["SequenceAt(s, last)", "SequenceLength(s)"])
def test_split_to_sequence(split, read):
    body = f"s = SplitToSequence{split}  y = {read}"
    assert_matches(model(body, two=2, parts=[1, 2], last=-1), {"x": X})


@pytest.mark.parametrize("position", [1, -1])
def test_a_run_time_position(position):
    body = "s = SplitToSequence(x)  y = SequenceAt(s, i)"
    assert_matches(model(body, ", int64 i"), {"x": X, "i": np.array(position)})


def test_a_loop_fills_a_sequence():
    body = """e = SequenceEmpty()
        s = Loop<body = b (int64 i, bool c, t) => (bool d, u) {
            d = Identity(c)  row = Gather(x, i)  u = SequenceInsert(t, row, zero) }>(n, yes, e)
        y = ConcatFromSequence<axis=0>(s)"""
    assert_matches(model(body, n=3, yes=True, zero=0), {"x": X})


def test_sequence_map():
    body = """s = SplitToSequence(x)
        t = SequenceMap<body = b (float[1,5] p, float[3,5] q) => (float[3,5] r) {
            r = Sub(p, q) }>(s, x)
        y = ConcatFromSequence<axis=0>(t)"""
    assert_matches(model(body), {"x": X})


@pytest.mark.parametrize(
    "body",
    [
        "o = Optional(x)  y = OptionalGetElement(o)",
        "o = Optional(x)  y = OptionalHasElement(o)",
        "e = SequenceEmpty()  o = Optional(e)  y = OptionalHasElement(o)",
        "y = OptionalHasElement()",
    ],
)
def test_optionals(body):
    assert_matches(model(body), {"x": X})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = SequenceConstruct(x)  y = SequenceAt(s, one)", "outside a sequence of length 1"),
        ("s = SequenceEmpty()  y = ConcatFromSequence<axis=0>(s)", "sequence is empty"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(ipu_bridge.Error, match=message):
        ipu_bridge.compile(model(body, one=1))
