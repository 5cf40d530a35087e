"""Small models for tests, and their comparison with ONNX Runtime on the source model."""

import zlib
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ipu_bridge


@dataclass
class Const:
    """An operand that is an initializer. Lists of Python ints are int64, of floats float32."""

    data: object

    def array(self):
        array = np.asarray(self.data)
        plain = not isinstance(self.data, np.ndarray | np.generic)
        return array.astype(np.float32) if plain and array.dtype == np.float64 else array


def normal(*shape, seed=0, dtype=np.float32):
    """The same numbers for the same shape and seed."""
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return np.asarray(rng.normal(size=shape), dtype)


def parse(text, opset=20, **weights):
    """A model from a graph in ONNX text, such as `g (float[2] x) => (y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    for name, data in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(Const(data).array(), name))
    return model


def one_node(op_type, *operands, opset=20, outputs=1, **attrs):
    """A model and its feeds. An operand is an array (an input), a `Const`, or None."""
    names = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
    given = {name: operand for name, operand in zip(names, operands, strict=True) if name}
    feeds = {n: np.asarray(o) for n, o in given.items() if not isinstance(o, Const)}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, name="node", **attrs)],
        "g",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(o.array(), n) for n, o in given.items() if n not in feeds],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def onnx_runtime(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def onnx_reference(model, feeds):
    """For operators and dtypes that ONNX Runtime lacks."""
    return ReferenceEvaluator(model).run(None, feeds)


def assert_close(got, expected, tolerance=1e-5):
    """Equal shape and dtype; integers equal; floats within `tolerance` of the largest value."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def assert_matches(model, feeds, *, reference=onnx_runtime, tolerance=1e-5, **options):
    """Compile, run and compare. Returns the compiled model."""
    compiled = ipu_bridge.compile(model, **options)
    results = compiled.run(feeds)
    for info, expected in zip(model.graph.output, reference(model, feeds), strict=True):
        assert_close(results[info.name], expected, tolerance)
    return compiled


def check_op(op_type, *operands, reference=onnx_runtime, tolerance=1e-5, **node):
    """`assert_matches` for `one_node`."""
    model, feeds = one_node(op_type, *operands, **node)
    return assert_matches(model, feeds, reference=reference, tolerance=tolerance)


def lowered_graph(compiled):
    return compiled._current().segments[0].model.graph


def lowered_ops(compiled):
    return [node.op_type for node in lowered_graph(compiled)]
