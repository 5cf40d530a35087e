"""Random graphs with batch_size are right or refused, and those with independent rows compile."""

import re

import numpy as np
import pytest

import ipu_bridge
from tests.support import assert_close, onnx_runtime, parse

QUICK, ALL = 100, 2000

# Each step takes `a` and gives `b`, both [N, 6]. `n` is N as a vector, `count` is N as a float, and
# `place` is the column of row numbers. Names that start with `t` are the step's own.
INDEPENDENT = [
    "b = Tanh(a)",
    "b = Add(a, x)",
    "b = MatMul(a, w)",
    "b = Gemm<transB = 1>(a, w, bias)",
    "b = Softmax(a)",
    "b = LayerNormalization(a, bias)",
    "b = CumSum(a, axis1)",
    "t1 = ReduceMean(a, one) b = Sub(a, t1)",
    "t1 = Transpose(a) t2 = MatMul(w, t1) b = Transpose(t2)",
    "t1 = Transpose(a) t2 = Softmax<axis = 0>(t1) b = Transpose(t2)",
    "t1 = Reshape(a, flat) t2 = Sin(t1) t3 = Shape(a) b = Reshape(t2, t3)",
    "t1 = Reshape(a, triples) t2 = Softmax(t1) b = Reshape(t2, sixes)",
    "t1 = Reshape(a, blocks) t2 = Transpose<perm = [1, 0, 2]>(t1) t3 = Reshape(t2, triples) "
    "t4 = Softmax(t3) t5 = Reshape(t4, halves) t6 = Transpose<perm = [1, 0, 2]>(t5) "
    "b = Reshape(t6, sixes)",
    "t1 = Reshape(a, blocks) t2 = Transpose<perm = [0, 2, 1]>(t1) t3 = MatMul(t1, t2) "
    "t4 = Softmax(t3) t5 = MatMul(t4, t1) b = Flatten(t5)",
    "t1 = Unsqueeze(a, one) t2 = Conv<pads = [1, 1]>(t1, kernel) b = Squeeze(t2, one)",
    "t1 = Unsqueeze(a, one) t2 = MaxPool<kernel_shape = [3], pads = [1, 1]>(t1) b = Flatten(t2)",
    "t1 = Unsqueeze(a, zero) t2, t3 = RNN<hidden_size = 6>(t1, w3, w3) b = Squeeze(t3, zero)",
    "t1, t2 = Split<axis = 1, num_outputs = 2>(a) b = Concat<axis = 1>(t2, t1)",
    "b = Slice(a, last, far, one, last)",
    "t1 = Slice(a, last, far, zero, last) t2 = Tanh(t1) b = Slice(t2, last, far, zero, last)",
    "t1 = Pad(a, row_before) t2 = Tanh(t1) b = Slice(t2, one, end, zero)",
    "t1 = Concat<axis = 0>(a, x) t2 = MatMul(t1, w) t3, t4 = Split<num_outputs = 2>(t2) "
    "b = Sub(t3, t4)",
    "t1 = Shape(a) t2 = Expand(bias, t1) b = Mul(a, t2)",
    "t1 = Shape(a) t2 = ConstantOfShape(t1) t3 = Concat<axis = 1>(t2, a) "
    "b = Slice(t3, three, nine, one)",
    "t1 = Gather(table, ids) b = Add(a, t1)",
    "t1 = ArgMax<axis = 1>(x) t2 = GatherElements<axis = 1>(a, t1) b = Add(a, t2)",
    "t1 = ArgMax<axis = 1>(x) t2 = ReduceMean(a, one) b = ScatterElements<axis = 1>(a, t1, t2)",
    "t1 = ArgMin<axis = 1>(x) t2 = Concat<axis = 1>(place, t1) t3 = GatherND(a, t2) "
    "t4 = Unsqueeze(t3, one) b = Sub(a, t4)",
    "t1 = Reshape(a, flat) t2 = Mul(place, six) t3 = ArgMax<axis = 1>(x) t4 = Add(t2, t3) "
    "t5 = Gather(t1, t4) b = Add(a, t5)",
    "t1 = ScatterND(a, place, x) b = Add(a, t1)",
    "b, t1 = TopK(a, six)",
]
INTERACTING = [
    "b = Softmax<axis = 0>(a)",
    "b = CumSum(a, axis0)",
    "b = LayerNormalization<axis = 0>(a, unit)",
    "b = LpNormalization<axis = 0>(a)",
    "t1 = ReduceMean(a, zero) b = Sub(a, t1)",
    "t1 = ReduceMax(a) b = Sub(a, t1)",
    "t1 = Transpose(a) t2 = MatMul(a, t1) t3 = Softmax(t2) b = MatMul(t3, a)",
    "t1 = Transpose(a) b = Reshape(t1, sixes)",
    "t1 = Reshape(a, six_rows) t2 = Softmax(t1) b = Reshape(t2, sixes)",
    "b = Slice(a, last, far, zero, last)",
    "t1 = Gather(a, zero) b = Sub(a, t1)",
    "t1 = Gather(a, last) b = Add(a, t1)",
    "t1 = Pad(a, row_before) t2 = Slice(t1, zero, last, zero) b = Sub(a, t2)",
    "t1 = Slice(a, one, end, zero) t2 = Slice(a, zero, one, zero) b = Concat<axis = 0>(t1, t2)",
    "t1 = Pad(x, row_before) t2 = Slice(t1, zero, last, zero) t3 = Greater(t2, rare) "
    "b = Where(t3, t2, a)",
    "t1 = Reshape(a, image) t2 = AveragePool<kernel_shape = [3, 1], pads = [1, 0, 1, 0]>(t1) "
    "b = Reshape(t2, sixes)",
    "t1 = Reshape(a, line) t2 = Conv<pads = [1, 1]>(t1, kernel) b = Reshape(t2, sixes)",
    "t1 = Unsqueeze(a, one) t2 = RNN<hidden_size = 6>(t1, w3, w3) b = Reshape(t2, sixes)",
    "b, t1 = TopK<axis = 0>(a, n)",
    "b = Trilu(a)",
    "b = Div(a, count)",
    "t1 = Greater(count, few) b = Where(t1, x, a)",
    "t1 = Slice(table, zero, n, zero) b = Add(a, t1)",
    "t1 = Gather(table, n) b = Add(a, t1)",
    "t1 = Cast<to = 1>(place) b = Add(a, t1)",
    "t1 = Mod(place, two) t2 = Cast<to = 9>(t1) t3 = Neg(a) b = Where(t2, a, t3)",
    "t1 = Mod(ids, n) b = Gather(a, t1)",
    "t1 = Reshape(a, flat) t2 = ArgMax<axis = 1>(x) t3 = Gather(t1, t2) b = Add(a, t3)",
    't1 = Mod(ids, n) t2 = Unsqueeze(t1, one) b = ScatterND<reduction = "add">(a, t2, x)',
    "t1, t2, t3 = DynamicQuantizeLinear(a) b = Mul(a, t2)",
]
ENDINGS = [
    "y = Identity(a)",
    "y = Transpose(a)",
    "t1 = Reshape(a, blocks) y = Transpose<perm = [1, 0, 2]>(t1)",
    "y = MatMul(a, bias)",
]
START = """n = Shape<end = 1>(x) count = Cast<to = 1>(n) size = Squeeze(n)
    numbers = Range(axis0, size, axis1) place = Unsqueeze(numbers, one) v0 = Identity(x)"""
