"""The ONNX models that the checks compile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ipu_bridge.base.dtypes import F32, Array
from ipu_bridge.dialect.standard import quiet_session_options
from ipu_bridge.selftest.cases import Case, Fixed, spread

_OPSET = 24


def parsed(text: str, **weights: Array) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {_OPSET}]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def by_onnx_runtime(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> dict[str, Array]:
    options = quiet_session_options(threads=1, optimize=False)
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [value.name for value in model.graph.output]
    return dict(zip(names, session.run(names, dict(feeds)), strict=True))


def owner(name: str) -> int:
    """The position of the case that a tensor of `side_by_side` belongs to."""
    return int(name.partition("/")[0])


def side_by_side(cases: Sequence[Case]) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """One model with a node for each case, and its inputs."""
    model, feeds = parsed("() => () {}"), {}
    for number, case in enumerate(cases):
        names = ["" if x is None else f"{number}/x{i}" for i, x in enumerate(case.operands)]
        for name, operand in zip(names, case.operands, strict=True):
            if isinstance(operand, Fixed):
                _add_constant(model, name, operand.data)
            elif operand is not None:
                feeds[name] = np.array(operand)
                code = helper.np_dtype_to_tensor_dtype(operand.dtype)
                model.graph.input.append(helper.make_tensor_value_info(name, code, operand.shape))
        results = [f"{number}/y{i}" for i in range(case.outputs)]
        model.graph.node.append(helper.make_node(case.op_type, names, results, **case.attributes))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    return model, feeds


def with_loss(cases: Sequence[Case]) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The float operands are weights, and the output is a fixed mix of all float results."""
    model, feeds = side_by_side(cases)
    graph, results = model.graph, by_onnx_runtime(model, feeds)
    for value in [value for value in graph.input if feeds[value.name].dtype == F32]:
        graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
        graph.input.remove(value)
    floats = {name: y for name, y in results.items() if y.dtype == F32}
    for name, y in floats.items():
        _add_constant(model, f"{name}/mix", spread(*y.shape, seed=7))
        graph.node.append(helper.make_node("Mul", [name, f"{name}/mix"], [f"{name}/mixed"]))
        graph.node.append(
            helper.make_node("ReduceSum", [f"{name}/mixed"], [f"{name}/sum"], keepdims=0)
        )
    # A weight of no case, so that there is something to train even beside a step function.
    graph.initializer.append(numpy_helper.from_array(spread(2), "-1/weight"))
    graph.node.append(helper.make_node("ReduceSum", ["-1/weight"], ["-1/sum"], keepdims=0))
    sums = [f"{name}/sum" for name in (*floats, -1)]
    graph.node.append(helper.make_node("Sum", sums, ["total"]))
    del graph.output[:]
    graph.output.append(onnx.ValueInfoProto(name="total"))
    return model, feeds


def _add_constant(model: onnx.ModelProto, name: str, data: Any) -> None:
    value = numpy_helper.from_array(np.asarray(data))
    model.graph.node.append(helper.make_node("Constant", [], [name], value=value))


def perceptron(width: int, depth: int) -> onnx.ModelProto:
    """Its input is `x0`, with a free batch. Its layers are named `layer0`, `layer1` and so on."""
    random = np.random.default_rng(0)
    weights = {
        f"w{i}": random.standard_normal((width, width), F32) / width**0.5 for i in range(depth)
    }
    body = " ".join(
        f"[layer{i}] p{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(p{i})" for i in range(depth)
    )
    return parsed(f"(float[N, {width}] x0) => (x{depth}) {{ {body} }}", **weights)


def convolutions(channels: int, size: int, depth: int) -> onnx.ModelProto:
    """Its input is `x0`, with a free batch."""
    random, shape = np.random.default_rng(0), (channels, channels, 3, 3)
    weights = {
        f"w{i}": random.standard_normal(shape, F32) / (2 * channels**0.5) for i in range(depth)
    }
    body = " ".join(
        f"p{i} = Conv<pads = [1, 1, 1, 1]>(x{i}, w{i}) x{i + 1} = Relu(p{i})" for i in range(depth)
    )
    ports = f"(float[N, {channels}, {size}, {size}] x0) => (y)"
    return parsed(f"{ports} {{ {body} y = GlobalAveragePool(x{depth}) }}", **weights)
