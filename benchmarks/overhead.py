"""The cost of a call against ONNX Runtime's own, and how starting grows with the graph."""

from __future__ import annotations

import gc
import itertools
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping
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


def repeated(block: str, count: int, weights: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    """Block `i` takes `x{i}` to `x{j}`, and has its own copy of each weight."""
    model = parse(" ".join(block.format(i=i, j=i + 1) for i in range(count)), f"x{count}")
    rng = np.random.default_rng(0)
    for i in range(count):
        for name, shape in weights.items():
            weight = rng.standard_normal(shape, np.float32) / 100  # keeps deep gradients finite
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}{i}"))
    return model


def elementwise_chain(nodes: int) -> onnx.ModelProto:
    block = "a{i} = Add(x{i}, b{i}) t{i} = Tanh(a{i}) s{i} = Sin(t{i}) x{j} = Neg(s{i})"
    return repeated(block, nodes // 4, {"b": (16,)})


def dense_layers(nodes: int) -> onnx.ModelProto:
    block = "m{i} = MatMul(x{i}, w{i}) a{i} = Add(m{i}, b{i}) x{j} = Tanh(a{i})"
    return repeated(block, nodes // 3, {"w": (16, 16), "b": (16,)})


def residual_blocks(nodes: int) -> onnx.ModelProto:
    block = "m{i} = MatMul(x{i}, w{i}) a{i} = Add(m{i}, b{i}) t{i} = Tanh(a{i}) s{i} = Shape(x{i}) "
    block += "r{i} = Reshape(t{i}, s{i}) x{j} = Add(r{i}, x{i})"
    return repeated(block, nodes // 6, {"w": (16, 16), "b": (16,)})


def scaling() -> None:
    def in_process(path: Path) -> None:
        ipu_bridge.compile(path)(X)

    def whole_process(path: Path) -> None:
        peak_bytes([sys.executable, "-m", "ipu_bridge", "run", path, path.with_name("x.npy")])

    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), X)
        paths = {n: Path(folder, f"{n}.onnx") for n in (1200, 12000)}
        for nodes, path in paths.items():
            onnx.save(residual_blocks(nodes), path)
        for run in (whole_process, in_process):
            sizes = {f"{nodes} nodes": partial(run, path) for nodes, path in paths.items()}
            (small, fast), (large, slow) = best_seconds(sizes, rounds=3, calls=1).items()
            print(f"{run.__name__}: {small} {fast:.2f} s, {large} {slow:.2f} s, {slow / fast:.1f}x")


def first_training_step(source: onnx.ModelProto, _: Path) -> Callable[[], object]:
    optimizer = ipu_bridge.SGD(0.01)
    return lambda: ipu_bridge.Trainer(source, loss="mse", optimizer=optimizer).step(X, X)


def load_in_fp16(source: onnx.ModelProto, path: Path) -> Callable[[], object]:
    ipu_bridge.compile(source, precision="fp16").save(path)
    return lambda: ipu_bridge.load(path)(X)


def processor_seconds(function: Callable[[], object]) -> float:
    """Of this thread: ONNX Runtime's others only spin, which would flatter a short run."""
    gc.collect()  # or a run would pay for freeing the graphs of the run before it
    start = time.thread_time()
    function()
    return time.thread_time() - start


def start_scaling(rounds: int = 3) -> None:
    """Mean processor time. The small graph runs ten times as often, so both meet the same noise."""
    graphs = (elementwise_chain, dense_layers, residual_blocks)
    with tempfile.TemporaryDirectory() as folder:
        for prepare, graph in itertools.product((load_in_fp16, first_training_step), graphs):
            runs = {n: prepare(graph(n), Path(folder, f"{n}.ipub")) for n in (600, 6000)}
            runs[600]()  # pays for the imports
            seconds: dict[int, list[float]] = {n: [] for n in runs}
            for nodes in ([600] * 5 + [6000] + [600] * 5) * rounds:
                seconds[nodes].append(processor_seconds(runs[nodes]))
            small, large = map(np.mean, seconds.values())
            print(
                f"{prepare.__name__}, {graph.__name__}: 600 nodes {small:.2f} s, "
                f"6000 nodes {large:.2f} s, {large / small:.1f}x"
            )


if __name__ == "__main__":
    call_overhead()
    scaling()
    start_scaling()
