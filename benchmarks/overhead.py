"""The cost of a call against ONNX Runtime's own, and how compile time grows with the graph."""

from __future__ import annotations

import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from harness import best_seconds, peak_bytes

import ipu_bridge

CALLS = 2000
X = np.ones((4, 16), np.float32)


def parse(body: str, result: str) -> onnx.ModelProto:
    header = '<ir_version: 10, opset_import: ["": 20]>'
    return onnx.parser.parse_model(
        f"{header} g (float[4,16] x0) => (float[4,16] {result}) {{{body}}}"
    )


def call_overhead() -> None:
    source = parse("y = Relu(x0)", "y")
    session, model = ort.InferenceSession(source.SerializeToString()), ipu_bridge.compile(source)
    calls = {
        "ONNX Runtime": partial(session.run, None, {"x0": X}),
        "model.run": partial(model.run, {"x0": X}),
        "model(x)": partial(model, X),
    }
    seconds = best_seconds({n: partial(timeit.timeit, f, number=CALLS) for n, f in calls.items()})
    for name, total in seconds.items():
        print(f"{name:<13} {total / CALLS * 1e6:5.1f} us  {total / seconds['ONNX Runtime']:.2f}x")


def residual_blocks(count: int) -> bytes:
    block = "m{i} = MatMul(x{i}, w{i}) a{i} = Add(m{i}, b{i}) t{i} = Tanh(a{i}) s{i} = Shape(x{i}) "
    block += "r{i} = Reshape(t{i}, s{i}) x{j} = Add(r{i}, x{i}) "
    model = parse("".join(block.format(i=i, j=i + 1) for i in range(count)), f"x{count}")
    rng = np.random.default_rng(0)
    for i in range(count):
        for name, shape in ((f"w{i}", (16, 16)), (f"b{i}", (16,))):
            weight = rng.standard_normal(shape, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model.SerializeToString()


def scaling() -> None:
    def in_process(path: Path) -> None:
        ipu_bridge.compile(path)(X)

    def whole_process(path: Path) -> None:
        peak_bytes([sys.executable, "-m", "ipu_bridge", "run", path, path.with_name("x.npy")])

    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), X)
        paths = {n: Path(folder, f"{n}.onnx") for n in (1200, 12000)}
        for nodes, path in paths.items():
            path.write_bytes(residual_blocks(nodes // 6))
        for run in (whole_process, in_process):
            sizes = {f"{nodes} nodes": partial(run, path) for nodes, path in paths.items()}
            (small, fast), (large, slow) = best_seconds(sizes, rounds=3, calls=1).items()
            print(f"{run.__name__}: {small} {fast:.2f} s, {large} {slow:.2f} s, {slow / fast:.1f}x")


if __name__ == "__main__":
    call_overhead()
    scaling()