INTEGERS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "three": [3],
    "six": [6],
    "nine": [9],
    "last": [-1],
    "end": [10**9],
    "far": [-(10**9)],
    "axis0": 0,
    "axis1": 1,
    "row_before": [1, 0, 0, 0],
    "flat": [-1],
    "triples": [-1, 3],
    "sixes": [-1, 6],
    "six_rows": [6, -1],
    "blocks": [-1, 2, 3],
    "halves": [2, -1, 3],
    "image": [1, 1, -1, 6],
    "line": [1, 1, -1],
}


def generate(rng, interacts, batch):
    steps = list(rng.choice(INDEPENDENT, rng.integers(1, 5)))
    if interacts:
        steps.insert(rng.integers(len(steps) + 1), rng.choice(INTERACTING))
    body = START
    for index, step in enumerate([*steps, rng.choice(ENDINGS)]):
        step = re.sub(r"\bt\d\b", rf"\g<0>_{index}", step)
        body += "\n" + re.sub(r"\bb\b", f"v{index + 1}", re.sub(r"\ba\b", f"v{index}", step))
    outputs = "y"
    if rng.random() < 0.2:
        body, outputs = body + "\nanchors = Neg(grid)", "y, anchors"
    shapes = {"w": (6, 6), "w3": (1, 6, 6), "bias": (6,), "kernel": (1, 1, 3), "table": (40, 6)}
    weights = {n: rng.normal(0, 0.5, shape).astype("f") for n, shape in shapes.items()}
    weights |= {"grid": rng.normal(size=(batch, 2)).astype("f"), **INTEGERS}
    weights |= {"unit": [1.0], "rare": 20.0, "few": batch + 0.5}
    used = {name: data for name, data in weights.items() if re.search(rf"\b{name}\b", body)}
    return parse(f"g (float[N, 6] x, int64[N] ids) => ({outputs}) {{ {body} }}", **used), body


def is_refused(seed):
    """Odd seeds have rows that interact. A graph that compiles must be right."""
    rng = np.random.default_rng(seed)
    batch = int(rng.choice([1, 2, 3, 4, 6]))
    source, text = generate(rng, seed % 2, batch)
    try:
        model = ipu_bridge.compile(source, batch_size=batch)
    except ipu_bridge.CompileError as error:
        assert "batch_size" in str(error), text
        return True
    for rows in (max(batch - 1, 1), 2 * batch + 3):
        feeds = {"x": rng.normal(size=(rows, 6)).astype("f"), "ids": rng.integers(40, size=rows)}
        if "rare" in text:
            feeds["x"][batch - 1 :: batch, 0] = 25
        results = model.run(feeds).values()
        for got, expected in zip(results, onnx_runtime(source, feeds), strict=True):
            try:
                assert_close(got, expected, 1e-4)
            except AssertionError as error:
                raise AssertionError(f"Seed {seed}, batch {batch}:\n{text}") from error
    return False


@pytest.mark.parametrize("count", [QUICK, pytest.param(ALL, marks=pytest.mark.slow)])
def test_each_graph_is_right_or_refused(count):
    refused = [seed for seed in range(count) if is_refused(seed)]
    needlessly = [seed for seed in refused if seed % 2 == 0]
    print(f"{len(refused)} of {count} were refused; of the independent ones: {needlessly}")
    assert len(needlessly) < 0.02 * count / 2
